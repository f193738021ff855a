//! Starting a process: laying out its files, then booting it or loading a snapshot.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sbx_store::history::{Held, Workspace};
use sbx_store::objects::{Content, DISKS, Image};
use sbx_store::{IoContext, Result, Task};
use sbx_sync::remote;
use sbx_work::capture::VmParts;
use serde_json::{Value, json};

use super::boot_config::{BootConfig, VSOCK_DIR, VSOCK_NAME};
use super::console;
use super::disks::{COW_DIR, Disk, PLAIN_DIR};
use super::run::{Memory, Run, RunDir, Staging, TMPFS_LINK};
use super::settings::{MemoryBackend, Settings};
use super::supervisor::ACTOR;
use crate::capture::staging::StagingDir;
use crate::error::Error;
use crate::firecracker::config::Drive;
use crate::firecracker::process::{Launch, Process};
use crate::firecracker::program::Program;
use crate::firecracker::root::Root;
use crate::images::{self, VmCommit};
use crate::lazy::SharedFile;
use crate::machine::Machine;
use crate::uffd::PageServer;
use crate::vms::{Folder, Vms};
use crate::working_set::PageSet;
use crate::{doctor, files};

/// Everything about a launch but what it starts from.
pub(super) struct Launcher<'a> {
    pub vms: &'a Vms,
    pub task: &'a Task,
    pub workspace: &'a Workspace,
    /// With `{n}` filled in.
    pub settings: &'a Settings,
    pub program: &'a Program,
}

/// A run's files, before it has a process.
struct Site {
    root: Root,
    disks: Vec<(Drive, Disk)>,
    staging: Staging,
    dir: RunDir,
}

