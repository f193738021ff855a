//! Ways in and out: tar, OCI and bundles.

mod compression;
mod error;
mod export;
pub(crate) mod image;
pub(crate) mod image_commits;
mod image_files;
pub(crate) mod image_index;
mod import;
mod pax;
mod tar_reader;
mod tar_source;
mod tar_writer;

pub use compression::Compression;
pub(crate) use error::ArchiveError;
pub use export::{Export, Exported, export, export_to_file};
use import::STAMP_KEY;
pub(crate) use import::stamped_tip;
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
