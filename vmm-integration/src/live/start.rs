//! New VMs, each in a new workspace: booted, restored or forked.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sbx_store::history::{
    Context, Head, Held, Identity, Kind, RefKind, Role, Tie, Workspace, WorkspaceError,
    check_ref_name, check_repo_name,
};
use sbx_store::storage::{Intent, Lookup, Writer};
use sbx_store::{IoContext, Result, Task};
use sbx_work::capture::{Capture, Captured, Goal, ImageInput, VmParts};
use sbx_work::driver::{Batch, NewWorkspace, check_new_workspaces};
use sbx_work::verbs;

use super::boot_config::BootConfig;
use super::console;
use super::launch::Launcher;
use super::record::{Record, VMS, Vm, VmState};
use super::run::Run;
use super::settings::Settings;
use super::supervisor::on_all_cores;
use crate::capture::storing;
use crate::files;
use crate::firecracker::program::Program;
use crate::images::VmCommit;
use crate::vms::Vms;

/// A VM to boot from Firecracker's configuration file.
pub struct Boot<'a> {
    pub config: &'a Path,
    /// Where the configuration's relative paths are looked for first.
    pub cwd: &'a Path,
    /// Canonical.
    pub to: &'a Path,
    /// Defaults to the name of `to`, which must then not be in use.
    pub repo: Option<&'a str>,
    /// If it exists, the VM's first commit follows its tip.
    pub branch: &'a str,
    pub is_new_branch: bool,
}

/// A commit to restore in a new workspace.
pub struct Restore<'a> {
    pub revision: &'a str,
    pub new_branch: Option<&'a str>,
    /// Canonical.
    pub to: &'a Path,
    /// Even if the snapshot does not fit this host.
    pub force: bool,
}

/// A workspace and its VM, until both are on record. Dropping it before then takes it all back.
pub(super) struct Newborn<'a> {
    vms: &'a Vms,
    pub workspace: Workspace,
    record: Record,
    pub run: Option<Run>,
    made_dir: bool,
    is_logged: bool,
}

impl Vms {
    pub fn boot(self: &Arc<Self>, task: &Task, boot: &Boot, settings: &Settings) -> Result<Vm> {
        settings.check()?;
        let program = Program::inspect(&settings.firecracker)?;
        let repo = self.repo_for(task, boot)?;
        let new = NewWorkspace {
            dir: Some(boot.to.into()),
            branch: Some(boot.branch.into()),
            is_new_branch: boot.is_new_branch,
        };
        self.check_new(task, &repo, std::slice::from_ref(&new))?;
        let tip = self.store.read_ref(&repo, RefKind::Branch, boot.branch)?;
        let mut vm = Newborn::new(
            self,
            &repo,
            boot.to,
            Head { branch: new.branch, commit: tip, merging: None },
            settings,
        )?;

        let settings = vm.record.own_settings();
        let config = BootConfig::read(boot.config, boot.cwd, &settings)?;
        config.warnings.iter().for_each(|warning| task.warn(warning));
        let context = Context::of_branch(&repo, boot.branch);
        let mut disks = DiskImport::open(&config.disks)?;
        let base = verbs::commit_aside(
            &self.store,
            task,
            &context,
            None,
            Role::Base,
            "a VM's disks before it was booted",
            &mut disks,
        )?;
        let launcher = Launcher {
            vms: self,
            task,
            workspace: &vm.workspace,
            settings: &settings,
            program: &program,
        };
        vm.run = Some(launcher.boot(&config, &self.store.hold(base)?)?);

        let intent = Intent::new("vm start", Some(&repo), boot.to.to_string_lossy());
        let started = self.enrol(task, intent, None, vec![vm])?;
        self.describe(&started[0])
    }

