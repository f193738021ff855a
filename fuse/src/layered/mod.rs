//! A writable overlay on a commit, for those who cannot have the kernel's.
//!
//! It reads the commit straight from the packs, and keeps changes in an upper of the dialect
//! `fuse-overlayfs`. Each change is prepared in a work directory and takes effect by one rename, so
//! the upper always holds a state that the mount was in.

mod base;
mod filesystem;
mod nodes;
mod object;
mod tree;
mod upper;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sbx_holder::daemon::Lease;
use sbx_holder::protocol::Layers;
use sbx_store::{IoContext, Result};

use self::base::Base;
use self::filesystem::LayeredFs;
use self::tree::Tree;
use self::upper::Upper;
use crate::error::MountError;
use crate::kernel::{Access, Session};
use crate::reader::Reader;

/// The kernel tells of a `close` only after that has returned.
const TIME_TO_HEAR_OF_A_CLOSE: Duration = Duration::from_millis(500);

/// Unmounts when dropped. Programs that are still in it can then only read.
pub(crate) struct Layered {
    session: Session,
    tree: Arc<Mutex<Tree>>,
}

impl Layered {
    pub fn mount(reader: &Reader, commit: Arc<Lease>, layers: &Layers) -> Result<Self> {
        let (dir, upper, work) = (layers.dir.as_ref(), layers.upper.as_ref(), layers.work.as_ref());
        let upper = match Upper::open(upper, work) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                return Err(MountError::UpperRefused(upper.into()).into());
            }
            opened => Arc::new(opened.context("open", upper)?),
        };
        let base = Arc::new(Base::new(reader.clone(), commit));
        let tree = Tree::new(Arc::clone(&base), Arc::clone(&upper), layers.has_one_user);
        let tree = Arc::new(Mutex::new(tree));
        let Layers { allow_other, allow_set_id, allow_devices, forbid_programs, .. } = *layers;
        let access = Access {
            writable: true,
            check_permissions: true,
            allow_other,
            allow_set_id,
            allow_devices,
            forbid_programs,
        };
        let filesystem = LayeredFs { tree: Arc::clone(&tree), base, upper };
        Ok(Self { session: Session::mount(filesystem, dir, access)?, tree })
    }

    /// The files that are open for writing.
    pub fn being_written(&self) -> Vec<PathBuf> {
        let in_mount = |path: PathBuf| Path::join(self.session.dir(), path);
        self.tree.lock().being_written().flatten().map(in_mount).collect()
    }

    /// False if a file is open for writing, and nothing has changed.
    pub fn stop_writes(&self) -> bool {
        let start = Instant::now();
        while start.elapsed() < TIME_TO_HEAR_OF_A_CLOSE {
            let mut tree = self.tree.lock();
            if tree.being_written().next().is_none() {
                tree.is_read_only = true;
                return true;
            }
            drop(tree);
            std::thread::sleep(Duration::from_millis(2));
        }
        false
    }

    pub fn allow_writes(&self) {
        self.tree.lock().is_read_only = false;
    }
}

impl Drop for Layered {
    fn drop(&mut self) {
        // The upper is about to be removed, or to get another mount.
        self.tree.lock().is_read_only = true;
    }
}
