//! Starting a process: laying out its files, then booting it or loading a snapshot.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use sbx_net::Link;
use sbx_store::history::{Held, Workspace};
use sbx_store::objects::{Content, DISKS, Image};
use sbx_store::{IoContext, Result, Task};
use sbx_sync::remote;
use sbx_work::capture::VmParts;
use serde_json::{Value, json};

use super::boot_config::{BootConfig, MOVABLE_CLOCK, VSOCK_DIR};
use super::console;
use super::disks::{COW_DIR, Disk, PLAIN_DIR};
use super::guest::{self, ANSWER_TIMEOUT, Guest};
use super::run::{Memory, Run};
use super::run_dir::{Manifest, Progress, RunDir, STAGING, TMPFS};
use super::settings::{MemoryBackend, Settings};
use super::supervisor::ACTOR;
use crate::error::{Context, Error};
use crate::firecracker::config::Drive;
use crate::firecracker::process::{Launch, Netns, Process};
use crate::firecracker::program::Program;
use crate::firecracker::root::Root;
use crate::images::{self, VmCommit};
use crate::lazy::SharedFile;
use crate::machine::Machine;
use crate::uffd::{self, Client, PageServer};
use crate::vms::{Folder, Vms};
use crate::working_set::PageSet;
use crate::{doctor, files};

/// The holder's label for the descriptor through which a page server fills a VM's memory.
pub(super) const UFFD: &str = "userfaultfd";

/// What the jailer, and so the VM's cgroups, call a workspace's VM.
pub(super) fn jail_id(workspace: &Workspace) -> String {
    format!("sbx-{:016x}", workspace.tie.id)
}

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
pub(super) struct Site {
    pub root: Root,
    disks: Vec<(Drive, Disk)>,
    dir: RunDir,
}