    pub fn restore(
        self: &Arc<Self>,
        task: &Task,
        context: &Context,
        restore: &Restore,
        settings: &Settings,
    ) -> Result<Vm> {
        let Restore { revision, new_branch, to, force } = *restore;
        settings.check()?;
        let resolved = self.store.resolve(task, context, revision)?;
        let repo = context.repo.as_ref().unwrap_or(&resolved.repo);
        let branch = new_branch.map(str::to_owned).or(resolved.branch.clone());
        let new =
            [NewWorkspace { dir: Some(to.into()), branch, is_new_branch: new_branch.is_some() }];
        self.check_new(task, repo, &new)?;
        let commit = &self.store.hold(resolved.id)?;
        let batch = &Batch {
            command: "vm start",
            repo,
            commit,
            new: &new,
            source: None,
            allow_other: false,
        };
        let started = self.restore_all(task, batch, settings, force)?;
        self.describe(&started[0])
    }

    /// Refuses a commit that is not a VM, or that does not fit this host and `settings`.
    pub(super) fn examine(
        &self,
        task: &Task,
        commit: &Held,
        settings: &Settings,
        force: bool,
    ) -> Result<(VmCommit, Program)> {
        let vm = VmCommit::read(&self.store, commit)?;
        let program = Program::inspect(&settings.firecracker)?;
        vm.machine.check_fit(&program, force)?.into_iter().for_each(|warning| task.warn(warning));
        Ok((vm, program))
    }

    /// Either every VM starts, or none does and nothing is left.
    pub(super) fn restore_all(
        self: &Arc<Self>,
        task: &Task,
        batch: &Batch,
        settings: &Settings,
        force: bool,
    ) -> Result<Vec<Workspace>> {
        let (stored, program) = self.examine(task, batch.commit, settings, force)?;
        let sandbox =
            stored.machine.sandbox.as_ref().map(|_| settings.sandbox.clone().unwrap_or_default());
        let (settings, mut vms) = (&Settings { sandbox, ..settings.clone() }, Vec::new());
        for (dir, head) in batch.places() {
            vms.push(Newborn::new(self, batch.repo, dir, head, settings)?);
        }
        on_all_cores(&mut vms, |vm| {
            task.check()?;
            let (workspace, settings) = (&vm.workspace, &vm.record.own_settings());
            vm.run = Some(
                Launcher { vms: self, task, workspace, settings, program: &program }
                    .restore(&stored)?,
            );
            Ok(())
        })?;
        self.enrol(task, batch.intent(), Some(batch), vms)
    }

    /// Logs new branches and running VMs as one operation, and hands the VMs to supervisors.
    fn enrol(
        self: &Arc<Self>,
        task: &Task,
        intent: Intent,
        batch: Option<&Batch>,
        mut vms: Vec<Newborn>,
    ) -> Result<Vec<Workspace>> {
        // Taken first, so that nobody finds a workspace before it has its process.
        let cells: Vec<_> = vms.iter().map(|vm| self.runs.get(vm.workspace.tie.id)).collect();
        let mut locked: Vec<_> = cells.iter().map(|cell| cell.lock()).collect();
        self.store.records().transact(task, intent, |log| {
            batch.iter().try_for_each(|batch| batch.add_branches(&self.store, log))?;
            for Newborn { workspace, record, .. } in &vms {
                if Workspace::at(log, &workspace.dir)?.is_some_and(|other| other.kind() == Kind::Vm)
                {
                    return Err(WorkspaceError::NotEmpty(workspace.dir.clone()).into());
                }
                self.store.put_workspace(log, workspace)?;
                log.set(&VMS, &workspace.key(), record)?;
            }
            Ok(())
        })?;
        vms.iter_mut().for_each(|vm| vm.is_logged = true);
        for ((vm, cell), slot) in vms.iter_mut().zip(&cells).zip(&mut locked) {
            if let Some(run) = vm.run.take() {
                self.supervise(&vm.workspace, &vm.record.settings, cell, slot.insert(run))?;
            }
        }
        Ok(vms.iter().map(|vm| vm.workspace.clone()).collect())
    }

    pub(super) fn check_new(&self, task: &Task, repo: &str, new: &[NewWorkspace]) -> Result<()> {
        for dir in new.iter().filter_map(|new| new.dir.as_ref()) {
            // Its directory may be gone, but its VM may still be running.
            let old = Workspace::at(self.store.records(), dir)?;
            if let Some(old) = old.filter(|old| old.kind() == Kind::Vm && task.sees(&old.tie.repo))
            {
                return Err(WorkspaceError::AlreadyOne { dir: old.dir, repo: old.tie.repo }.into());
            }
        }
        check_new_workspaces(&self.store, task, repo, new)
    }

