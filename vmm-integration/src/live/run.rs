//! One Firecracker process, with the files that it runs on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sbx_store::history::Held;
use sbx_store::objects::Image;
use sbx_store::storage::Writer;
use sbx_store::{Result, Store};
use sbx_work::capture::{Captured, Goal};
use sbx_work::ext4;

use super::disks::{Disk, Frozen};
use super::guest::Guest;
use super::record::VmProcess;
use super::run_dir::{Manifest, Progress, RunDir, Staging};
use crate::capture::{Snapshot, Subject, Then, storing};
use crate::error::Error;
use crate::firecracker::api::{Api, SnapshotKind};
use crate::firecracker::config::Drive;
use crate::firecracker::process::Process;
use crate::firecracker::root::OWN_DIR;
use crate::lazy::SharedFile;
use crate::machine::Machine;
use crate::uffd::PageServer;
use crate::working_set::PageSet;

/// Fields drop in this order, so the process ends before anything that it depends on.
pub(crate) struct Run {
    pub(super) process: Process,
    pub(super) api: Api,
    pub(super) memory: Option<Memory>,
    pub(super) disks: Vec<(Drive, Disk)>,
    pub(super) dir: RunDir,
    pub(super) manifest: Manifest,
    pub(super) progress: Progress,
    pub(super) staging: Staging,
    pub(super) guest: Option<Guest>,
    /// What it was started from, which its memory file and read-only disks go on reading.
    pub(super) _origin: Held,
    /// The commit that `progress` names.
    pub(super) previous: Held,
    /// Where to save the pages that it touches, until that is done.
    pub(super) working_set: Option<PathBuf>,
}

pub(super) enum Memory {
    Mounted(Arc<dyn SharedFile>),
    Paged(PageServer),
}

/// A capture that is in a writer, and not yet in a commit.
pub(super) struct Pending {
    pub pause: Duration,
    /// The guest had written out all that it had cached.
    pub is_settled: bool,
    disks: Vec<(Frozen, Image)>,
}

impl Run {
    pub(super) fn describe(&self) -> VmProcess {
        VmProcess {
            pid: self.process.pid().as_raw_pid().cast_unsigned(),
            api_socket: self.dir.api_socket(),
            memory: self.manifest.memory,
            is_awake: self.progress.is_awake,
        }
    }

    pub(super) fn note(&mut self, change: impl FnOnce(&mut Progress)) -> Result<()> {
        change(&mut self.progress);
        self.dir.note(self.progress)
    }

    /// Ends a pause that sbx began, if there is one.
    pub(super) fn let_run(&mut self) -> Result<()> {
        if self.progress.is_pausing {
            let subject = Subject::inspect(&mut self.api)?;
            if !subject.running {
                subject.resume_unsnapshotted(&mut self.api)?;
                self.guest.iter().for_each(Guest::thaw);
            }
            self.note(|progress| progress.is_pausing = false)?;
        }
        Ok(())
    }

    /// Tells a restored guest's agent so, unless it knows.
    pub(super) fn wake(&mut self, timeout: Duration) -> Result<()> {
        if !self.progress.is_awake {
            self.guest.iter().try_for_each(|guest| guest.wake(timeout))?;
            self.note(|progress| progress.is_awake = true)?;
        }
        Ok(())
    }

    /// Until [`Self::release_programs`], no program of the guest changes a file.
    pub(super) fn hold_programs(&mut self) -> Result<()> {
        self.note(|progress| progress.is_holding = true)?;
        self.guest.iter().try_for_each(Guest::hold_programs)
    }

    pub(super) fn release_programs(&mut self) -> Result<()> {
        if self.progress.is_holding {
            self.guest.iter().try_for_each(Guest::release_programs)?;
            self.note(|progress| progress.is_holding = false)?;
        }
        Ok(())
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
        let Manifest { program, machine, .. } = &self.manifest;
        let machine =
            Machine::describe(&subject.config, program.version, Some(program.snapshot_format))?
                .inheriting(machine);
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
            Some(_) if !self.progress.knows_dirty_pages => {
                Some("the previous snapshot failed".to_owned())
            }
            Some(_) => None,
        };
        let (snapshot, frozen, is_settled) = self.take(writer, &subject, doubt, then)?;

        let previous = previous.unwrap_or_default();
        let mut parts = snapshot.store(writer, &previous, BTreeMap::new())?;
        let mut pending = Pending { pause: snapshot.pause, is_settled, disks: Vec::new() };
        for ((Drive { id, .. }, _), frozen) in self.disks.iter().zip(frozen) {
            let before = previous.disks.get(id).copied();
            let mut image = frozen.store(store, writer, id, before)?;
            if let Some(before) = before.filter(|_| is_settled) {
                image = ext4::discard_free_blocks(writer, before, image)?;
            }
            parts.disks.insert(id.clone(), image);
            pending.disks.push((frozen, image));
        }
        parts.files = previous.files;
        let mut captured = storing::captured(writer, goal, &parts, Some(&machine))?;
        if parts.files.is_some() {
            captured.tree.links = self.previous.tree.links;
        }
        Ok((captured, pending))
    }

    /// Gives the snapshot, its disks, and whether the guest had written out all that it had cached.
    fn take(
        &mut self,
        writer: &Writer,
        subject: &Subject,
        doubt: Option<String>,
        then: Then,
    ) -> Result<(Snapshot, Vec<Frozen>, bool)> {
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
        self.note(|progress| progress.is_pausing |= subject.running)?;
        let deferred = self.disks.iter().map(|(_, disk)| disk.defer_sync());
        let deferred = deferred.collect::<Result<Vec<_>>>()?;
        let guest =
            self.guest.as_ref().filter(|guest| subject.running && guest.freeze(writer.task()));
        let is_settled = guest.is_some();
        let freeze = || self.disks.iter().map(|(_, disk)| disk.freeze(&self.dir.0)).collect();
        let taken = subject.capture(&mut self.api, kind, &slot, then, freeze);
        drop(deferred);
        let stays_paused = then == Then::StayPaused && taken.is_ok();
        guest.into_iter().filter(|_| !stays_paused).for_each(Guest::thaw);
        self.note(|progress| {
            progress.is_pausing &= stays_paused;
            progress.knows_dirty_pages =
                taken.is_ok() && (progress.knows_dirty_pages || kind == SnapshotKind::Full);
        })?;
        let (snapshot, frozen) = taken.map_err(|error| {
            self.staging.clear();
            self.process.explain(error)
        })?;
        Ok((snapshot, frozen, is_settled))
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
        match self.note(|progress| progress.previous = commit.id) {
            Ok(()) => self.staging.clear(),
            // The staged pages then stand for the commit, to this server and to the next.
            Err(error) => tracing::warn!(%error, "cannot note a VM's snapshot"),
        }
        self.previous = commit;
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
            None => return,
        };
        match touched {
            Ok(touched) => touched.save(&path),
            Err(error) => tracing::debug!(%error, "cannot read a VM's working set"),
        }
    }
}