impl Launcher<'_> {
    /// `base` holds the imported disks.
    pub fn boot(&self, config: &BootConfig, base: &Held) -> Result<Run> {
        config.config.check_for(self.program.version)?;
        let machine = Machine::describe(&config.config, self.program.version, None)?;
        let disks = VmParts::of(self.vms.store.objects().as_ref(), &base.tree)?.disks;
        let spawn = || {
            let mut site = self.lay_out(&machine, base, &disks)?;
            let args = config.install(&mut site.root)?;
            self.spawn(site, args, &machine, base)
        };
        let mut run = spawn()?;
        // Firecracker answers once it has built the VM.
        if let Err(error) = run.api.instance() {
            // If that fails with a call waiting, it panics before it says why. Left alone, it says.
            drop(run);
            return Err(spawn()?.process.explain(error).into());
        }
        run.dir.publish(&run.manifest, run.progress)?;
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
            config.check_for(self.program.version)?;
            let found =
                Machine::describe(&config, self.program.version, None)?.inheriting(&machine);
            if run.foreign_drive(&found.drives).is_none()
                && found.vsock.is_some() == machine.vsock.is_some()
            {
                let boot_args = config.boot_source.boot_args.unwrap_or_default();
                if self.settings.sync_clock
                    && !boot_args.contains(MOVABLE_CLOCK)
                    && run.guest.is_none()
                {
                    self.task.warn(format!(
                        "the guest was not booted with {MOVABLE_CLOCK}, so its clock may not move"
                    ));
                }
                run.manifest.holds_devices = self.holds_devices(&found);
                return self.begin(run);
            }
            machine = found;
        }
        Err(Error::invalid("snapshot", "its drives differ from one load to the next").into())
    }

    /// Lets a loaded VM run.
    fn begin(&self, mut run: Run) -> Result<Run> {
        if let Some(json) = &self.settings.metadata
            && let Err(error) = run.api.set_metadata(json)
        {
            self.task.warn(format!("the VM's metadata service is empty: {error}"));
        }
        (run.progress.is_pausing, run.progress.is_awake) = (true, run.guest.is_none());
        run.dir.publish(&run.manifest, run.progress)?;
        let resumed = run.api.resume().map_err(|error| run.process.explain(error).into());
        let resumed = resumed.and_then(|()| run.note(|progress| progress.is_pausing = false));
        resumed.inspect_err(|_| run.dir.mark_spent())?;
        if let Err(error) = run.wake(ANSWER_TIMEOUT) {
            self.task.warn(format!("the VM runs, and commands will wait for it: {error}"));
        }
        Ok(run)
    }

    fn load(&self, vm: &VmCommit, machine: &Machine) -> Result<Run> {
        let mut request = self.overrides(machine)?;
        let mut site = self.lay_out(machine, &vm.commit, &vm.parts.disks)?;
        // One for the repo: its commits descend from few boots, and wake up much alike.
        let hint = remote::working_set_file(&self.vms.store, &self.workspace.tie.repo);
        hint.parent().map(files::make_private_dir).transpose()?;
        let (backend, memory) =
            self.provide_memory(&mut site, vm, machine, PageSet::load(&hint, vm.memory.len))?;
        let (path, seen_as) = site.root.own("memory");
        let listener = (backend == MemoryBackend::Uffd)
            .then(|| files::listen(&path).at("listen on", &path))
            .transpose()?;
        if backend != MemoryBackend::Fuse {
            site.root.hand_over(&path)?;
        }
        let kind = if listener.is_some() { "Uffd" } else { "File" };
        request["mem_backend"] = json!({ "backend_type": kind, "backend_path": seen_as });
        request["snapshot_path"] = site.root.write_own("vmstate", &vm.vmstate)?.into();
        let mut run = self.spawn(site, Vec::new(), machine, &vm.commit)?;
        (run.manifest.memory, run.memory) = (Some(backend), memory);
        let Run { api, process, memory, dir, manifest, .. } = &mut run;
        let loaded = match (memory, listener) {
            (Some(Memory::Paged(server)), Some(listener)) => {
                // Firecracker connects, and needs its first pages, before it answers.
                let (answered, answering) = std::io::pipe().doing("make a pipe")?;
                let (journal, process) = (dir.page_journal(), &*process);
                std::thread::scope(|scope| {
                    let serving = scope.spawn(|| {
                        serve_pages(server, &listener, &answered, process, &journal)
                            .inspect_err(|_| process.held.kill())
                    });
                    let loaded = api.load(request);
                    drop(answering);
                    manifest.regions =
                        serving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                    loaded
                })
            }
            (memory, _) => {
                // KVM can take a page that it cannot read for a device, and Firecracker then lets
                // the guest go on with zeros.
                if let Some(Memory::Mounted(file)) = memory {
                    file.guard(&process.held)?;
                }
                api.load(request)
            }
        };
        loaded.map_err(|error| run.process.explain(error))?;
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
        let own_vsock = Path::new(VSOCK_DIR)
            .join(guest::vsock_socket(self.workspace, settings).file_name().unwrap_or_default());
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

    pub fn lay_out(
        &self,
        machine: &Machine,
        commit: &Held,
        images: &BTreeMap<String, Image>,
    ) -> Result<Site> {
        let dir = RunDir::create(&self.vms.folder(Folder::Runs), self.workspace)?;
        let recorded = machine.drives.iter().map(|drive| drive.path.as_str());
        let mut root = Root::create(
            &dir.0.join("process"),
            &jail_id(self.workspace),
            self.program,
            self.settings.jailer.as_ref(),
            recorded,
        )?;
        self.make_staging(&dir, &mut root)?;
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
        Ok(Site { root, disks, dir })
    }

    fn make_staging(&self, dir: &RunDir, root: &mut Root) -> Result<()> {
        let path = root.own(STAGING).0;
        files::make_private_dir(&path)?;
        root.hand_over(&path)?;
        if let Some(tmpfs) = self.vms.tmpfs.usable() {
            let path = tmpfs.join(format!("sbx-{}", files::random_name()?));
            symlink(&path, dir.0.join(TMPFS)).context("create a link in", &dir.0)?;
            files::make_new_private_dir(&path)?;
            root.hand_over(&path)?;
            root.expose_dir(&path, Path::new(&root.own(TMPFS).1))?;
        }
        Ok(())
    }

    /// Firecracker needs the whole directory, for the guest's connections to `SOCKET_PORT`.
    fn expose_vsock(&self, root: &mut Root) -> Result<()> {
        let socket = guest::vsock_socket(self.workspace, self.settings);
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

    /// Returns how the memory comes, and what keeps it available.
    fn provide_memory(
        &self,
        site: &mut Site,
        vm: &VmCommit,
        machine: &Machine,
        hint: PageSet,
    ) -> Result<(MemoryBackend, Option<Memory>)> {
        let (path, seen_as) = site.root.own("memory");
        let pages_in = || match self.settings.memory {
            Some(chosen) => chosen == MemoryBackend::Uffd,
            None => machine.huge_pages || doctor::userfaultfd().is_ok(),
        };
        Ok(match self.mounted_memory(vm, machine)? {
            Some(file) => {
                let file: Arc<dyn SharedFile> = file.into();
                site.root.expose_file(file.path(), Path::new(&seen_as))?;
                let cached = file.clone();
                self.prefetch(vm, hint.ranges(), move |ranges| cached.prefetch(ranges))?;
                (MemoryBackend::Fuse, Some(Memory::Mounted(file)))
            }
            None if pages_in() => {
                let ranges = hint.ranges();
                let (server, fetching) = PageServer::new(vm.pages(&self.vms.store), hint)?;
                self.prefetch(vm, ranges, move |_| drop(fetching))?;
                (MemoryBackend::Uffd, Some(Memory::Paged(server)))
            }
            None => {
                images::write_out(&self.vms.store, self.task, vm.memory, &path)?;
                (MemoryBackend::Copy, None)
            }
        })
    }

    /// A sandbox has a network namespace of its own, unless its user has made other arrangements.
    fn has_gateway(&self, machine: &Machine) -> bool {
        machine.sandbox.is_some() && self.settings.netns.is_none() && self.settings.taps.is_empty()
    }

    fn holds_devices(&self, machine: &Machine) -> bool {
        (!machine.interfaces.is_empty() && !self.has_gateway(machine))
            || self.settings.vsock.is_some()
    }

    pub fn spawn(
        &self,
        site: Site,
        mut args: Vec<String>,
        machine: &Machine,
        origin: &Held,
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
        let netns = match &settings.netns {
            Some(path) => Netns::Join(File::open(path).at("open", path)?),
            None if self.has_gateway(machine) => Netns::Empty,
            None => Netns::Ours,
        };
        let launch = Launch {
            name: site.dir.process_name(),
            program,
            args,
            netns,
            logs: site.dir.logs(workspace),
            console_input: console::open_input(&workspace.dir)?,
            console_output: console::open_log(&workspace.dir.join(console::OUTPUT))?,
        };
        let process = Process::spawn(&self.vms.holder, &site.root, launch)?;
        let api = process.connect(&site.root)?;
        if self.has_gateway(machine) {
            let spec = settings.sandbox.as_ref().map(|sandbox| sandbox.network.clone());
            let pid = process.pid().as_raw_pid().cast_unsigned();
            let network = sbx_sandbox::network_of(&self.vms.store, workspace);
            network.connect(&spec.unwrap_or_default(), pid, Link::Tap)?;
        }
        let manifest = Manifest {
            program: program.clone(),
            machine: machine.clone(),
            root: site.root.dir.strip_prefix(&site.dir.0).unwrap_or(&site.root.dir).into(),
            memory: None,
            regions: Vec::new(),
            holds_devices: self.holds_devices(machine),
        };
        Ok(Run {
            api,
            process,
            memory: None,
            disks: site.disks,
            staging: site.dir.staging(&manifest.root),
            dir: site.dir,
            manifest,
            progress: Progress {
                previous: origin.id,
                knows_dirty_pages: true,
                is_pausing: false,
                is_holding: false,
                is_awake: true,
            },
            guest: machine.sandbox.as_ref().map(|_| Guest::of(workspace, settings)),
            _origin: origin.clone(),
            previous: origin.clone(),
            working_set: None,
        })
    }
}

/// Hands a loading Firecracker to `server`, unless its load is `answered` without it connecting.
fn serve_pages(
    server: &PageServer,
    listener: &UnixListener,
    answered: &impl AsFd,
    process: &Process,
    journal: &Path,
) -> Result<Vec<uffd::Region>, Error> {
    let ready = uffd::readable([listener.as_fd(), answered.as_fd()], true);
    let [true, _] = ready.doing("wait for Firecracker")? else { return Ok(Vec::new()) };
    let client = Client::receive(&listener.accept().doing("accept Firecracker")?.0)?;
    process.held.keep(UFFD, client.uffd.as_fd())?;
    let regions = client.regions.clone();
    server.serve(client, process.pidfd()?, journal).map(|()| regions)
}
