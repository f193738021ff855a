//! The process that keeps mounts and sandboxes while the server is away.
