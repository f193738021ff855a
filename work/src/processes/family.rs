//! A process with all that it has started.

use std::collections::{HashMap, HashSet};

use rustix::process::{Pid, Signal, kill_process};
use sbx_store::Result;

use super::{Pause, Process, Status, all};

/// Its children, theirs and so on.
pub fn descendants(of: Pid) -> Vec<Process> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for pid in all() {
        children.entry(Status::of(pid).and_then(|it| it.parent)).or_default().push(pid);
    }
    let (mut found, mut next) = (Vec::new(), vec![of]);
    while let Some(parent) = next.pop() {
        let children = children.remove(&Some(parent)).unwrap_or_default();
        found.extend(children.iter().copied().filter_map(Process::of));
        next.extend(children);
    }
    found
}

/// The descendants of one process, held still until this is dropped.
pub struct PausedFamily {
    _pause: Pause,
    members: HashSet<Process>,
}

impl PausedFamily {
    pub fn of(ancestor: Pid) -> Result<Self> {
        let (pause, mut members) = (Pause::new()?, HashSet::new());
        loop {
            let mut new = descendants(ancestor);
            new.retain(|process| members.insert(process.clone()));
            if new.is_empty() {
                return Ok(Self { _pause: pause, members });
            }
            let running = pause.hold(new);
            if !running.is_empty() {
                return Err(super::InUse::new("/", running).into());
            }
        }
    }

    /// Ends them before they can run again.
    pub fn kill(self) -> Vec<Process> {
        let is_killed = |process: &&Process| kill_process(process.pid, Signal::KILL).is_ok();
        self.members.iter().filter(is_killed).cloned().collect()
    }
}
