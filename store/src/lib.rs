//! The content-addressed store behind sbx.
