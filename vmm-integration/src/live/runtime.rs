//! VMs as sandboxes: made from an image, with sbx's agent inside.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use sbx_boot::{BootFiles, Kernel};
use sbx_guest::Agent;
use sbx_sandbox::{Boot, Check, Runtime, SandboxError, Spec};
use sbx_store::history::{Context, Head, Held, Role, Workspace, WorkspaceError};
use sbx_store::objects::{CommitId, Kind, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Result, Store};
use sbx_work::capture::{Capture, Captured, Goal, VmParts};
use sbx_work::driver::{Batch, Request};
use sbx_work::ext4::{self, GUEST_ROOT, ROOT_DISK};
use sbx_work::verbs;
use serde_json::json;

use super::boot_config::{BASIC_BOOT_ARGS, VSOCK_DIR, VSOCK_NAME};
use super::console;
use super::driver::VmDriver;
use super::guest::Guest;
use super::launch::Launcher;
use super::run::Run;
use super::settings::Settings;
use super::start::Newborn;
use crate::capture::{Then, storing};
use crate::doctor;
use crate::error::printable;
use crate::firecracker::config::Drive;
use crate::firecracker::process::end_of;
use crate::firecracker::program::Program;
use crate::host::Cpu;
use crate::machine::Machine;

const DEFAULT_CPUS: u32 = 2;
const DEFAULT_MEMORY_BYTES: u64 = 1 << 30;
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// Zeroed pages are not stored. A freeze waits for RCU three times. A pause looks like a lock-up.
const BOOT_ARGS: &str =
    "console=ttyS0 quiet init_on_free=1 rcupdate.rcu_expedited=1 nowatchdog random.trust_cpu=on";

fn firecracker(settings: &sbx_sandbox::Settings) -> PathBuf {
    let named =
        settings.program.clone().or_else(|| Some(std::env::var_os("SBX_FIRECRACKER")?.into()));
    named.unwrap_or("firecracker".into())
}

fn kernel(settings: &sbx_sandbox::Settings) -> Result<Kernel> {
    Kernel::find(settings.kernel.as_deref(), settings.modules.as_deref())
}

fn vm_settings(settings: &sbx_sandbox::Settings) -> Settings {
    Settings {
        firecracker: firecracker(settings),
        sandbox: Some(settings.clone()),
        ..Settings::default()
    }
}

impl Runtime for VmDriver {
    fn checks(&self, settings: &sbx_sandbox::Settings) -> Vec<Check> {
        let own = doctor::essentials(&firecracker(settings)).into_iter();
        let own =
            own.map(|it| Check { name: it.name, detail: it.detail, fix: it.fix.map(String::from) });
        let kernel = match kernel(settings) {
            Ok(kernel) => (kernel.path.display().to_string(), None),
            Err(error) => (
                error.to_string(),
                Some(error.hint().unwrap_or("pass --kernel FILE, one that you can read".into())),
            ),
        };
        let tun = match sbx_net::check_host().map_err(sbx_store::Error::from) {
            Ok(()) => ("/dev/net/tun".into(), None),
            Err(error) => (error.to_string(), Some(error.hint().unwrap_or_default())),
        };
        own.chain([("kernel", kernel), ("network", tun)].map(|(name, (detail, fix))| Check {
            name,
            detail,
            fix,
        }))
        .collect()
    }

