//! One run of a sandbox, from a boot or a restore to its end.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use sbx_guest::{Agent, machine};
use sbx_holder::launch::is_ready;
use sbx_holder::{Holder, Process};
use sbx_net::{Link, Network};
use sbx_store::history::{Kind, Workspace};
use sbx_store::{Error, IoContext, Result, Store};
use serde_json::json;

use super::runsc::{CONTAINER, Gate, Runsc, STATE, read_log};
use super::{PREFIX, Record};
use crate::{HOSTNAME, SandboxError, agent_program, cgroup, create_folder, network_of};

/// The `runsc` that it runs under, for the next server.
const RUNSC: &str = "runsc.json";
const LOG: &str = "log";
/// What the holder keeps the kernel's pidfd as.
const KERNEL: &str = "kernel";
/// Where the agent finds itself. `runsc` covers the root's own directory there for good, so it is
/// one that holds no files.
const LENT: &str = "/proc";
const AGENT: &str = "sbx-agent";
/// gVisor's own kernel grants them, so none reaches the host.
const CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK \
    KILL MKNOD NET_ADMIN NET_BIND_SERVICE SETFCAP SETGID SETPCAP SETUID SYS_ADMIN SYS_CHROOT \
    SYS_NICE SYS_PTRACE SYS_RESOURCE";
const TIME_TO_START: Duration = Duration::from_secs(600);
const TIME_TO_END: Duration = Duration::from_secs(60);

/// Dropping it ends the sandbox.
pub(super) struct Run {
    pub runsc: Runsc,
    /// The `runsc` that waits for it, and takes it along when it is killed.
    process: Process,
    /// The process that does all that the sandbox does.
    kernel: OwnedFd,
}

/// One that is making its namespaces and processes, and has not yet looked at a checkpoint.
pub(super) struct Starting {
    runsc: Runsc,
    process: Process,
    folder: PathBuf,
    network: Network,
    pid_file: Gate,
    identity: String,
    _log: File,
}

pub(super) fn agent(network: Network) -> Agent {
    Agent::new(move || network.dial_agent())
}

impl Starting {
    /// `image` is where the checkpoint will be by [`finish`](Self::finish); `None` boots.
    pub fn launch(
        store: &Arc<Store>,
        workspace: &Workspace,
        record: &Record,
        runsc: &Runsc,
        image: Option<&Path>,
    ) -> Result<Self> {
        let (folder, network) =
            (create_folder(store, workspace.tie.id)?, network_of(store, workspace));
        write_bundle(&folder, &workspace.dir, &agent_program(store)?, runsc)
            .context("write to", &folder)?;
        let (gate, pid_file) =
            (Gate::new(folder.join("run.gate"))?, Gate::new(folder.join("pid"))?);
        let mut command = runsc.command(&folder, &gate);
        match image {
            Some(image) => command.args(["restore", "--image-path"]).arg(image),
            None => command.arg("run"),
        };
        command.arg("--bundle").arg(&folder).arg("--pid-file").arg(&pid_file.0).arg(CONTAINER);
        let ([input, output], log) = (network.make_pipes()?, folder.join(LOG));
        command.stdin(input).stdout(output).stderr(File::create(&log).context("create", &log)?);
        let name = format!("{PREFIX}{}", workspace.tie.id);
        let process = spawn(&Holder::of(store), &name, command, record.spec.cpus)?;
        let limit = |bytes| cgroup::limit(Kind::Gvisor, &folder, process.pid(), bytes);
        record.spec.memory_bytes.map_or(Ok(()), limit)?;
        let identity = format!("{:.32}", blake3::hash(&workspace.key()).to_hex());
        let starting = Self {
            runsc: runsc.clone(),
            process,
            folder,
            network,
            pid_file,
            identity,
            _log: gate.open()?,
        };
        match connect(&starting.network, record, &starting.process) {
            Err(_) if starting.process.has_ended() => Err(failure(&starting.folder)),
            connected => connected.map(|()| starting),
        }
    }

    /// Returns once the agent answers.
    pub fn finish(self) -> Result<Run> {
        let Self { runsc, process, folder, network, pid_file, identity, _log } = self;
        let kernel = read_pid(pid_file.open()?, &process);
        let kernel = kernel.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let run = Run { runsc, kernel: kernel.ok_or_else(|| failure(&folder))?, process };
        run.process.keep(KERNEL, run.kernel.as_fd())?;
        let agent = agent(network).with_patience(TIME_TO_START);
        agent.restored().map_err(|_| failure(&folder))?;
        // Its programs may have spoilt the files of its identity, which is no reason to lose them.
        let _ = agent.machine(machine::Request::Assume { identity }, TIME_TO_END);
        Ok(run)
    }
}

