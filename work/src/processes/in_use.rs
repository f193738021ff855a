//! The refusal that names the processes in a command's way, and ending them when asked to.

use std::fmt;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bstr::BString;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use sbx_store::{ErrorKind, Fault, IoContext, Result, Task};

use super::{Openers, Process, is_open, writers_of_files};

/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Something may be starting them again.
const MAX_ENDINGS: usize = 5;
/// A loop device is detached a little after its filesystem is unmounted.
const TIME_TO_LET_GO: Duration = Duration::from_secs(2);
const MAX_NAMED: usize = 5;

#[derive(Debug, thiserror::Error)]
#[error("{path:?} is in use by {}", Named(processes))]
pub struct InUse {
    path: BString,
    /// Empty when they cannot be seen.
    processes: Vec<Process>,
}

pub(crate) struct Named<'a>(pub &'a [Process]);

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let named: Vec<_> = self.0.iter().take(MAX_NAMED).map(Process::to_string).collect();
        match self.0.len() {
            0 => write!(f, "a loop device, or a process that this user cannot inspect"),
            1..=MAX_NAMED => write!(f, "{}", named.join(", ")),
            count => write!(f, "{} and {} more", named.join(", "), count - MAX_NAMED),
        }
    }
}

impl InUse {
    pub fn new(path: impl Into<BString>, mut processes: Vec<Process>) -> Self {
        processes.sort_by_key(|process| process.pid.as_raw_nonzero());
        processes.dedup();
        Self { path: path.into(), processes }
    }

    fn can_be_ended(&self) -> bool {
        let can = |process: &Process| {
            !process.is_this_one() && rustix::process::test_kill_process(process.pid).is_ok()
        };
        !self.processes.is_empty() && self.processes.iter().all(can)
    }
}

impl Fault for InUse {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some(match self.can_be_ended() {
            true => "nothing was changed; stop what uses it, or pass --kill to end that".into(),
            false => "nothing was changed; stop what uses it, then run the command again".into(),
        })
    }
}

/// Runs `verb`. With `kill`, ends the processes that it is refused for, and runs it again: they may
/// write as they go, and that is saved too.
pub fn ending_users<T>(task: &Task, kill: bool, verb: impl Fn() -> Result<T>) -> Result<T> {
    for _ in (0..MAX_ENDINGS).filter(|_| kill) {
        let result = verb();
        match result.as_ref().err().and_then(|error| error.fault::<InUse>()) {
            Some(in_use) if in_use.can_be_ended() => end(task, &in_use.processes)?,
            _ => return result,
        }
    }
    verb()
}

fn end(task: &Task, processes: &[Process]) -> Result<()> {
    let open = |process: &Process| {
        let handle = pidfd_open(process.pid, PidfdFlags::empty()).ok()?;
        Process::of(process.pid).filter(|now| now.started == process.started).map(|_| handle)
    };
    let handles: Vec<OwnedFd> = processes.iter().filter_map(open).collect();
    task.warn(format!("ended {}", Named(processes)));
    for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
        for (signal, handle) in signals.iter().flat_map(|it| handles.iter().map(move |h| (it, h))) {
            // It fails only for one that has ended.
            let _ = pidfd_send_signal(handle, *signal);
        }
        let deadline = Instant::now() + GRACE;
        for handle in &handles {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
            let wait = || poll(&mut [PollFd::new(handle, PollFlags::IN)], left.as_ref());
            rustix::io::retry_on_intr(wait).context("wait for", "a process")?;
        }
    }
    Ok(())
}

/// Fails if one of `files`, each with the name that its user knows, is open for writing anywhere:
/// also in another namespace, or by a loop device.
pub fn check_unwritten(files: impl IntoIterator<Item = (PathBuf, BString)>) -> Result<()> {
    let is_written = |file: &Path| is_open(File::open(file).ok()?, Openers::Writers);
    let suspects = files.into_iter().filter(|(file, _)| is_written(file) != Some(false));
    let (mut suspects, start) = (Vec::from_iter(suspects), Instant::now());
    while !suspects.is_empty() {
        let (names, writers): (Vec<_>, _) = writers_of_files(&suspects).into_iter().unzip();
        if let Some(first) = names.into_iter().next() {
            return Err(InUse::new(first, writers).into());
        }
        suspects.retain(|(file, _)| is_written(file) == Some(true));
        if let Some((_, name)) = suspects.first() {
            if start.elapsed() > TIME_TO_LET_GO {
                return Err(InUse::new(name.clone(), Vec::new()).into());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
    Ok(())
}
