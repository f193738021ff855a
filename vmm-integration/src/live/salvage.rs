//! After a process has ended unasked. Its memory is gone, and its disks are newer than any stored
//! memory, so they become a safety commit of their own and are never paired with it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;

use sbx_store::history::{Context, Role, Workspace};
use sbx_store::objects::{CommitId, Image};
use sbx_store::storage::Writer;
use sbx_store::{IoContext, Result, Task};
use sbx_work::capture::{Capture, Captured, Goal, VmParts};
use sbx_work::verbs;

use super::console;
use super::disks::{COW_DIR, PLAIN_DIR};
use super::record::{Record, VmState};
use super::run::Run;
use super::run_dir::RunDir;
use super::supervisor::ACTOR;
use crate::capture::storing;
use crate::firecracker::process::Process;
use crate::vms::Vms;

impl VmState {
    /// The state of a VM whose process has ended unasked.
    pub(super) fn after(process: &Process) -> Self {
        if process.ended_well() {
            return Self::Exited;
        }
        tracing::warn!(log = ?process.logs.log, error = %process.last_words(), "a VM crashed");
        Self::Crashed
    }
}

impl Vms {
    /// If the process in `slot` has ended, saves its disks and records how it went.
    pub(super) fn notice_exit(&self, workspace: &Workspace, slot: &mut Option<Run>) {
        let Some(Run { process, dir, disks, .. }) =
            slot.take_if(|run| run.process.held.has_ended())
        else {
            return;
        };
        let state = VmState::after(&process);
        // Closed, they are as a killed holder would have left them.
        drop(disks);
        self.settle(workspace, dir, Some(state));
        self.processes.lock().remove(&workspace.tie.id);
    }

    /// If this fails the directory stays, and the next start tries again. There is no `state` for
    /// a run that a later one has followed.
    pub(super) fn settle(&self, workspace: &Workspace, dir: RunDir, state: Option<VmState>) {
        let settle = || -> Result<()> {
            let (workspace, record) = (self.reread(workspace)?, self.record(workspace)?);
            let saved = self.save_disks(&workspace, &dir)?;
            // A kill between a suspend's commit and its clean-up is no crash.
            if let Some(state) = state.filter(|_| record.state == VmState::Running) {
                self.write_record(ACTOR, &workspace, &Record { state, saved, ..record })?;
            }
            dir.mark_spent();
            if state.is_some() && !workspace.is_missing() {
                console::remove_devices(&workspace.dir);
            }
            Ok(())
        };
        if let Err(error) = settle() {
            tracing::error!(%error, kept = ?dir.0, "cannot save the disks of a VM that ended");
        }
    }

    /// Makes no commit if every disk is as the run's origin or `HEAD` has it.
    fn save_disks(&self, workspace: &Workspace, dir: &RunDir) -> Result<Option<CommitId>> {
        let (store, task, head) = (&self.store, Task::new(ACTOR), workspace.head.commit);
        let [origin, previous] = dir.commits();
        let held = [head, origin, previous].map(|id| store.hold(id?).ok());
        let mut stored = Vec::new();
        for commit in &held {
            let parts = commit.as_ref().map(|commit| storing::reusable_parts(store, commit));
            stored.push(parts.transpose()?.flatten().map(|parts| parts.disks));
        }
        let latest = stored.iter().flatten().last().cloned().unwrap_or_default();
        let mut disks = Remains { vms: self, dir, latest };
        let found = sbx_store::parallel::run(|| disks.store(&Writer::dry(store.objects(), &task)))?;
        if found.is_empty() || stored[..2].iter().flatten().any(|known| *known == found) {
            return Ok(None);
        }
        let (context, message) = (
            Context::of_workspace(workspace.clone()),
            "the disks of a VM that ended, without its memory",
        );
        verbs::commit_aside(store, &task, &context, head, Role::Saved, message, &mut disks)
            .map(Some)
    }
}

struct Remains<'a> {
    vms: &'a Vms,
    dir: &'a RunDir,
    /// The newest stored disks, which stand for those that were not written to.
    latest: BTreeMap<String, Image>,
}

impl Remains<'_> {
    fn store(&self, writer: &Writer) -> Result<BTreeMap<String, Image>> {
        let mut disks = self.latest.clone();
        for (id, path) in self.list(COW_DIR)? {
            if let Some(sealed) = self.vms.lazy.recover(&path)? {
                disks.insert(id, sealed.store(writer)?);
            }
        }
        for (id, path) in self.list(PLAIN_DIR)? {
            let file = File::open(&path).context("open", &path)?;
            let image = storing::store_file(writer, &file, &path, self.latest.get(&id).copied())?;
            disks.insert(id, image);
        }
        Ok(disks)
    }

    fn list(&self, folder: &str) -> Result<Vec<(String, PathBuf)>> {
        let folder = self.dir.0.join(folder);
        let entries = match fs::read_dir(&folder) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.context("list", &folder)?,
        };
        let named =
            |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
        entries.map(|entry| entry.map(named).context("list", &folder)).collect()
    }
}

impl Capture for Remains<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        writer.distrust();
        let parts = VmParts { disks: self.store(writer)?, ..VmParts::default() };
        storing::captured(writer, goal, &parts, None)
    }
}
