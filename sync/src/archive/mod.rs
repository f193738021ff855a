//! Ways in and out: tar, OCI and bundles.

mod compression;
mod error;
mod export;
mod image;
mod image_files;
mod import;
mod pax;
mod tar_reader;
mod tar_source;
mod tar_writer;

pub use compression::Compression;
use error::ArchiveError;
pub use export::{Export, Exported, export, export_to_file};
pub use import::{ImportOptions, Imported, import};
pub use tar_source::TarSource;
pub use tar_writer::{write_layer, write_tar};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Tar,
    /// The differences from a base, with whiteouts.
    OciLayer,
    /// An OCI image layout or a `docker save` archive. Import only.
    Image,
    Bundle,
}
