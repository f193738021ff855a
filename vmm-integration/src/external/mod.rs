//! VMs that something else launched: capturing them, and serving their memory.

mod interrupts;
mod marks;
mod serve;
mod target;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sbx_store::history::{Context, Held};
use sbx_store::objects::CommitId;
use sbx_store::storage::Writer;
use sbx_store::{Result, Task};
use sbx_work::capture::{Capture, Captured, Goal, VmParts};
use sbx_work::verbs;
use sbx_work::verbs::{CommitOptions, Committed};

use self::marks::Mark;
use self::target::Target;
use crate::capture::staging::Slot;
use crate::capture::{Snapshot, Subject, Then, copy, storing};
use crate::error::Error;
use crate::files;
use crate::firecracker::api::{Api, SnapshotKind};
use crate::firecracker::config::Drive;
use crate::machine::Machine;
use crate::vms::{Folder, Vms};

impl Vms {
    /// Commits the VM behind `socket` to the context's branch. `diff` is the caller's promise that
    /// nothing else snapshots that process.
    pub fn commit_foreign(
        &self,
        task: &Task,
        context: &Context,
        options: &CommitOptions,
        socket: &Path,
        diff: bool,
    ) -> Result<Committed> {
        let api = Api::connect(socket)?;
        let pid = api.pid().ok_or_else(|| {
            Error::Unsupported(
                "that Firecracker is in a pid namespace that sbx cannot see into".into(),
            )
        })?;
        let real = fs::canonicalize(socket).ok();
        let is_it = |(_, process): &&(_, crate::VmProcess)| {
            fs::canonicalize(&process.api_socket).ok() == real
        };
        if let Some((dir, _)) = self.processes.lock().values().find(is_it) {
            return Err(Error::OwnVm(dir.clone()).into());
        }
        let target = Target::new(pid)?;
        let turn = self.foreign.get(target.identity.clone());
        let _turn = turn.lock();
        let parent_file = self.make(Folder::Parents)?.join(&target.identity);
        let mut vm =
            Foreign { vms: self, api, socket, target, diff, parent_file, pause: Duration::ZERO };
        let committed = verbs::commit_to_branch(&self.store, task, context, options, &mut vm)?;
        Ok(Committed { pause: vm.pause, ..committed })
    }
}

struct Foreign<'a> {
    vms: &'a Vms,
    api: Api,
    socket: &'a Path,
    target: Target,
    diff: bool,
    /// Names the commit of the process's previous snapshot. It is absent from the start of a
    /// capture until that is stored, so that one which never finishes forces a Full.
    parent_file: PathBuf,
    pause: Duration,
}