    fn repo_for(&self, task: &Task, boot: &Boot) -> Result<String> {
        let repo =
            boot.repo.map_or_else(|| verbs::default_repo_name(boot.to), |repo| Ok(repo.into()))?;
        check_repo_name(&repo).and(check_ref_name(boot.branch))?;
        // A boot that failed leaves a repo with nothing but the imported disks.
        let has_branch =
            || self.store.refs(&repo, RefKind::Branch, "", "", 1).map(|refs| !refs.is_empty());
        if boot.repo.is_none()
            && (has_branch()? || !self.store.workspaces(task, Some(&repo))?.is_empty())
        {
            return Err(WorkspaceError::NameTaken(repo).into());
        }
        Ok(repo)
    }

    /// The lowest value of `{n}` that no VM has.
    fn take_number(&self) -> Result<u32> {
        let mut promised = self.numbers.lock();
        let mut taken = promised.clone();
        let records = self.store.records().list(&VMS, b"")?;
        taken.extend(records.iter().filter_map(|(_, record)| record.number));
        let number = (0..).find(|number| !taken.contains(number)).unwrap_or_default();
        promised.insert(number);
        Ok(number)
    }
}

impl<'a> Newborn<'a> {
    pub fn new(
        vms: &'a Vms,
        repo: &str,
        dir: &Path,
        head: Head,
        settings: &Settings,
    ) -> Result<Self> {
        let made_dir = !dir.exists();
        fs::create_dir_all(dir).context("create", dir)?;
        let tie = Tie { manager: Some(Kind::Vm), ..Tie::new(repo, Some(Identity::of(dir)?)) };
        // Of two that start in one directory at once, only one can make this.
        let log = dir.join(console::OUTPUT);
        File::create_new(log).map_err(|error| match error.kind() {
            std::io::ErrorKind::AlreadyExists => WorkspaceError::NotEmpty(dir.into()).into(),
            _ => sbx_store::Error::Io { action: "write in", path: dir.into(), source: error },
        })?;
        let mut vm = Self {
            vms,
            workspace: Workspace { dir: dir.into(), tie, head },
            record: Record {
                settings: settings.clone(),
                number: None,
                state: VmState::Running,
                saved: None,
            },
            run: None,
            made_dir,
            is_logged: false,
        };
        vm.record.number = settings.uses_number().then(|| vms.take_number()).transpose()?;
        Ok(vm)
    }
}

impl Drop for Newborn<'_> {
    fn drop(&mut self) {
        if !self.is_logged {
            self.run.take().inspect(|run| run.dir.mark_spent());
            files::discard(&sbx_sandbox::folder(&self.vms.store, self.workspace.tie.id));
            if console::remove_all(&self.workspace.dir) && self.made_dir {
                let _ = fs::remove_dir(&self.workspace.dir);
            }
        }
        if let Some(number) = self.record.number {
            self.vms.numbers.lock().remove(&number);
        }
    }
}

/// The disks that a configuration names.
struct DiskImport(Vec<(String, ImageInput)>);

impl DiskImport {
    fn open(disks: &[(String, PathBuf)]) -> Result<Self> {
        let open =
            |(id, path): &(String, PathBuf)| Ok((id.clone(), ImageInput::open(path, false)?));
        disks.iter().map(open).collect::<Result<_>>().map(Self)
    }
}

impl Capture for DiskImport {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let sizes = self.0.iter().filter_map(|(_, disk)| disk.file.metadata().ok());
        writer.task().begin("reading", sizes.map(|disk| disk.len()).sum());
        let mut parts = VmParts::default();
        for (id, disk) in &self.0 {
            parts
                .disks
                .insert(id.clone(), storing::store_file(writer, &disk.file, &disk.path, None)?);
        }
        storing::captured(writer, goal, &parts, None)
    }
}
