//! The mount's images, as VMs want them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use sbx_fuse::{Images, StoredImage};
use sbx_holder::Process;
use sbx_store::history::Held;
use sbx_store::objects::Image;
use sbx_store::storage::Writer;
use sbx_store::{Result, Store};
use sbx_vmm::lazy::{CowDisk, LazyFiles, SealedDisk, SharedFile};

pub(super) struct OnMount {
    store: Arc<Store>,
    images: Images,
}

struct Adapted<T>(T);

fn stored(commit: &Held, image: Image) -> StoredImage {
    StoredImage { commit: commit.clone(), image }
}

impl OnMount {
    pub fn new(store: &Arc<Store>) -> Self {
        Self { store: Arc::clone(store), images: Images::new(Arc::clone(store)) }
    }
}

impl LazyFiles for OnMount {
    fn share(&self, commit: &Held, image: Image) -> Result<Box<dyn SharedFile>> {
        Ok(Box::new(Adapted(self.images.memory(stored(commit, image))?)))
    }

    fn disk(&self, commit: &Held, base: Image, state_dir: &Path) -> Result<Box<dyn CowDisk>> {
        Ok(Box::new(Adapted(self.images.disk(state_dir, stored(commit, base))?)))
    }

    fn adopt(&self, state_dir: &Path) -> Result<Option<Box<dyn CowDisk>>> {
        Ok(self.images.adopt_disk(state_dir)?.map(|disk| Box::new(Adapted(disk)) as _))
    }

    fn recover(&self, state_dir: &Path) -> Result<Option<Box<dyn SealedDisk>>> {
        let sealed = sbx_fuse::CowDisk::recover(&self.store, state_dir)?;
        Ok(sealed.map(|sealed| Box::new(Adapted(sealed)) as _))
    }
}

impl SharedFile for Adapted<sbx_fuse::MemoryFile> {
    fn path(&self) -> &Path {
        self.0.path()
    }

    fn guard(&self, process: &Process) -> Result<()> {
        self.0.guard(process)
    }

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

    fn defer_sync(&self) -> Result<Box<dyn Send + '_>> {
        Ok(Box::new(self.0.defer_sync()?))
    }

    fn seal(&self) -> Result<Box<dyn SealedDisk>> {
        Ok(Box::new(Adapted(self.0.seal()?)))
    }
}

impl SealedDisk for Adapted<sbx_fuse::Sealed> {
    fn store(&self, writer: &Writer) -> Result<Image> {
        self.0.store(writer)
    }

    fn committed(self: Box<Self>, commit: &Held, image: Image) {
        self.0.committed(stored(commit, image));
    }
}