    /// The VM that boots has touched all of its memory, so it is only committed. The sandbox is a
    /// restore of that commit, like every later one.
    fn boot(&self, request: &Request, boot: &Boot) -> Result<Workspace> {
        let (Request { store, task, .. }, vms) = (*request, &self.0);
        request.require_server()?;
        let new = std::slice::from_ref(boot.new);
        vms.check_new(task, boot.repo, new)?;
        let dir = boot.new.dir.as_deref().ok_or(WorkspaceError::NotInOne)?;
        let program = Program::inspect(&firecracker(boot.settings))?;
        let files = kernel(boot.settings)?.boot_files(sbx_guest::PROGRAM)?;
        let context = Context::of_branch(boot.repo, boot.new.branch.as_deref().unwrap_or_default());
        let set_aside = |role, message, source: &mut dyn Capture| {
            store.hold(verbs::commit_aside(store, task, &context, None, role, message, source)?)
        };
        let disk = set_aside(Role::Base, "a VM's disk before it was booted", &mut RootDisk(boot))?;

        let settings = &Settings::default();
        let mut vm = Newborn::new(vms, boot.repo, dir, Head::default(), settings)?;
        let launcher =
            Launcher { vms, task, workspace: &vm.workspace, settings, program: &program };
        let run = vm.run.insert(launcher.boot_image(&files, boot.spec, &disk)?);
        let commit = &set_aside(Role::Normal, boot.message, &mut Booted { store, run })?;
        drop(vm);

        let batch = Batch {
            command: "run",
            repo: boot.repo,
            commit,
            new,
            source: None,
            allow_other: false,
        };
        let started = self.restore(request, &batch, boot.settings)?;
        Ok(started.into_iter().next().ok_or(WorkspaceError::NotInOne)?)
    }

    fn boot_key(&self, settings: &sbx_sandbox::Settings) -> Result<String> {
        let (version, kernel) =
            (Program::inspect(&firecracker(settings))?.version, kernel(settings)?.stamp()?);
        let (agent, host) = (Kind::Chunk.id_of(sbx_guest::PROGRAM), crate::host::kernel_release());
        Ok(format!("{version} {kernel} {agent} {BOOT_ARGS} {} {host}", Cpu::of_host()))
    }

    fn restore(
        &self,
        request: &Request,
        batch: &Batch,
        settings: &sbx_sandbox::Settings,
    ) -> Result<Vec<Workspace>> {
        request.require_server()?;
        self.0.check_new(request.task, batch.repo, batch.new)?;
        self.0.restore_all(request.task, batch, &vm_settings(settings), request.force)
    }

    fn files(&self, store: &Store, writer: &Writer, commit: &Held) -> Result<Tree> {
        let root = format!("{GUEST_ROOT}/");
        ext4::view(store, writer.task()).copy(writer, &commit.tree, root.as_bytes())
    }

    fn settings(&self, workspace: &Workspace) -> Result<Option<sbx_sandbox::Settings>> {
        Ok(self.0.record(workspace)?.settings.sandbox)
    }

    fn agent(&self, workspace: &Workspace) -> Result<Option<Agent>> {
        let (vms, settings) = (&self.0, self.0.record(workspace)?.own_settings());
        let is_awake =
            vms.processes.lock().get(&workspace.tie.id).map(|(_, process)| process.is_awake);
        match is_awake.filter(|_| settings.sandbox.is_some()) {
            None => Ok(None),
            Some(true) => Ok(Some(Guest::of(workspace, &settings).agent)),
            Some(false) => vms.with_locked_vm(
                &sbx_store::Task::new(super::supervisor::ACTOR),
                workspace,
                |vm| vm.agent(),
            ),
        }
    }

    fn suspend(&self, request: &Request, workspace: &Workspace, message: &str) -> Result<()> {
        self.0.suspend(request.task, workspace, message).map(drop)
    }

    fn resume(&self, request: &Request, workspace: &Workspace) -> Result<()> {
        request.require_server()?;
        self.0.resume(request.task, workspace, None, request.force).map(drop)
    }

    fn stop(
        &self,
        request: &Request,
        workspace: &Workspace,
        discard: bool,
    ) -> Result<Option<CommitId>> {
        self.0.stop(request.task, workspace, discard).map(|(_, saved)| saved)
    }
}

