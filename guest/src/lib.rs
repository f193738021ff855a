//! The agent inside a sandbox, and its protocol.
