//! The mount's images, as VMs want them.

use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock, Weak};

use sbx_fuse::{Images, StoredImage};
use sbx_store::history::Held;
use sbx_store::objects::Image;
use sbx_store::storage::Writer;
use sbx_store::{Error, Result, Store};
use sbx_vmm::lazy::{Alarm, CowDisk, LazyFiles, SealedDisk, SharedFile};

use crate::service::Service;

pub(super) struct OnMount {
    pub store: Arc<Store>,
    pub server: Arc<OnceLock<Weak<Service>>>,
}

impl super::State {
    /// For a server that stops while the holder goes on.
    pub fn leave(&self) {
        self.vms.shut_down();
    }
}

struct Adapted<T>(T);

fn stored(commit: &Held, image: Image) -> StoredImage {
    StoredImage { commit: commit.clone(), image }
}

impl OnMount {
    fn with_images<T>(&self, work: impl FnOnce(&Images) -> Result<T>) -> Result<Adapted<T>> {
        let server = self.server.get().and_then(Weak::upgrade).ok_or(Error::Cancelled)?;
        work(server.mounts.images()).map(Adapted)
    }
}

impl LazyFiles for OnMount {
    fn share(&self, commit: &Held, image: Image) -> Result<Box<dyn SharedFile>> {
        Ok(Box::new(self.with_images(|images| images.memory(stored(commit, image)))?))
    }

    fn disk(&self, commit: &Held, base: Image, state_dir: &Path) -> Result<Box<dyn CowDisk>> {
        Ok(Box::new(self.with_images(|images| images.disk(state_dir, stored(commit, base)))?))
    }

    fn recover(&self, state_dir: &Path) -> Result<Option<Box<dyn SealedDisk>>> {
        let sealed = sbx_fuse::CowDisk::recover(&self.store, state_dir)?;
        Ok(sealed.map(|sealed| Box::new(Adapted(Ok(sealed))) as _))
    }
}

impl SharedFile for Adapted<sbx_fuse::MemoryFile> {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn on_failure(&self, _: Weak<Alarm>) {}

    fn prefetch(&self, ranges: &[Range<u64>]) {
        if let Err(error) = self.0.prefetch(ranges) {
            tracing::debug!(%error, "cannot prefetch a VM's memory");
        }
    }
}

impl CowDisk for Adapted<sbx_fuse::CowDisk> {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn defer_sync(&self) -> Box<dyn Send + '_> {
        Box::new(self.0.defer_sync().ok())
    }

    fn seal(&self) -> Box<dyn SealedDisk> {
        Box::new(Adapted(self.0.seal()))
    }
}

impl SealedDisk for Adapted<Result<sbx_fuse::Sealed>> {
    fn store(&self, writer: &Writer) -> Result<Image> {
        self.0.as_ref().map_err(|error| Error::invalid("seal", "", error))?.store(writer)
    }

    fn committed(self: Box<Self>, commit: &Held, image: Image) {
        self.0.into_iter().for_each(|sealed| sealed.committed(stored(commit, image)));
    }
}
