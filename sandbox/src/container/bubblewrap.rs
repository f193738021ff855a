//! One run of a container: namespaces around its files, with the agent as process 1.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, geteuid, pidfd_open, pidfd_send_signal};
use sbx_guest::{Agent, printable};
use sbx_holder::{Holder, Process};
use sbx_store::{IoContext, Result};

use crate::{Check, HOSTNAME, SandboxError, Spec, cgroup};
use sbx_store::history::Kind;

const PROGRAM: &str = "bwrap";
const SOCKET: &str = "agent.sock";
const LOG: &str = "log";
const PID: &str = "pid";
/// On a tmpfs, so that no commit has it.
const AGENT: &str = "/dev/.sbx-agent";
const TIME_TO_START: Duration = Duration::from_secs(60);
const TIME_TO_END: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

/// Dropping it ends the container.
pub(super) struct Run {
    /// The agent, as the host sees it.
    pub pid: Pid,
    init: OwnedFd,
    bubblewrap: Process,
}

pub(super) fn agent(folder: &Path) -> Agent {
    Agent::unix(folder.join(SOCKET))
}

fn command(root: &Path) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"]);
    if !geteuid().is_root() {
        command.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
    }
    command.args(["--unshare-cgroup-try", "--hostname", HOSTNAME, "--bind"]).arg(root).arg("/");
    command.args(["--proc", "/proc", "--dev", "/dev", "--chmod", "1777", "/dev/shm"]);
    command.current_dir("/").stdin(Stdio::null());
    command
}

pub(super) fn is_installed() -> Check {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|dir| dir.join(PROGRAM)).find(|it| it.is_file());
    Check {
        name: "bubblewrap",
        fix: found.is_none().then(|| "install the package bubblewrap".into()),
        detail: found.map_or("bwrap is not on PATH".into(), |path| path.display().to_string()),
    }
}

/// It starts a process, so it is for `doctor` alone.
pub(super) fn can_unshare() -> Check {
    let failure = match command(Path::new("/")).arg("true").output() {
        Ok(output) if output.status.success() => None,
        Ok(output) => Some(printable(String::from_utf8_lossy(&output.stderr).trim())),
        Err(error) => Some(format!("cannot run bwrap: {error}")),
    };
    let fix = "containers need bubblewrap, and root or leave to make user namespaces";
    Check {
        name: "namespaces",
        fix: failure.is_some().then(|| fix.into()),
        detail: failure.unwrap_or("this user can make them".into()),
    }
}

impl Run {
    /// `folder` is the container's own, and `program` the agent's file.
    pub fn start(
        holder: &Arc<Holder>,
        name: &str,
        root: &Path,
        folder: &Path,
        program: &Path,
        spec: &Spec,
    ) -> Result<Self> {
        // Bubblewrap would follow a link out of the root, and mount there.
        if let Some(link) = ["proc", "dev"].iter().find(|name| root.join(name).is_symlink()) {
            return Err(SandboxError::DidNotStart(format!("its /{link} is a symlink")).into());
        }
        let log = folder.join(LOG);
        let mut command = command(root);
        command.arg("--ro-bind").arg(program).arg(AGENT);
        // The agent gives up most of these before it listens.
        command.args(["--cap-add", "ALL", "--clearenv", "--as-pid-1", "--info-fd", "1"]);
        command.args([AGENT, "container", &spec.cpus.unwrap_or(0).to_string()]);
        let (info, info_end) = std::io::pipe().context("run", PROGRAM)?;
        command.stdin(listen(folder).context("listen in", folder)?).stdout(info_end);
        command.stderr(File::create(&log).context("create", &log)?);
        let bubblewrap = holder.spawn(name, &mut command)?;
        drop(command);

        let failure = || {
            let said =
                printable(String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).trim());
            SandboxError::DidNotStart(said)
        };
        let mut info =
            serde_json::Deserializer::from_reader(std::io::BufReader::new(info)).into_iter();
        let pid = info.next().and_then(|info: serde_json::Result<serde_json::Value>| {
            Pid::from_raw(info.ok()?["child-pid"].as_i64()? as i32)
        });
        let run = pid.and_then(|pid| Self::of(bubblewrap, pid)).ok_or_else(failure)?;
        fs::write(folder.join(PID), run.pid.as_raw_pid().to_string())
            .context("write to", folder)?;
        spec.memory_bytes
            .iter()
            .try_for_each(|bytes| cgroup::limit(Kind::Container, folder, run.pid, *bytes))?;
        agent(folder).wait_ready(TIME_TO_START).map_err(|_| failure())?;
        Ok(run)
    }

    /// One that an earlier server started.
    pub fn adopt(bubblewrap: Process, folder: &Path) -> Option<Self> {
        Self::of(
            bubblewrap,
            Pid::from_raw(fs::read_to_string(folder.join(PID)).ok()?.parse().ok()?)?,
        )
    }

    fn of(bubblewrap: Process, pid: Pid) -> Option<Self> {
        let init = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        // Bubblewrap ends as it reaps the agent, so while it lives the id is still the agent's.
        (!bubblewrap.has_ended()).then(|| Self { pid, init, bubblewrap })
    }

    pub fn has_ended(&self) -> bool {
        self.bubblewrap.has_ended()
    }

    /// Besides the agent.
    pub fn count_processes(&self) -> usize {
        let entries = fs::read_dir(format!("/proc/{}/root/proc", self.pid.as_raw_pid()));
        let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
        names.filter(|name| name.to_str().and_then(|it| it.parse().ok()) > Some(1u32)).count()
    }
}

impl Drop for Run {
    /// Process 1 ends last, so that nothing writes afterwards.
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.init, Signal::KILL);
        let wait = || poll(&mut [PollFd::new(&self.init, PollFlags::IN)], Some(&TIME_TO_END));
        let _ = rustix::io::retry_on_intr(wait);
    }
}

/// The host makes the socket, so the container has no path to it.
fn listen(folder: &Path) -> std::io::Result<OwnedFd> {
    let dir = File::open(folder)?;
    let short = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd());
    let _ = fs::remove_file(&short);
    UnixListener::bind(short).map(OwnedFd::from)
}
