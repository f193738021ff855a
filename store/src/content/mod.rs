//! Files, images and trees, built from objects and read back from them.

pub mod blob;
pub mod diff;
pub mod dir;
mod edit;
mod filter;
mod glob;
mod ignore;
pub mod image;
mod layer;
pub mod links;
pub mod pages;
pub mod patch;
pub mod path;
pub mod read;
mod source;
pub mod walk;

pub use edit::TreeEditor;
pub use filter::PathFilter;
pub use glob::{BadGlob, Glob};
pub use ignore::IgnoreFile;
pub use layer::{Dialect, apply_layer};
pub use source::{FileSource, Source};

pub use crate::objects::PAGE_BYTES;

const PAGE: u64 = PAGE_BYTES as u64;

/// Whether a page, or less, holds only zeros.
pub(crate) fn is_zero(page: &[u8]) -> bool {
    static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];
    page == &ZEROS[..page.len()]
}
