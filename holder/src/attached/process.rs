//! Processes that the server starts, and that live for as long as the holder keeps them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sbx_store::{IoContext, Result};

use super::{Handle, Holder, lifeline};
use crate::launch::is_ready;
use crate::protocol::{Action, FileAction};

/// The whole name is `process/NAME/PID`.
pub(super) const KIND: &str = "process/";
const PIDFD: &str = ".pidfd";
const LIFELINE: &str = ".lifeline";
const TRIGGER: &str = ".trigger";

/// The leader of a process group, which is killed when this is dropped or the holder dies.
pub struct Process {
    name: String,
    pid: Pid,
    pidfd: OwnedFd,
    /// The lifeline's writing end.
    trigger: OwnedFd,
    /// `None` when an earlier server started it.
    child: Option<Mutex<Child>>,
    handle: Handle,
}

impl Holder {
    /// Starts `command` in a process group of its own, to be found again by `name`.
    pub fn spawn(self: &Arc<Self>, name: &str, command: &mut Command) -> Result<Process> {
        let (link, program) = (self.link()?, command.get_program().to_owned());
        let (mut child, lifeline, trigger) = lifeline::spawn(command).context("run", &program)?;
        let pid = Pid::from_child(&child);
        let pidfd = pidfd_open(pid, PidfdFlags::empty());
        let pidfd = pidfd.inspect_err(|_| drop(child.kill().and_then(|()| child.wait())));
        let process = Process {
            name: name.into(),
            pid,
            pidfd: pidfd.context("watch", &program)?,
            trigger: trigger.into(),
            child: Some(Mutex::new(child)),
            handle: link.claim(format!("{KIND}{name}/{}", pid.as_raw_nonzero()).into()),
        };
        let labels = [PIDFD, LIFELINE, TRIGGER].map(String::from).into();
        let descriptors = [process.as_fd(), lifeline.as_fd(), process.trigger.as_fd()];
        process.handle.exchange(Action::Keep(labels), &descriptors)?.decode::<()>()?;
        Ok(process)
    }

    /// Those that earlier servers left under names that start with `prefix`, ended ones included.
    /// Each is given out once, and what is not adopted while the server starts is killed.
    pub fn adopt(&self, prefix: &str) -> Result<Vec<Process>> {
        let mut all = Vec::new();
        for handle in self.inherit_all(&format!("{KIND}{prefix}")) {
            let whole = handle.name().to_string();
            if let Some((name, pid)) = whole[KIND.len()..].rsplit_once('/')
                && let Some(pid) = pid.parse().ok().and_then(Pid::from_raw)
                && let (Some(pidfd), Some(trigger)) =
                    (kept(&handle, PIDFD)?, kept(&handle, TRIGGER)?)
            {
                all.push(Process { name: name.into(), pid, pidfd, trigger, child: None, handle });
            }
        }
        Ok(all)
    }
}

fn kept(handle: &Handle, label: &str) -> Result<Option<OwnedFd>> {
    let mut reply = handle.exchange(Action::Kept(label.into()), &[])?;
    reply.decode().map(|()| reply.descriptors.pop())
}

impl Process {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn has_ended(&self) -> bool {
        is_ready(&self.pidfd, Some(Duration::ZERO))
    }

    /// `None` while it runs, and for one that was adopted.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.as_ref()?.lock().try_wait().ok()?
    }

    /// Sends SIGKILL to its group, and does not wait.
    pub fn kill(&self) {
        // With the pipe closed or full, the signal has been sent already.
        let _ = rustix::io::write(&self.trigger, b"k");
    }

    /// Has the holder keep a copy of `descriptor` for as long as it keeps the process.
    pub fn keep(&self, label: &str, descriptor: BorrowedFd) -> Result<()> {
        self.handle.exchange(Action::Keep(vec![label.into()]), &[descriptor])?.decode()
    }

    pub fn kept(&self, label: &str) -> Result<Option<OwnedFd>> {
        kept(&self.handle, label)
    }

    /// Has the holder kill it before any read of `file` fails.
    pub fn end_with(&self, file: &Handle) -> Result<()> {
        file.exchange(Action::File(FileAction::Guard), &[self.trigger.as_fd()])?.decode()
    }
}

/// Its pidfd: readable once it has ended, and safe to signal even then.
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        // In case it has left its group.
        if rustix::process::pidfd_send_signal(&self.pidfd, rustix::process::Signal::KILL).is_ok() {
            is_ready(&self.pidfd, None);
        }
        self.status();
    }
}
