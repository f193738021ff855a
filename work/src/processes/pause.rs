//! Holding processes still. The kernel lets them go when this process ends, however it ends.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use sbx_store::{IoContext, Result};

use super::{Process, Status, calls, entry, ids_in};

/// For a thread that waits for a core.
const TIME_TO_STOP: Duration = Duration::from_secs(5);
/// A thread that waits for the disk stops before it runs again, but its call may still change files.
const TIME_TO_LEAVE_A_CALL: Duration = Duration::from_millis(20);
const POLL: Duration = Duration::from_micros(50);

/// Dropping it lets them go on.
pub(crate) struct Pause {
    orders: Option<mpsc::Sender<Vec<Process>>>,
    answers: mpsc::Receiver<Vec<Process>>,
    /// A tracer is a thread, and all that it traces goes on, signals intact, when it ends.
    tracer: Option<JoinHandle<Pid>>,
}

impl Pause {
    pub fn new() -> Result<Self> {
        let ((orders, inbox), (outbox, answers)) = (mpsc::channel::<Vec<_>>(), mpsc::channel());
        let tracer = thread::Builder::new().spawn(move || {
            let mut held = Held::default();
            for processes in inbox {
                let _ = outbox.send(held.add(processes));
            }
            rustix::thread::gettid()
        });
        let tracer = tracer.context("start", "a thread")?;
        Ok(Self { orders: Some(orders), answers, tracer: Some(tracer) })
    }

    /// Returns those that run on.
    pub fn hold(&self, processes: Vec<Process>) -> Vec<Process> {
        self.orders.iter().for_each(|orders| drop(orders.send(processes.clone())));
        self.answers.recv().unwrap_or(processes)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.orders = None;
        let Some(Ok(tracer)) = self.tracer.take().map(JoinHandle::join) else { return };
        // A thread can be joined a moment before the kernel has let go of what it traced.
        while Status::of(tracer).is_some_and(|status| !matches!(status.state, b'Z' | b'X')) {
            thread::sleep(POLL);
        }
    }
}

#[derive(Default)]
struct Held {
    seized: HashSet<Pid>,
    /// Parents first.
    signalled: Vec<(Pid, [OwnedFd; 2])>,
}

impl Held {
    fn add(&mut self, mut running: Vec<Process>) -> Vec<Process> {
        let (start, mut denied) = (Instant::now(), Vec::new());
        running.retain(|process| !process.is_this_one());
        while !running.is_empty() && start.elapsed() < TIME_TO_STOP {
            denied.extend(running.extract_if(.., |process| !self.stop(process.pid)));
            thread::sleep(POLL);
            let may_be_in_a_call = start.elapsed() > TIME_TO_LEAVE_A_CALL;
            running.retain(|process| !self.is_still(process.pid, may_be_in_a_call));
        }
        denied.into_iter().chain(running).collect()
    }

    /// Tracing is tried first, since job control does not notice it.
    fn stop(&mut self, pid: Pid) -> bool {
        self.is_signalled(pid) || self.trace(pid) || self.signal(pid)
    }

    fn is_signalled(&self, pid: Pid) -> bool {
        self.signalled.iter().any(|(signalled, _)| *signalled == pid)
    }

    fn trace(&mut self, pid: Pid) -> bool {
        threads(pid).into_iter().all(|thread| {
            let is_seized = self.seized.contains(&thread) || calls::seize(thread).is_ok();
            self.seized.extend(is_seized.then_some(thread));
            is_seized || Status::of(thread).is_none_or(|status| matches!(status.state, b'Z' | b'X'))
        })
    }

    fn signal(&mut self, pid: Pid) -> bool {
        // Whoever stopped it decides when it goes on.
        let Some(status) = Status::of(pid).filter(|status| status.state != b'T') else {
            return true;
        };
        if rustix::process::test_kill_process(pid).is_err() {
            return false;
        }
        // A shell that saw its job stop would take the terminal from it.
        let controls_it = |parent: &Pid| {
            *parent != rustix::process::getpid()
                && Status::of(*parent)
                    .is_some_and(|it| it.session == status.session && it.group != status.group)
        };
        if let Some(shell) = status.parent.filter(controls_it) {
            self.stop(shell);
        }
        let Ok(pipe) = calls::continue_on_close(pid) else { return false };
        self.signalled.push((pid, pipe));
        kill_process(pid, Signal::STOP).is_ok()
    }

    fn is_still(&self, pid: Pid, may_be_in_a_call: bool) -> bool {
        threads(pid).into_iter().all(|thread| match Status::of(thread).map(|status| status.state) {
            None | Some(b't' | b'T' | b'Z' | b'X') => true,
            Some(b'D') => {
                may_be_in_a_call && (self.seized.contains(&thread) || self.is_signalled(pid))
            }
            Some(_) => false,
        })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // Closing its pipe continues each.
        self.signalled.drain(..).rev().for_each(drop);
    }
}

fn threads(pid: Pid) -> Vec<Pid> {
    ids_in(&entry(pid, "task"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn state(pid: Pid) -> u8 {
        Status::of(pid).unwrap().state
    }

    fn wait_for(pid: Pid, wanted: u8) {
        let start = Instant::now();
        while state(pid) != wanted {
            assert!(start.elapsed().as_secs() < 60, "it stays in state {}", state(pid) as char);
            thread::sleep(POLL);
        }
    }

    #[test]
    fn a_process_that_cannot_be_traced_is_stopped_until_its_pipe_closes() {
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let (pid, mut held) = (Pid::from_child(&child), Held::default());
        assert!(held.signal(pid));
        wait_for(pid, b'T');
        drop(held);
        wait_for(pid, b'S');
        child.kill().and(child.wait()).unwrap();
    }

    #[test]
    fn a_process_that_was_stopped_before_stays_stopped() {
        let mut child = Command::new("sleep").arg("100").spawn().unwrap();
        let pid = Pid::from_child(&child);
        kill_process(pid, Signal::STOP).unwrap();
        wait_for(pid, b'T');
        let pause = Pause::new().unwrap();
        assert_eq!(pause.hold(vec![Process::of(pid).unwrap()]), []);
        drop(pause);
        // Once it is no longer traced it runs in the kernel for a moment, to stop again.
        wait_for(pid, b'T');
        let mut held = Held::default();
        assert!(held.signal(pid) && held.signalled.is_empty());
        drop(held);
        assert_eq!(state(pid), b'T');
        child.kill().and(child.wait()).unwrap();
    }
}
