//! Catching the programs that have their files open only for moments.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustix::process::Pid;

use super::users::serves_a_filesystem;
use super::{Process, all, calls, entry};

const WATCH: Duration = Duration::from_millis(300);
const GLANCE: Duration = Duration::from_millis(2);
/// The changes that a process must have written during, to be taken for their cause.
const COINCIDENCES: usize = 5;

/// The processes that change any of `paths`, or what is directly in them, within a short while.
pub(crate) fn watch(paths: &[PathBuf]) -> Vec<Process> {
    let pids = match calls::report_writers(paths) {
        Ok(events) => reported(events.into()),
        Err(_) => coinciding(paths),
    };
    pids.into_iter().filter(|pid| !serves_a_filesystem(*pid)).filter_map(Process::of).collect()
}

fn reported(mut events: File) -> Vec<Pid> {
    let (start, mut buffer) = (Instant::now(), [0; 8192]);
    while start.elapsed() < WATCH {
        sleep(GLANCE);
        let len = events.read(&mut buffer).unwrap_or(0);
        let writers: Vec<_> = calls::writers_in(&buffer[..len]).collect();
        if writers.iter().any(|pid| Process::of(*pid).is_some()) {
            return writers;
        }
    }
    Vec::new()
}

/// Only root is told who wrote. Another user's writer is among that user's own processes, and makes
/// write calls whenever the paths change.
fn coinciding(paths: &[PathBuf]) -> Vec<Pid> {
    let writes = |pid| {
        let counts = fs::read(entry(pid, "io")).ok()?;
        Some((pid, counts.lines().find(|line| line.starts_with(b"syscw"))?.to_vec()))
    };
    let ctimes = || {
        let found = paths.iter().filter_map(|path| path.symlink_metadata().ok());
        found.map(|it| (it.ctime(), it.ctime_nsec())).collect::<Vec<_>>()
    };
    let changes = || {
        let (start, before) = (Instant::now(), ctimes());
        while ctimes() == before && start.elapsed() < WATCH {
            sleep(GLANCE);
        }
        ctimes() != before
    };
    let mut suspects = all();
    for _ in 0..COINCIDENCES {
        let before: Vec<_> = suspects.into_iter().filter_map(writes).collect();
        // Twice, so that one whole step lies between the two counts.
        if !(changes() && changes()) {
            return Vec::new();
        }
        let wrote = |it: &(Pid, Vec<u8>)| writes(it.0).is_some_and(|now| now != *it);
        suspects = before.into_iter().filter(wrote).map(|(pid, _)| pid).collect();
    }
    suspects
}
