//! A VM commit, read for a restore.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use sbx_store::content::read;
use sbx_store::history::Held;
use sbx_store::objects::{Content, Image};
use sbx_store::storage::ObjectStore;
use sbx_store::{IoContext, Result, Store, Task};
use sbx_work::capture::VmParts;

use crate::capture::MAX_VMSTATE_BYTES;
use crate::error::Error;
use crate::machine::Machine;
use crate::uffd::PageSource;

const WRITE_BYTES: usize = 1 << 20;

pub(crate) struct VmCommit {
    pub commit: Held,
    pub parts: VmParts,
    pub memory: Image,
    pub vmstate: Vec<u8>,
    pub machine: Machine,
}

impl VmCommit {
    pub fn read(store: &Store, commit: &Held) -> Result<Self> {
        let objects = store.objects().as_ref();
        let parts = VmParts::of(objects, &commit.tree)?;
        let (Some(memory), Some(vmstate)) = (parts.memory, parts.vmstate) else {
            return Err(Error::NotAVmCommit(commit.id).into());
        };
        let limit = MAX_VMSTATE_BYTES as usize;
        let vmstate = read::to_vec(objects, vmstate, limit)?;
        let vmstate = vmstate
            .ok_or_else(|| sbx_store::Error::limit("the size in bytes of vmstate", limit))?;
        let machine = Machine::parse(commit.machine.as_deref().unwrap_or("{}").as_bytes())?;
        Ok(Self { commit: commit.clone(), parts, memory, vmstate, machine })
    }

    pub fn pages(&self, store: &Store) -> Arc<dyn PageSource> {
        Arc::new(StoredPages {
            objects: store.objects().clone(),
            image: self.memory,
            _commit: self.commit.clone(),
        })
    }
}

struct StoredPages {
    objects: Arc<ObjectStore>,
    image: Image,
    _commit: Held,
}

impl PageSource for StoredPages {
    fn size(&self) -> u64 {
        self.image.len
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let (objects, image) = (self.objects.as_ref(), Content::Image(self.image));
        Ok(sbx_store::patiently(|| read::read_at(objects, image, offset, buffer)).map(drop)?)
    }
}

/// Writes `image` out as a new sparse file, for hosts without FUSE.
pub(crate) fn write_out(store: &Store, task: &Task, image: Image, path: &Path) -> Result<File> {
    let objects = store.objects().as_ref();
    let file = File::create_new(path).context("create", path)?;
    let (mut start, mut run) = (0, Vec::new());
    read::for_each(objects, Content::Image(image), 0..image.len, |piece| {
        if piece.offset != start + run.len() as u64 || run.len() >= WRITE_BYTES {
            file.write_all_at(&run, start).context("write", path)?;
            start = piece.offset;
            run.clear();
        }
        run.extend_from_slice(&piece.load(objects)?);
        task.advance(piece.len, 0)
    })?;
    file.write_all_at(&run, start).context("write", path)?;
    file.set_len(image.len).context("write", path)?;
    Ok(file)
}
