//! Workspaces in use: programs write to them, build them and keep their files open.

#[path = "../common/mod.rs"]
mod common;

mod builds;
mod databases;
mod going_back;
mod ignored;
mod instants;
mod only_copy;

use common::{Dir, Running, wait_until};

/// Starts a Python program, and waits until it has called `ready()`.
fn start(dir: &Dir, program: &str) -> Running {
    let mark = dir.spare();
    let ready = format!("def ready(): open({:?}, 'w').close()\n", mark.path());
    let mut running = dir.call("python3").arg("-c").arg(ready + program).spawn();
    wait_until("the program", || mark.path().exists() || running.has_exited());
    assert!(mark.path().exists(), "{}", running.wait().stderr);
    running
}

/// The letter in which `ps` gives a process's state.
fn state(program: &Running) -> char {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", program.pid())).unwrap();
    stat.rsplit_once(") ").unwrap().1.chars().next().unwrap()
}