impl Foreign<'_> {
    fn previous(&self) -> Result<Option<(Held, VmParts)>> {
        let id =
            fs::read(&self.parent_file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let Some(Ok(commit)) = id.map(|id| self.vms.store.hold(id)) else {
            self.forget_ended_processes();
            return Ok(None);
        };
        let parts = storing::reusable_parts(&self.vms.store, &commit)?;
        Ok(parts.map(|parts| (commit, parts)))
    }

    fn forget_ended_processes(&self) {
        for path in self.vms.entries(Folder::Parents) {
            if !Target::is_alive(&path.file_name().unwrap_or_default().to_string_lossy()) {
                files::discard(&path);
            }
        }
    }

    /// Returns the snapshot, each drive as it was then, and what owns the staged files.
    fn take(
        &mut self,
        task: &Task,
        subject: &Subject,
        drives: &[Drive],
        doubt: Option<String>,
    ) -> Result<(Snapshot, Vec<File>, (Mark, Slot))> {
        let opened = drives.iter().map(|drive| self.target.open_drive(drive));
        let opened = opened.collect::<Result<Vec<_>, _>>()?;
        let (scratch, target) = (self.vms.make(Folder::Scratch)?, &self.target);
        let name = format!(".sbx-capture-{}", files::random_name()?);
        let tmpfs = self.vms.tmpfs.usable().filter(|dir| target.reaches(dir));
        let tmpfs = tmpfs.map(|dir| target.staging_dir(Some(dir), &name));
        let disk = target.staging_dir(target.reaches(&scratch).then_some(&scratch), &name);

        let dirs = tmpfs.iter().chain([&disk]).map(|dir| dir.path.as_path());
        let mark = Mark::create(&self.vms.make(Folder::Captures)?, target, self.socket, dirs)?;
        // The one on disk is needed only without room in RAM, and may be impossible in a jail.
        let in_ram = tmpfs.filter(|dir| target.make_dir(&dir.path).is_ok());
        let made = target.make_dir(&disk.path);
        let (slot, reason) = match (subject.plan(doubt, in_ram.as_ref(), &disk), made) {
            (Ok((slot, _)), Err(error)) if !slot.is_in_memory() => return Err(error.into()),
            (Err(_), Err(error)) => return Err(error.into()),
            (planned, _) => planned?,
        };
        if let Some(reason) = reason.as_ref().filter(|_| self.diff) {
            task.warn(format!("took a Full snapshot, since {reason}"));
        }
        let kind = if reason.is_some() { SnapshotKind::Full } else { SnapshotKind::Diff };
        let freeze = || {
            let freeze = |(drive, (file, dir)): (&Drive, (File, Option<_>))| match drive.read_only {
                true => Ok(file),
                false => {
                    let beside = dir.as_ref().map(files::fd_path);
                    let near: Vec<_> =
                        [scratch.as_path()].into_iter().chain(beside.as_deref()).collect();
                    copy::freeze(&file, &near, &scratch)
                }
            };
            drives.iter().zip(opened).map(freeze).collect()
        };

        task.check()?;
        match fs::remove_file(&self.parent_file) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                return sbx_store::IoContext::context(Err(error), "remove", &self.parent_file);
            }
            _ => {}
        }
        let interrupts = interrupts::defer();
        let pausing = subject.running.then(|| mark.pausing()).transpose()?;
        let (snapshot, disks) =
            subject.capture(&mut self.api, kind, &slot, Then::Resume, freeze)?;
        drop((pausing, interrupts));
        Ok((snapshot, disks, (mark, slot)))
    }
}

impl Capture for Foreign<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let subject = Subject::inspect(&mut self.api)?;
        let machine =
            Machine::describe(&subject.config, subject.version, subject.version.snapshot_format())?;
        let previous = self.previous()?;
        let doubt = match &previous {
            _ if !self.diff => Some("no Diff was asked for".to_owned()),
            None => Some("this store does not have that process's previous snapshot".to_owned()),
            Some(_) => None,
        };
        let (snapshot, frozen, _staged) =
            self.take(writer.task(), &subject, &machine.drives, doubt)?;
        self.pause = snapshot.pause;

        let like = match (&previous, &goal.parent) {
            (Some((_, parts)), _) => parts.clone(),
            (None, Some(parent)) if goal.reusable => VmParts::of(writer, &parent.tree)?,
            _ => VmParts::default(),
        };
        let mut disks = BTreeMap::new();
        for (Drive { id, path, .. }, file) in machine.drives.iter().zip(frozen) {
            let image =
                storing::store_file(writer, &file, Path::new(path), like.disks.get(id).copied())?;
            disks.insert(id.clone(), image);
        }
        let parts = snapshot.store(writer, &like, disks)?;
        storing::captured(writer, goal, &parts, Some(&machine))
    }

    fn stored(&mut self, commit: CommitId) {
        // No sync: the process does not outlive the host's page cache.
        if let Err(error) = fs::write(&self.parent_file, serde_json::json!(commit).to_string()) {
            tracing::warn!(%error, "cannot note a VM's snapshot, so its next one is a Full");
        }
    }
}
