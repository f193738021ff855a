//! One Firecracker process, with the files that it runs on.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Signal, pidfd_send_signal};
use sbx_store::history::{Held, Workspace};
use sbx_store::objects::{CommitId, Image};
use sbx_store::storage::Writer;
use sbx_store::{IoContext, Result, Store};
use sbx_work::capture::{Captured, Goal, VmParts};

use super::disks::{Disk, Frozen};
use super::record::VmProcess;
use super::settings::MemoryBackend;
use crate::capture::staging::StagingDir;
use crate::capture::{Subject, Then, storing};
use crate::error::Error;
use crate::files;
use crate::firecracker::api::{Api, SnapshotKind};
use crate::firecracker::config::Drive;
use crate::firecracker::process::Process;
use crate::firecracker::program::Program;
use crate::firecracker::root::OWN_DIR;
use crate::lazy::{Alarm, SharedFile};
use crate::machine::Machine;
use crate::uffd::PageServer;
use crate::working_set::PageSet;

/// In a run's directory while its disks may hold unsaved writes. It names their first commit.
const UNSAVED_MARK: &str = "unsaved";
/// A link, in a run's directory, to its staging directory in RAM.
pub(super) const TMPFS_LINK: &str = "tmpfs";

/// Fields drop in this order, so the process ends before anything that it depends on.
pub(crate) struct Run {
    pub(super) process: Process,
    pub(super) api: Api,
    pub(super) memory: Option<Memory>,
    pub(super) disks: Vec<(Drive, Disk)>,
    pub(super) dir: RunDir,
    pub(super) program: Program,
    pub(super) staging: Staging,
    /// What it was started from, which its memory file and read-only disks go on reading.
    pub(super) _origin: Held,
    /// The commit of its previous snapshot, or its origin. It need not be the workspace's `HEAD`.
    pub(super) previous: Held,
    /// False from the start of a capture until that is stored: a snapshot takes Firecracker's
    /// record of dirty pages with it, whatever becomes of the snapshot.
    pub(super) knows_dirty_pages: bool,
    /// Where to save the pages that it touches, until that is done.
    pub(super) working_set: Option<PathBuf>,
    /// It has a tap or a socket that the next process needs.
    pub(super) holds_devices: bool,
    pub(super) alarm: Option<Arc<Alarm>>,
}

pub(super) struct Staging {
    pub tmpfs: Option<StagingDir>,
    pub disk: StagingDir,
}

pub(super) enum Memory {
    Mounted(Arc<dyn SharedFile>),
    Paged(PageServer),
    Copied,
}

/// A capture that is in a writer, and not yet in a commit.
pub(super) struct Pending {
    pub pause: Duration,
    disks: Vec<(Frozen, Image)>,
}

/// Removed on drop, unless it is marked as unsaved.
pub(super) struct RunDir(pub PathBuf);

impl RunDir {
    pub fn create(runs: &Path, workspace: &Workspace) -> Result<Self> {
        let dir = Self(runs.join(format!("{:016x}-{}", workspace.tie.id, files::random_name()?)));
        files::make_private_dir(&dir.0)?;
        Ok(dir)
    }

    pub fn workspace_id(&self) -> Option<u64> {
        u64::from_str_radix(self.0.file_name()?.to_str()?.split('-').next()?, 16).ok()
    }

    pub fn mark_unsaved(&self, origin: CommitId) -> Result<()> {
        let path = self.0.join(UNSAVED_MARK);
        fs::write(&path, serde_json::json!(origin).to_string()).context("write", path)
    }

    pub fn is_unsaved(&self) -> bool {
        self.0.join(UNSAVED_MARK).exists()
    }

    pub fn origin(&self) -> Option<CommitId> {
        serde_json::from_slice(&fs::read(self.0.join(UNSAVED_MARK)).ok()?).ok()
    }

    /// Its disks are stored, or given up.
    pub fn mark_spent(&self) {
        files::discard(&self.0.join(UNSAVED_MARK));
    }
}

impl Drop for RunDir {
    fn drop(&mut self) {
        if let Ok(tmpfs) = fs::read_link(self.0.join(TMPFS_LINK)) {
            files::discard(&tmpfs);
        }
        if !self.is_unsaved() {
            files::discard(&self.0);
        }
    }
}

impl Run {
    pub(super) fn describe(&self) -> VmProcess {
        VmProcess {
            pid: self.process.pid().as_raw_pid().cast_unsigned(),
            api_socket: self.process.socket().to_owned(),
            memory: self.memory.as_ref().map(|memory| match memory {
                Memory::Mounted(_) => MemoryBackend::Fuse,
                Memory::Paged(_) => MemoryBackend::Uffd,
                Memory::Copied => MemoryBackend::Copy,
            }),
        }
    }