impl Launcher<'_> {
    /// `base` holds the imported disks.
    pub fn boot(&self, config: &BootConfig, base: &Held) -> Result<Run> {
        let machine = Machine::describe(&config.config, self.program.version, None)?;
        let disks = VmParts::of(self.vms.store.objects().as_ref(), &base.tree)?.disks;
        let spawn = || {
            let mut site = self.lay_out(&machine, base, &disks)?;
            let args = config.install(&mut site.root)?;
            self.spawn(site, args, &machine, base, None)
        };
        let mut run = spawn()?;
        // Firecracker answers once it has built the VM.
        if let Err(error) = run.api.instance() {
            // If that fails with a call waiting, it panics before it says why. Left alone, it says.
            drop(run);
            return Err(spawn()?.process.explain(error).into());
        }
        run.dir.mark_unsaved(base.id)?;
        Ok(run)
    }

    /// Loads `vm` and lets it run.
    pub fn restore(&self, vm: &VmCommit) -> Result<Run> {
        let mut machine = vm.machine.clone();
        let is_guess = machine.drives.is_empty() && !vm.parts.disks.is_empty();
        if is_guess {
            let as_sbx_would = |id: &String| Drive {
                id: id.clone(),
                path: format!("{DISKS}/{id}"),
                read_only: false,
                pmem: false,
            };
            machine.drives = vm.parts.disks.keys().map(as_sbx_would).collect();
        }
        // A load opens whatever paths the snapshot has, and they may be another VM's files. Until
        // the guest runs nothing is written, so a wrong record can be corrected from the process.
        for _ in 0..2 {
            let mut run = self.load(vm, &machine).map_err(|error| match error.fault() {
                Some(Error::Rejected { request, message })
                    if is_guess && message.contains("os error 2") =>
                {
                    let (request, message) = (request.clone(), message.clone());
                    Error::DrivesUnrecorded(Error::Rejected { request, message }.into()).into()
                }
                _ => error,
            })?;
            let config = run.api.config().map_err(|error| run.process.explain(error))?;
            let found = Machine::describe(&config, self.program.version, None)?;
            if run.foreign_drive(&found.drives).is_none()
                && found.vsock.is_some() == machine.vsock.is_some()
            {
                run.holds_devices |= !found.interfaces.is_empty();
                run.dir.mark_unsaved(vm.commit.id)?;
                if let Err(error) = run.api.resume() {
                    run.dir.mark_spent();
                    return Err(run.process.explain(error).into());
                }
                return Ok(run);
            }
            machine = found;
        }
        Err(Error::invalid("snapshot", "its drives differ from one load to the next").into())
    }

    fn load(&self, vm: &VmCommit, machine: &Machine) -> Result<Run> {
        let mut request = self.overrides(machine)?;
        let mut site = self.lay_out(machine, &vm.commit, &vm.parts.disks)?;
        // One for the repo: its commits descend from few boots, and wake up much alike.
        let hint = remote::working_set_file(&self.vms.store, &self.workspace.tie.repo);
        hint.parent().map(files::make_private_dir).transpose()?;
        let (memory, backend) =
            self.provide_memory(&mut site, vm, machine, PageSet::load(&hint, vm.memory.len))?;
        request["mem_backend"] = backend;
        request["snapshot_path"] = site.root.write_own("vmstate", &vm.vmstate)?.into();
        let mut run = self.spawn(site, Vec::new(), machine, &vm.commit, Some(memory))?;
        run.end_on_lost_memory()?;
        run.api.load(request).map_err(|error| run.process.explain(error))?;
        run.working_set = Some(hint);
        Ok(run)
    }

    /// The fields of a load that a snapshot does not carry, or that differ for this VM.
    fn overrides(&self, machine: &Machine) -> Result<Value> {
        let (settings, version) = (self.settings, self.program.version);
        let too_old = |what| {
            Error::Unsupported(format!("Firecracker {version} cannot {what}; that came with 1.16"))
        };
        let mut request = json!({ version.tracking_field(): true });
        if !settings.taps.is_empty() {
            let tap = |(id, tap)| json!({ "iface_id": id, "host_dev_name": tap });
            request["network_overrides"] = settings.taps.iter().map(tap).collect();
        }
        let own_vsock =
            Path::new(VSOCK_DIR).join(self.vsock_socket().file_name().unwrap_or_default());
        if machine.vsock.as_ref().is_some_and(|recorded| own_vsock != Path::new(recorded)) {
            if !version.overrides_vsock() {
                return Err(too_old("move a snapshot's vsock socket").into());
            }
            request["vsock_override"] = json!({ "uds_path": own_vsock.to_string_lossy() });
        }
        if settings.sync_clock {
            if !version.sets_clock() {
                return Err(too_old("set a restored guest's clock").into());
            }
            request["clock_realtime"] = true.into();
        }
        Ok(request)
    }

    fn lay_out(
        &self,
        machine: &Machine,
        commit: &Held,
        images: &BTreeMap<String, Image>,
    ) -> Result<Site> {
        let dir = RunDir::create(&self.vms.folder(Folder::Runs), self.workspace)?;
        let recorded = machine.drives.iter().map(|drive| drive.path.as_str());
        let mut root = Root::create(
            &dir.0.join("process"),
            self.program,
            self.settings.jailer.as_ref(),
            recorded,
        )?;
        let staging = self.make_staging(&dir, &mut root)?;
        let log = console::start_firecracker_log(&self.workspace.dir)?;
        root.hand_over(&log)?;
        root.expose_file(&log, Path::new(&root.own("log").1))?;
        if machine.vsock.is_some() {
            self.expose_vsock(&mut root)?;
        }

        let mut disks: Vec<(Drive, Disk)> = Vec::new();
        for drive in &machine.drives {
            let image =
                images.get(&drive.id).ok_or_else(|| Error::DiskMissing(drive.id.clone()))?;
            let disk = self.make_disk(&dir, &root, drive, commit, *image)?;
            let is_twin = |(other, _): &(Drive, _)| {
                other.path == drive.path && other.read_only && drive.read_only
            };
            if !disks.iter().any(is_twin) {
                root.expose_file(disk.path(), Path::new(&drive.path))?;
            }
            disks.push((drive.clone(), disk));
        }
        console::link_disks(
            &self.workspace.dir,
            disks.iter().map(|(drive, disk)| (drive.id.as_str(), disk.path())),
        )?;
        Ok(Site { root, disks, staging, dir })
    }

    fn make_staging(&self, dir: &RunDir, root: &mut Root) -> Result<Staging> {
        let (path, seen_as) = root.own("staging");
        files::make_private_dir(&path)?;
        root.hand_over(&path)?;
        let mut staging = Staging { tmpfs: None, disk: StagingDir::new(path, seen_as) };
        if let Some(tmpfs) = self.vms.tmpfs.usable() {
            let (path, seen_as) =
                (tmpfs.join(format!("sbx-{}", files::random_name()?)), root.own("tmpfs").1);
            symlink(&path, dir.0.join(TMPFS_LINK)).context("create a link in", &dir.0)?;
            files::make_new_private_dir(&path)?;
            root.hand_over(&path)?;
            root.expose_dir(&path, Path::new(&seen_as))?;
            staging.tmpfs = Some(StagingDir::new(path, seen_as));
        }
        Ok(staging)
    }

    fn vsock_socket(&self) -> PathBuf {
        match &self.settings.vsock {
            Some(path) => path.into(),
            None => self.workspace.dir.join(VSOCK_DIR).join(VSOCK_NAME),
        }
    }

    /// Firecracker needs the whole directory, for the guest's connections to `SOCKET_PORT`.
    fn expose_vsock(&self, root: &mut Root) -> Result<()> {
        let socket = self.vsock_socket();
        let dir = socket.parent().unwrap_or(&socket);
        if self.settings.vsock.is_none() {
            files::make_private_dir(dir)?;
            files::open_dir(dir)?;
            root.hand_over(dir)?;
            files::discard(&socket);
        } else if !files::clear_stale_socket(&socket) {
            let why = format!("{socket:?} is in use; put {{n}} in it, so that each VM has its own");
            return Err(Error::invalid("vsock socket", why).into());
        }
        Ok(root.expose_dir(dir, Path::new(VSOCK_DIR))?)
    }

    fn make_disk(
        &self,
        dir: &RunDir,
        root: &Root,
        drive: &Drive,
        commit: &Held,
        image: Image,
    ) -> Result<Disk> {
        let lazy = &self.vms.lazy;
        // Writes to pmem stay in the page cache, where a seal would not see them.
        let can_mount = !self.settings.copy_disks && (drive.read_only || !drive.pmem);
        if can_mount {
            let state = dir.0.join(COW_DIR).join(&drive.id);
            let mounted = match drive.read_only {
                true => lazy.share(commit, image).map(|file| Disk::Shared(file, image)),
                false => lazy.disk(commit, image, &state).map(Disk::Cow),
            };
            match mounted {
                Ok(disk) => return Ok(disk),
                Err(error) => {
                    self.task.warn(format!("disks are copied, since there is no mount: {error}"))
                }
            }
            files::discard(&state);
        }
        files::make_private_dir(&dir.0.join(PLAIN_DIR))?;
        let path = dir.0.join(PLAIN_DIR).join(&drive.id);
        images::write_out(&self.vms.store, self.task, image, &path)?;
        root.hand_over(&path)?;
        Ok(Disk::Plain(path, drive.read_only.then_some(image)))
    }

    /// The memory as a file on the mount, unless it is to come another way.
    fn mounted_memory(
        &self,
        vm: &VmCommit,
        machine: &Machine,
    ) -> Result<Option<Box<dyn SharedFile>>> {
        let share = || self.vms.lazy.share(&vm.commit, vm.memory);
        let warn = |error: &_| {
            self.task.warn(format!("VMs share no memory, since there is no mount: {error}"))
        };
        match self.settings.memory {
            Some(MemoryBackend::Fuse | MemoryBackend::Copy) if machine.huge_pages => Err(
                Error::invalid("memory backend", "a guest with huge pages loads only through uffd")
                    .into(),
            ),
            Some(MemoryBackend::Fuse) => share().map(Some),
            None if !machine.huge_pages => Ok(share().inspect_err(warn).ok()),
            _ => Ok(None),
        }
    }

    /// In the background, brings the hinted `ranges` from a remote, and `then` puts them to use.
    fn prefetch(
        &self,
        vm: &VmCommit,
        ranges: Vec<Range<u64>>,
        then: impl FnOnce(&[Range<u64>]) + Send + 'static,
    ) -> Result<()> {
        let (store, memory) = (self.vms.store.clone(), vm.memory);
        if ranges.is_empty() {
            return Ok(());
        }
        self.vms.spawn(move || {
            if let Err(error) =
                remote::prefetch(&store, &Task::new(ACTOR), Content::Image(memory), &ranges)
            {
                tracing::debug!(%error, "cannot fetch a VM's working set");
            }
            then(&ranges);
        })
    }

    /// Returns what keeps the memory available, and the `mem_backend` of the load.
    fn provide_memory(
        &self,
        site: &mut Site,
        vm: &VmCommit,
        machine: &Machine,
        hint: PageSet,
    ) -> Result<(Memory, Value)> {
        let (path, seen_as) = site.root.own("memory");
        let pages_in = || match self.settings.memory {
            Some(chosen) => chosen == MemoryBackend::Uffd,
            None => machine.huge_pages || doctor::userfaultfd().is_ok(),
        };
        let (memory, kind) = match self.mounted_memory(vm, machine)? {
            Some(file) => {
                let file: Arc<dyn SharedFile> = file.into();
                site.root.expose_file(file.path(), Path::new(&seen_as))?;
                let cached = file.clone();
                self.prefetch(vm, hint.ranges(), move |ranges| cached.prefetch(ranges))?;
                (Memory::Mounted(file), "File")
            }
            None if pages_in() => {
                let ranges = hint.ranges();
                let (server, fetching) = PageServer::start(&path, vm.pages(&self.vms.store), hint)?;
                self.prefetch(vm, ranges, move |_| drop(fetching))?;
                site.root.hand_over(&path)?;
                (Memory::Paged(server), "Uffd")
            }
            None => {
                images::write_out(&self.vms.store, self.task, vm.memory, &path)?;
                site.root.hand_over(&path)?;
                (Memory::Copied, "File")
            }
        };
        Ok((memory, json!({ "backend_type": kind, "backend_path": seen_as })))
    }

    fn spawn(
        &self,
        site: Site,
        mut args: Vec<String>,
        machine: &Machine,
        origin: &Held,
        memory: Option<Memory>,
    ) -> Result<Run> {
        let Self { settings, workspace, program, .. } = *self;
        let is_known =
            |id: &&String| machine.interfaces.iter().any(|interface| interface.id == **id);
        if let Some(id) = settings
            .taps
            .keys()
            .find(|id| !is_known(id))
            .filter(|_| machine.firecracker_version.is_some())
        {
            return Err(Error::invalid(
                "network override",
                format!("the VM has no interface {id:?}"),
            )
            .into());
        }
        args.extend(["--log-path".into(), site.root.own("log").1]);
        args.extend(settings.firecracker_args.iter().cloned());
        let launch = Launch {
            program,
            args,
            netns: settings.netns.as_deref().map(Path::new),
            log: workspace.dir.join(console::FIRECRACKER_LOG),
            console_input: console::open_input(&workspace.dir)?,
            console_output: console::open_log(&workspace.dir.join(console::OUTPUT))?,
        };
        let mut process = Process::spawn(&site.root, launch)?;
        Ok(Run {
            api: process.connect()?,
            process,
            memory,
            disks: site.disks,
            dir: site.dir,
            program: program.clone(),
            staging: site.staging,
            _origin: origin.clone(),
            previous: origin.clone(),
            knows_dirty_pages: true,
            working_set: None,
            alarm: None,
            holds_devices: !machine.interfaces.is_empty() || settings.vsock.is_some(),
        })
    }
}
