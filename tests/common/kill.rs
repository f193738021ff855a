//! Killing a command at one of its writes, so that a seed gives the same kill on every run.
//!
//! `strace` does it, with the command on one core, where its writes come in one order.

use std::collections::HashMap;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use fastrand::Rng;

use super::{Call, Outcome, tool};

/// A `?` is for those that some processors lack.
const WRITES: &str = "write,pwrite64,fsync,fdatasync,ftruncate,?rename,?renameat,renameat2,\
                      ?unlink,unlinkat,?mkdir,mkdirat,linkat,utimensat";

/// Each write of a run that went to its end: the system call, and which of its thread's it was.
pub struct Writes(Vec<(String, u64)>);

impl Writes {
    /// Runs it, and expects success.
    #[track_caller]
    pub fn of(call: Call) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        traced(call, &["-o", log.path().to_str().unwrap(), "-e", &format!("trace={WRITES}")])
            .expect(0);
        let (text, mut counts) = (std::fs::read_to_string(log.path()).unwrap(), HashMap::new());
        let calls = text.lines().filter_map(|line| line.split_once('(')?.0.split_once(' '));
        let calls = calls.filter(|(_, name)| !name.contains('<')).map(|call| {
            (
                call.1.trim().to_owned(),
                *counts.entry(call).and_modify(|count| *count += 1).or_insert(1),
            )
        });
        let writes = Self(calls.collect());
        assert!(!writes.0.is_empty(), "it wrote nothing");
        writes
    }

    /// Kills a command like that one at any of them. Each kind of call is as likely as another.
    #[track_caller]
    pub fn kill(&self, call: Call, rng: &mut Rng) -> bool {
        let mut names = Vec::from_iter(self.0.iter().map(|(name, _)| name));
        names.sort();
        names.dedup();
        let name = rng.choice(names).unwrap();
        let last = self.0.iter().filter(|write| write.0 == *name).map(|write| write.1).max();
        kill_at(call, name, rng.u64(1..=last.unwrap()))
    }
}

/// Kills it as a thread makes the system call for that time. False if it succeeded first.
#[track_caller]
pub fn kill_at(call: Call, name: &str, time: u64) -> bool {
    println!("kill at {name} {time}");
    let (trace, inject) =
        (format!("trace={name}"), format!("inject={name}:signal=KILL:when={time}"));
    let outcome = traced(call, &["-o", "/dev/null", "-e", &trace, "-e", &inject]);
    let was_killed = outcome.status.signal() == Some(9);
    assert!(was_killed || outcome.status.success(), "{outcome}");
    was_killed
}

#[track_caller]
fn traced(call: Call, options: &[&str]) -> Outcome {
    let (inner, mut command) = (call.into_command(), Command::new(tool("taskset")));
    command.args(["-c", &rustix::thread::sched_getcpu().to_string()]).arg(tool("strace"));
    command
        .args(["-f", "-qq", "-s", "0"])
        .args(options)
        .arg(inner.get_program())
        .args(inner.get_args());
    command.env_clear().envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.current_dir(inner.get_current_dir().unwrap());
    Call::new(command).run()
}
