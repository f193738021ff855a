//! Ways in and out: tar, OCI and bundles.

mod compression;
mod error;
mod pax;
mod tar_reader;
mod tar_source;
mod tar_writer;

pub use compression::Compression;
pub use error::ArchiveError;
pub use tar_source::TarSource;
pub use tar_writer::{write_layer, write_tar};