    pub(super) fn capture(
        &mut self,
        store: &Store,
        writer: &Writer,
        goal: &Goal,
        then: Then,
    ) -> Result<(Captured, Pending)> {
        let subject =
            Subject::inspect(&mut self.api).map_err(|error| self.process.explain(error))?;
        let machine = Machine::describe(
            &subject.config,
            self.program.version,
            Some(self.program.snapshot_format),
        )?;
        if let Some(drive) = self.foreign_drive(&machine.drives) {
            let why = format!(
                "drive {:?} was changed through Firecracker's API, to a file that sbx does not keep",
                drive.id
            );
            return Err(Error::Unsupported(why).into());
        }
        let previous = storing::reusable_parts(store, &self.previous)?;
        let doubt = match &previous {
            None => Some("the store has lost part of the VM's previous snapshot".to_owned()),
            Some(_) if !self.knows_dirty_pages => {
                Some("the previous capture did not finish".to_owned())
            }
            Some(_) => None,
        };
        let (slot, reason) =
            subject.plan(doubt, self.staging.tmpfs.as_ref(), &self.staging.disk)?;
        let kind = match reason {
            None => SnapshotKind::Diff,
            Some(reason) => {
                writer.task().warn(format!("took a Full snapshot, since {reason}"));
                // A Full touches every page.
                self.save_working_set();
                SnapshotKind::Full
            }
        };

        writer.task().check()?;
        self.knows_dirty_pages = false;
        let deferred: Vec<_> = self.disks.iter().map(|(_, disk)| disk.defer_sync()).collect();
        let freeze = || self.disks.iter().map(|(_, disk)| disk.freeze(&self.dir.0)).collect();
        let taken = subject.capture(&mut self.api, kind, slot, then, freeze);
        drop(deferred);
        let (snapshot, frozen): (_, Vec<Frozen>) =
            taken.map_err(|error| self.process.explain(error))?;

        let previous = previous.unwrap_or_default();
        let mut pending = Pending { pause: snapshot.pause, disks: Vec::new() };
        let mut disks = BTreeMap::new();
        for ((Drive { id, .. }, _), frozen) in self.disks.iter().zip(frozen) {
            let image = frozen.store(store, writer, id, previous.disks.get(id).copied())?;
            disks.insert(id.clone(), image);
            pending.disks.push((frozen, image));
        }
        let stored = snapshot.store(writer, &previous, disks)?;
        let parts = VmParts { files: previous.files, ..stored };
        let mut captured = storing::captured(writer, goal, &parts, Some(&machine))?;
        if parts.files.is_some() {
            captured.tree.links = self.previous.tree.links;
        }
        Ok((captured, pending))
    }

    /// Has the process killed before a read of its memory file fails. KVM can take a page that it
    /// cannot read for a device, and Firecracker then lets the guest go on with zeros.
    pub(super) fn end_on_lost_memory(&mut self) -> Result<()> {
        if let Some(Memory::Mounted(file)) = &self.memory {
            let process = self.process.pidfd()?;
            // It fails only for a process that has ended already.
            let alarm: Arc<Alarm> = Arc::new(move || _ = pidfd_send_signal(&process, Signal::KILL));
            file.on_failure(Arc::downgrade(self.alarm.insert(alarm)));
        }
        Ok(())
    }

    /// One of `drives` that is not on a file that this run made for it.
    pub(super) fn foreign_drive<'a>(&self, drives: &'a [Drive]) -> Option<&'a Drive> {
        drives.iter().find(|drive| !self.disks.iter().any(|(own, _)| own == *drive))
    }

    /// Makes `commit` what the next capture builds on.
    pub(super) fn stored(&mut self, pending: Pending, commit: Held) {
        for (frozen, image) in pending.disks {
            if let Frozen::Sealed(sealed) = frozen {
                sealed.committed(&commit, image);
            }
        }
        self.previous = commit;
        self.knows_dirty_pages = true;
    }

    /// Does nothing after the first time.
    pub(super) fn save_working_set(&mut self) {
        let Some(path) = self.working_set.take() else {
            return;
        };
        let touched = match &self.memory {
            Some(Memory::Paged(server)) => Ok(server.touched()),
            Some(Memory::Mounted(file)) => {
                let names =
                    [file.path().to_string_lossy().into_owned(), format!("/{OWN_DIR}/memory")];
                PageSet::mapped_by(self.process.pid(), |line| {
                    names.iter().any(|name| line.ends_with(name))
                })
            }
            _ => return,
        };
        match touched {
            Ok(touched) => touched.save(&path),
            Err(error) => tracing::debug!(%error, "cannot read a VM's working set"),
        }
    }
}