impl Launcher<'_> {
    /// Returns once the agent answers. `base` holds the root disk.
    fn boot_image(&self, files: &BootFiles, spec: &Spec, base: &Held) -> Result<Run> {
        let (path, vsock) = (GUEST_ROOT, format!("{VSOCK_DIR}/{VSOCK_NAME}"));
        let machine = Machine {
            drives: vec![Drive {
                id: ROOT_DISK.into(),
                path: path.into(),
                read_only: false,
                pmem: false,
            }],
            vsock: Some(vsock.clone()),
            sandbox: Some(spec.clone()),
            ..Machine::default()
        };
        let disks = VmParts::of(self.vms.store.objects().as_ref(), &base.tree)?.disks;
        let site = self.lay_out(&machine, base, &disks)?;
        let source = json!({
            "kernel_image_path": site.root.write_own("kernel", &files.kernel)?,
            "initrd_path": site.root.write_own("initrd", &files.initramfs)?,
            "boot_args": format!("{BASIC_BOOT_ARGS} {BOOT_ARGS}"),
        });
        let size = json!({
            "vcpu_count": spec.cpus.unwrap_or(DEFAULT_CPUS),
            "mem_size_mib": spec.memory_bytes.unwrap_or(DEFAULT_MEMORY_BYTES).div_ceil(1 << 20),
            "track_dirty_pages": true,
        });
        let drive = json!({ "drive_id": ROOT_DISK, "path_on_host": path, "is_root_device": false, "cache_type": "Writeback" });
        let interface = json!({ "iface_id": "eth0", "host_dev_name": sbx_net::TAP, "guest_mac": sbx_net::SANDBOX_MAC_TEXT });
        // Through the API, since the tap can be made only once the process has its namespace.
        let mut run = self.spawn(site, Vec::new(), &machine, base)?;
        for (part, body) in [
            ("machine-config", size),
            ("boot-source", source),
            (&format!("drives/{ROOT_DISK}"), drive),
            ("network-interfaces/eth0", interface),
            ("vsock", json!({ "guest_cid": 3, "uds_path": vsock })),
            ("actions", json!({ "action_type": "InstanceStart" })),
        ] {
            run.api
                .command(&format!("PUT /{part}"), body)
                .map_err(|error| run.process.explain(error))?;
        }
        let (agent, started) = (Guest::of(self.workspace, self.settings).agent, Instant::now());
        loop {
            match agent.wait_ready(Duration::from_secs(1)) {
                Ok(()) => return Ok(run),
                Err(sbx_guest::Error::Silent(_)) if started.elapsed() < BOOT_TIMEOUT => {
                    self.task.check()?
                }
                Err(_) => return Err(did_not_start(&self.workspace.dir, &run).into()),
            }
        }
    }
}

fn did_not_start(dir: &Path, run: &Run) -> SandboxError {
    let console = end_of(&dir.join(console::OUTPUT), 64 << 10);
    let mut lines = console.lines().filter(|line| !line.trim().is_empty());
    let cause =
        lines.clone().find(|line| line.contains("sbx-agent: ") || line.contains("Kernel panic"));
    SandboxError::DidNotStart(match cause.or(lines.next_back()) {
        Some(line) => format!("its console says: {}", printable(line)),
        None if run.process.held.has_ended() => run.process.last_words().to_string(),
        None => format!("its kernel has printed nothing for {BOOT_TIMEOUT:?}"),
    })
}

struct RootDisk<'a>(&'a Boot<'a>);

impl Capture for RootDisk<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        let bytes = self.0.spec.disk_bytes.unwrap_or(sbx_boot::DEFAULT_DISK_BYTES);
        let disks = [(ROOT_DISK.into(), sbx_boot::write_disk(writer, self.0.files, bytes)?)].into();
        storing::captured(writer, goal, &VmParts { disks, ..VmParts::default() }, None)
    }
}

struct Booted<'a> {
    store: &'a Store,
    run: &'a mut Run,
}

impl Capture for Booted<'_> {
    fn capture(&mut self, writer: &Writer, goal: &Goal) -> Result<Captured> {
        Ok(self.run.capture(self.store, writer, goal, Then::StayPaused)?.0)
    }
}