fn failure(folder: &Path) -> Error {
    let log = read_log(&folder.join(LOG));
    let said = if log.trim().is_empty() {
        "it was killed, perhaps for lack of memory"
    } else {
        log.trim()
    };
    SandboxError::DidNotStart(sbx_guest::printable(said)).into()
}

fn connect(network: &Network, record: &Record, process: &Process) -> Result<()> {
    let pid = process.pid().as_raw_pid() as u32;
    Ok(network.connect(&record.settings.network, pid, Link::Pipes).map(drop)?)
}

/// `None` if `runsc` ends first.
fn read_pid(mut pipe: File, runsc: &Process) -> Option<Pid> {
    let mut both = [PollFd::new(&pipe, PollFlags::IN), PollFd::new(runsc, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut both, TIME_TO_START.try_into().ok().as_ref())).ok()?;
    both[0].revents().contains(PollFlags::IN).then_some(())?;
    let mut digits = [0; 16];
    let length = pipe.read(&mut digits).ok()?;
    Pid::from_raw(str::from_utf8(&digits[..length]).ok()?.trim().parse().ok()?)
}

/// All that it starts keeps to the CPUs of the thread that started it.
fn spawn(
    holder: &Arc<Holder>,
    name: &str,
    mut command: Command,
    cpus: Option<u32>,
) -> Result<Process> {
    let Some(count) = cpus else { return holder.spawn(name, &mut command) };
    let (allowed, mut kept) = (sched_getaffinity(None).context("list", "the CPUs")?, CpuSet::new());
    let first = sched_getcpu();
    let all = (first..CpuSet::MAX_CPU).chain(0..first).filter(|cpu| allowed.is_set(*cpu));
    all.take(count as usize).for_each(|cpu| kept.set(cpu));
    sched_setaffinity(None, &kept).context("choose", "the CPUs")?;
    let process = holder.spawn(name, &mut command);
    sched_setaffinity(None, &allowed).context("choose", "the CPUs").and(process)
}

fn write_bundle(folder: &Path, root: &Path, agent: &Path, runsc: &Runsc) -> std::io::Result<()> {
    let lent = folder.join("lent");
    for old in [&lent, &folder.join(STATE)] {
        let _ = fs::remove_dir_all(old);
    }
    // A copy, since the sandbox can write to it through its root.
    fs::create_dir(&lent).and_then(|()| fs::copy(agent, lent.join(AGENT)))?;
    // JSON cannot name every path, but it can name a link to any.
    let _ = fs::remove_file(folder.join("root"));
    std::os::unix::fs::symlink(root, folder.join("root"))?;
    let all = Vec::from_iter(CAPABILITIES.split_whitespace().map(|name| format!("CAP_{name}")));
    let namespaces = ["pid", "mount", "network", "ipc", "uts"].map(|name| json!({ "type": name }));
    let config = json!({
        "ociVersion": "1.0.2",
        "hostname": HOSTNAME,
        "root": { "path": root.to_str().unwrap_or("root") },
        "process": {
            "args": [format!("{LENT}/{AGENT}"), "piped", LENT],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": { "bounding": all, "effective": all, "permitted": all },
        },
        "mounts": [{ "destination": LENT, "type": "bind", "source": "lent", "options": ["bind", "ro"] }],
        "linux": { "namespaces": namespaces },
    });
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join(RUNSC), serde_json::to_vec(runsc)?)
}

impl Run {
    /// One that an earlier server started.
    pub fn adopt(process: Process, folder: &Path) -> Option<Self> {
        let runsc = serde_json::from_slice(&fs::read(folder.join(RUNSC)).ok()?).ok()?;
        Some(Self { runsc, kernel: process.kept(KERNEL).ok()??, process })
    }

    pub fn has_ended(&self) -> bool {
        is_ready(&self.kernel, Some(Duration::ZERO))
    }

    /// Gives it a new gateway, if its own was killed.
    pub fn mend_link(
        &self,
        network: &Network,
        record: impl FnOnce() -> Result<Record>,
    ) -> Result<()> {
        if network.status()?.is_none() {
            connect(network, &record()?, &self.process)
        } else {
            Ok(())
        }
    }

    /// Nothing writes to its files afterwards.
    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.kernel, Signal::KILL);
        is_ready(&self.kernel, Some(TIME_TO_END));
        self.process.kill();
        is_ready(&self.process, Some(TIME_TO_END));
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.kill();
    }
}
