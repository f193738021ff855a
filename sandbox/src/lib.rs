//! Sandboxes made from images.
