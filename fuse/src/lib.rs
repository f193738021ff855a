//! Commits as filesystems: read-only views, copy-on-write disks and lazy workspaces.
