//! Starting children, and reaping them along with every orphan of the sandbox.

use std::collections::BTreeMap;
use std::io;
use std::process::Command;
use std::sync::{Arc, Condvar, Mutex};

use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, wait, waitid};

use super::lock;
use super::process::Process;

/// Locked across a start, since `spawn` itself waits for a child that could not run its program.
static CHILDREN: Mutex<BTreeMap<i32, Arc<Process>>> = Mutex::new(BTreeMap::new());
static STARTED: Condvar = Condvar::new();

pub fn start(command: &mut Command, process: &Arc<Process>) -> io::Result<()> {
    let mut children = lock(&CHILDREN);
    let pid = Pid::from_child(&command.spawn()?);
    process.started(pid);
    children.insert(pid.as_raw_pid(), Arc::clone(process));
    STARTED.notify_one();
    Ok(())
}

pub fn reap() {
    loop {
        let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
        let mut children = lock(&CHILDREN);
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) => {
                let code = status.exit_status().or(status.terminating_signal().map(|n| 128 + n));
                if let Some(process) = children.remove(&pid.as_raw_pid()) {
                    process.ended(code.unwrap_or(255) as u8);
                }
            }
            Ok(None) => {}
            Err(_) => drop(STARTED.wait(children)),
        }
    }
}
