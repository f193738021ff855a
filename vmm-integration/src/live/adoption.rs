//! Taking over the runs of an earlier server.

use std::collections::HashSet;
use std::sync::Arc;

use sbx_holder::Holder;
use sbx_store::Result;
use sbx_store::history::Workspace;

use super::disks::{COW_DIR, Disk, PLAIN_DIR};
use super::guest::Guest;
use super::launch::UFFD;
use super::record::VmState;
use super::run::{Memory, Run};
use super::run_dir::{PROCESS_PREFIX, RunDir};
use super::settings::{MemoryBackend, Settings};
use crate::error::Error;
use crate::firecracker::config::Drive;
use crate::firecracker::process::Process;
use crate::images::VmCommit;
use crate::uffd::{Client, PageServer};
use crate::vms::{Folder, Vms};
use crate::working_set::PageSet;

impl Vms {
    /// While a holder runs, all waits for the server, which alone can reach what that keeps.
    pub(crate) fn recover_runs(self: &Arc<Self>) {
        if !self.entries(Folder::Runs).is_empty() && !Holder::is_running(&self.store) {
            self.go_through_runs(Vec::new());
        }
    }

    /// Goes on with the VMs that the holder has kept, and saves the disks of those that have ended.
    pub fn adopt(self: &Arc<Self>) -> Result<()> {
        self.holder.adopt(PROCESS_PREFIX).map(|orphans| self.go_through_runs(orphans))
    }

    fn go_through_runs(self: &Arc<Self>, mut orphans: Vec<sbx_holder::Process>) {
        let with_process = |dir: RunDir| {
            let name = dir.process_name();
            (orphans.extract_if(.., |process| process.name() == name).next(), dir)
        };
        let mut runs =
            Vec::from_iter(self.entries(Folder::Runs).into_iter().map(RunDir).map(with_process));
        // A run whose disks could not be saved may have been followed by one that is alive.
        runs.sort_by_key(|(held, _)| held.as_ref().is_none_or(|held| held.has_ended()));
        let mut alive = HashSet::new();
        for (held, dir) in runs {
            match self.owner_of(&dir) {
                Ok(Some(workspace)) if dir.is_unsaved() && alive.contains(&workspace.tie.id) => {
                    drop(held);
                    self.settle(&workspace, dir, None);
                }
                Ok(Some(workspace)) if dir.is_unsaved() => {
                    let process = held.map(|held| Process { held, logs: dir.logs(&workspace) });
                    alive.extend(
                        self.take_over(&workspace, dir, process).then_some(workspace.tie.id),
                    );
                }
                // It never got as far as having a workspace, or that is done with it.
                Ok(_) => {
                    drop(held);
                    dir.mark_spent();
                }
                Err(error) => tracing::error!(%error, "cannot find the workspace of a VM"),
            }
        }
    }

    fn owner_of(&self, dir: &RunDir) -> Result<Option<Workspace>> {
        let Some(id) = dir.workspace_id() else {
            return Ok(None);
        };
        let Some(path) = self.store.workspace_dir(id)? else {
            return Ok(None);
        };
        Ok(Workspace::at(self.store.records(), &path)?.filter(|found| found.tie.id == id))
    }

    /// Returns whether it runs on.
    fn take_over(
        self: &Arc<Self>,
        workspace: &Workspace,
        dir: RunDir,
        process: Option<Process>,
    ) -> bool {
        let mut state = VmState::Crashed;
        if let Some(process) = process {
            if process.held.has_ended() {
                state = VmState::after(&process);
            } else {
                match self.go_on(workspace, RunDir(dir.0.clone()), process) {
                    // The run has the directory now.
                    Ok(true) => {
                        std::mem::forget(dir);
                        return true;
                    }
                    Ok(false) => {}
                    Err(error) => {
                        tracing::error!(%error, dir = ?workspace.dir, "cannot take over a VM")
                    }
                }
            }
            // The holder closes them, which is how a crash would have left them.
            let disks = std::fs::read_dir(dir.0.join(COW_DIR)).into_iter().flatten().flatten();
            disks.for_each(|disk| drop(self.lazy.adopt(&disk.path())));
        }
        self.settle(workspace, dir, Some(state));
        false
    }

    /// False if the earlier server had stored the VM, and was about to end it.
    fn go_on(
        self: &Arc<Self>,
        workspace: &Workspace,
        dir: RunDir,
        process: Process,
    ) -> Result<bool> {
        let record = self.record(workspace)?;
        if record.state != VmState::Running {
            return Ok(false);
        }
        let (settings, cell) = (record.own_settings(), self.runs.get(workspace.tie.id));
        let mut run = self.rebuild(workspace, &settings, dir, process)?;
        run.let_run()?;
        if let Err(error) = run.release_programs() {
            tracing::error!(%error, dir = ?workspace.dir, "a guest's programs are still stopped");
        }
        let mut slot = cell.lock();
        self.supervise(workspace, &settings, &cell, slot.insert(run)).map(|()| true)
    }

    fn rebuild(
        &self,
        workspace: &Workspace,
        settings: &Settings,
        dir: RunDir,
        process: Process,
    ) -> Result<Run> {
        let (manifest, mut progress, origin) = dir.published()?;
        let origin = self.store.hold(origin)?;
        let previous = self.store.hold(progress.previous).unwrap_or_else(|_| {
            (progress.previous, progress.knows_dirty_pages) = (origin.id, false);
            origin.clone()
        });
        let images =
            sbx_work::capture::VmParts::of(self.store.objects().as_ref(), &origin.tree)?.disks;
        let disk = |drive: &Drive| -> Result<_> {
            let missing = || Error::DiskMissing(drive.id.clone());
            let (image, plain) = (
                *images.get(&drive.id).ok_or_else(missing)?,
                dir.0.join(PLAIN_DIR).join(&drive.id),
            );
            let disk = match drive.read_only {
                _ if plain.exists() => Disk::Plain(plain, drive.read_only.then_some(image)),
                true => Disk::Shared(self.lazy.share(&origin, image)?, image),
                false => Disk::Cow(
                    self.lazy.adopt(&dir.0.join(COW_DIR).join(&drive.id))?.ok_or_else(missing)?,
                ),
            };
            Ok((drive.clone(), disk))
        };
        let disks = manifest.machine.drives.iter().map(disk).collect::<Result<_>>()?;
        let memory = match manifest.memory {
            Some(MemoryBackend::Fuse) => {
                let file =
                    self.lazy.share(&origin, VmCommit::read(&self.store, &origin)?.memory)?;
                file.guard(&process.held)?;
                Some(Memory::Mounted(file.into()))
            }
            Some(MemoryBackend::Uffd) => {
                let pages = VmCommit::read(&self.store, &origin)?.pages(&self.store);
                let (server, _) = PageServer::new(pages, PageSet::default())?;
                let client =
                    Client { uffd: process.kept(UFFD)?, regions: manifest.regions.clone() };
                server.serve(client, process.pidfd()?, &dir.page_journal())?;
                Some(Memory::Paged(server))
            }
            Some(MemoryBackend::Copy) | None => None,
        };
        Ok(Run {
            api: process.reconnect()?,
            process,
            memory,
            disks,
            staging: dir.staging(&manifest.root),
            dir,
            guest: manifest.machine.sandbox.as_ref().map(|_| Guest::of(workspace, settings)),
            manifest,
            progress,
            _origin: origin,
            previous,
            working_set: None,
        })
    }
}
