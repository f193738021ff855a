//! One private mount that shows, each under its id, the commits that lazy workspaces stand on.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fuser::INodeNo;
use parking_lot::Mutex;
use sbx_holder::daemon::Lease;
use sbx_store::Result;
use sbx_store::objects::{CommitId, ObjectId};

use super::filesystem::ViewFs;
use super::nodes::{Item, Node};
use crate::kernel::{self, Access, Session};
use crate::reader::Reader;

/// A commit's lease, and its number of users.
type Used = (Arc<Lease>, usize);

#[derive(Clone, Default)]
pub(super) struct Commits(Arc<Mutex<HashMap<CommitId, Used>>>);

impl Commits {
    pub fn find(&self, name: &[u8]) -> Option<Node> {
        let id = str::from_utf8(name).ok()?.parse().ok()?;
        self.0.lock().get(&id).map(|(commit, _)| Node::of_commit(id.0, commit.clone()))
    }
}

/// Mounts on first use, and unmounts with its last user.
#[derive(Default)]
pub(crate) struct Lowers(Arc<Mutex<Option<Mount>>>);

struct Mount {
    session: Session,
    commits: Commits,
}

/// One use of a commit's directory.
pub(crate) struct Lower {
    mount: Arc<Mutex<Option<Mount>>>,
    commit: CommitId,
    pub dir: PathBuf,
}

impl Lowers {
    pub fn add(&self, store_dir: &Path, reader: &Reader, lease: Arc<Lease>) -> Result<Lower> {
        let mut slot = self.0.lock();
        let mount = match &mut *slot {
            Some(mount) if mount.session.is_alive() => mount,
            other => {
                let commits = other.take().map(|lost| lost.commits).unwrap_or_default();
                other.insert(Mount::new(store_dir, reader, commits)?)
            }
        };
        let commit = lease.id;
        mount.commits.0.lock().entry(commit).or_insert((lease, 0)).1 += 1;
        let dir = mount.session.dir().join(commit.to_string());
        Ok(Lower { mount: Arc::clone(&self.0), commit, dir })
    }
}

impl Mount {
    fn new(store_dir: &Path, reader: &Reader, commits: Commits) -> Result<Self> {
        let dir = kernel::private_mount_point(store_dir, "lowers")?;
        // Parts of it are handed on by bind mounts. Without the privilege only its owner comes in.
        let privileged = kernel::may_mount();
        let access =
            Access { allow_other: privileged, check_permissions: privileged, ..Access::default() };
        let root = Node { key: ObjectId([0; 32]), item: Item::Lowers(commits.clone()) };
        let session = Session::mount(ViewFs::new(reader.clone(), root, access), &dir, access)?;
        Ok(Self { session, commits })
    }
}

impl Drop for Lower {
    fn drop(&mut self) {
        let mut slot = self.mount.lock();
        let Some(mount) = slot.as_ref() else { return };
        let mut commits = mount.commits.0.lock();
        if let Some((_, users)) = commits.get_mut(&self.commit).filter(|(_, users)| *users > 1) {
            return *users -= 1;
        }
        let _lease = commits.remove(&self.commit);
        let was_last = commits.is_empty();
        // A look-up needs that lock, and the kernel waits for look-ups before it forgets.
        drop(commits);
        if was_last {
            *slot = None;
        } else {
            let name = self.commit.to_string();
            let _ = mount.session.notifier().inval_entry(INodeNo::ROOT, OsStr::new(&name));
        }
    }
}
