//! The filesystems as the holder runs them: what it does for each of the server's requests.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use sbx_holder::Reply;
use sbx_holder::daemon::{Filesystems, Kept, Local, Outside};
use sbx_holder::protocol::{DiskStart, FileAction, Name};
use sbx_store::Result;
use sbx_store::objects::{CommitId, Image};

use crate::cow::{Bottom, Disk, Pin, Seal};
use crate::images::{DiskFile, ImageMount, ReadOnlyFile};
use crate::kernel::Session;
use crate::layered::Layered;
use crate::reader::Reader;
use crate::view::{self, Lowers};

pub struct Served {
    outside: Outside,
    reader: Reader,
    images: ImageMount,
    lowers: Lowers,
}

impl Served {
    pub fn new(outside: Outside) -> Self {
        let reader = Reader::new(outside.packs.clone(), Arc::new(Local(outside.packs.clone())));
        let images = ImageMount::new(outside.server.store_dir(), reader.clone());
        Self { outside, reader, images, lowers: Lowers::default() }
    }

    fn pin(&self, commit: CommitId) -> Result<Pin> {
        Ok(self.outside.leases.take(commit)?)
    }

    fn bottom(&self, commit: CommitId, image: Image) -> Result<Bottom> {
        Ok(Bottom { commit, image, _pin: self.pin(commit)? })
    }

    fn disk(
        &self,
        kept: &Kept,
        name: Name,
        dir: &Path,
        start: DiskStart,
    ) -> Result<Option<Arc<DiskFile>>> {
        let old = kept.get::<DiskFile>(&name).ok().filter(|old| !old.disk.is_closed());
        let disk = match start {
            DiskStart::Clean(commit, image) => {
                let base = self.bottom(commit, image)?;
                old.inspect(|old| old.disk.close());
                Some(Disk::create(&self.reader, dir, base)?)
            }
            DiskStart::Earlier if old.is_none() => {
                Disk::open(&self.reader, dir, |id| self.pin(id))?
            }
            DiskStart::Earlier | DiskStart::Open => return Ok(old),
        };
        let file = disk.map(|disk| self.images.serve(disk).map(Arc::new)).transpose()?;
        Ok(file.inspect(|file| kept.insert(name, file.clone())))
    }
}

impl Filesystems for Served {
    fn answer(
        &self,
        kept: &Kept,
        name: Name,
        action: FileAction,
        descriptor: Option<OwnedFd>,
    ) -> Result<Reply> {
        let disk = |name: &Name| kept.get::<DiskFile>(name).map(|file| Arc::clone(&file.disk));
        let lease = |id| self.outside.leases.take(id);
        match action {
            FileAction::View { dir, shows, allow_other } => {
                let view =
                    view::mount(&self.outside, &self.reader, shows, dir.as_ref(), allow_other);
                kept.insert(name, Arc::new(view?));
                Reply::of(())
            }
            FileAction::LostViews => {
                let lost = kept.all::<Session>().into_iter().filter(|(_, view)| !view.is_alive());
                Reply::of(Vec::from_iter(lost.map(|(name, _)| name)))
            }
            FileAction::Lower(id) => {
                let store_dir = self.outside.server.store_dir();
                let lower = Arc::new(self.lowers.add(store_dir, &self.reader, lease(id)?)?);
                kept.insert(name, lower.clone());
                Reply::of(lower.dir.as_os_str())
            }
            FileAction::Overlay(id, layers) => {
                // Its unmount must not meet the new mount.
                kept.remove(&name);
                kept.insert(name, Arc::new(Layered::mount(&self.reader, lease(id)?, &layers)?));
                Reply::of(())
            }
            FileAction::BeingWritten => {
                let files = kept.get::<Layered>(&name)?.being_written();
                Reply::of(Vec::from_iter(files.iter().map(|file| file.as_os_str())))
            }
            FileAction::StopWrites => Reply::of(kept.get::<Layered>(&name)?.stop_writes()),
            FileAction::AllowWrites => {
                kept.get::<Layered>(&name)?.allow_writes();
                Reply::of(())
            }
            FileAction::ReadOnly(id, content) => {
                let file = Arc::new(self.images.read_only(lease(id)?, content)?);
                kept.insert(name, file.clone());
                Reply::of(file.link.path.as_os_str())
            }
            FileAction::Guard => {
                let file = kept.get::<ReadOnlyFile>(&name)?;
                descriptor.into_iter().for_each(|alarm| file.link.add_alarm(alarm));
                Reply::of(())
            }
            FileAction::Disk { dir, start } => {
                let file = self.disk(kept, name, dir.as_ref(), start)?;
                Reply::of(file.as_ref().map(|file| file.link.path.as_os_str()))
            }
            FileAction::Look => Reply::of(disk(&name)?.describe()),
            FileAction::Seal(disks) => {
                let disks = disks.iter().map(disk).collect::<Result<Vec<_>>>()?;
                let seals = Arc::new(Disk::seal_all(&disks));
                kept.insert(name, seals.clone());
                Reply::of(Vec::from_iter(seals.iter().map(|seal| &seal.state)))
            }
            FileAction::Committed { disk, commit, image } => {
                if let Some(seal) = kept.get::<Vec<Seal>>(&name)?.get(disk) {
                    seal.committed(self.bottom(commit, image)?);
                }
                Reply::of(())
            }
            FileAction::DeferSync(of) => {
                kept.insert(name, Arc::new(disk(&of)?.defer_sync()));
                Reply::of(())
            }
            FileAction::Close(seen) => Reply::of(disk(&name)?.close_unless_written(seen)),
        }
    }

    fn forget_copies(&self) {
        self.reader.forget();
    }

    fn leave(&self) {
        self.images.release();
    }
}
