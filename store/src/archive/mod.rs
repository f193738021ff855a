//! Ways in and out: tar, OCI and bundles.
