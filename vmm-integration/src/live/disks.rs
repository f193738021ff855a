//! The files behind a running VM's drives.

use std::fs::File;
use std::path::{Path, PathBuf};

use sbx_store::content::read;
use sbx_store::objects::{Content, Image};
use sbx_store::storage::Writer;
use sbx_store::{Result, Store};

use crate::capture::{copy, storing};
use crate::error::{self, Context};
use crate::lazy::{CowDisk, SealedDisk, SharedFile};

/// In a run's directory: plain disks, and the state of copy-on-write ones, each by drive id.
pub(super) const PLAIN_DIR: &str = "disks";
pub(super) const COW_DIR: &str = "cow";

pub(super) enum Disk {
    /// Read-only, on the mount.
    Shared(Box<dyn SharedFile>, Image),
    Cow(Box<dyn CowDisk>),
    /// A read-only one is known to stay the image that it was made from.
    Plain(PathBuf, Option<Image>),
}

/// A disk as it was during a pause.
pub(super) enum Frozen {
    Unchanged(Image),
    Sealed(Box<dyn SealedDisk>),
    Copied(File),
}

impl Disk {
    pub fn path(&self) -> &Path {
        match self {
            Self::Shared(file, _) => file.path(),
            Self::Cow(disk) => disk.path(),
            Self::Plain(path, _) => path,
        }
    }

    /// Firecracker syncs its drives inside the pause. Durability comes with the commit instead.
    pub fn defer_sync(&self) -> Result<Option<Box<dyn Send + '_>>> {
        if let Self::Cow(disk) = self { disk.defer_sync().map(Some) } else { Ok(None) }
    }

    pub fn freeze(&self, scratch: &Path) -> error::Result<Frozen> {
        match self {
            Self::Shared(_, image) | Self::Plain(_, Some(image)) => Ok(Frozen::Unchanged(*image)),
            Self::Cow(disk) => Ok(Frozen::Sealed(disk.seal()?)),
            Self::Plain(path, None) => {
                let file = File::open(path).at("open", path)?;
                copy::freeze(&file, &[scratch], scratch).map(Frozen::Copied)
            }
        }
    }
}

impl Frozen {
    /// `previous` is the disk's last stored version, if that is known to be whole in the store.
    pub fn store(
        &self,
        store: &Store,
        writer: &Writer,
        id: &str,
        previous: Option<Image>,
    ) -> Result<Image> {
        let image = match self {
            Self::Copied(file) => {
                return storing::store_file(writer, file, Path::new(id), previous);
            }
            Self::Unchanged(image) => *image,
            Self::Sealed(sealed) => sealed.store(writer)?,
        };
        if previous.is_none() {
            // What was not written since is taken by id, and a purge or a repair may have dropped it.
            writer.flush()?;
            let objects = store.objects().as_ref();
            read::for_each(objects, Content::Image(image), 0..image.len, |piece| {
                piece.load(objects).map(drop)
            })?;
        }
        Ok(image)
    }
}
