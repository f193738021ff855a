//! Holding every program still while the host changes files under them. The cgroup freezer does
//! that unseen, where a signal would end up with their parents.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const TOP: &str = "/sys/fs/cgroup";
/// For the programs that have no group of their own.
const GROUP: &str = "/sys/fs/cgroup/sbx";
/// A program stops once its system call has returned.
const PATIENCE: Duration = Duration::from_secs(30);

/// Groups that the guest itself has frozen are not among these, and stay so.
fn held() -> MutexGuard<'static, Vec<PathBuf>> {
    static HELD: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn hold() -> io::Result<()> {
    let (mut held, started) = (held(), Instant::now());
    fs::create_dir_all(GROUP)?;
    loop {
        let mut is_still = !gather()?;
        for group in fs::read_dir(TOP)?.flatten().map(|entry| entry.path()) {
            if says(&group, "cgroup.freeze", "0") {
                fs::write(group.join("cgroup.freeze"), "1")?;
                held.push(group.clone());
            }
            is_still &= !says(&group, "cgroup.events", "frozen 0");
        }
        if is_still {
            return Ok(());
        } else if started.elapsed() > PATIENCE {
            return Err(io::Error::other("a program is stuck in the kernel"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub(super) fn release() {
    for group in held().drain(..) {
        // Its owner may have removed it.
        let _ = fs::write(group.join("cgroup.freeze"), "0");
    }
}

/// Moves programs out of the top group, which cannot be frozen. Returns whether there were any.
fn gather() -> io::Result<bool> {
    let (all, own) = (fs::read_to_string(format!("{TOP}/cgroup.procs"))?, std::process::id());
    let others = all.lines().filter(|pid| pid.parse().is_ok_and(|pid: u32| pid != 1 && pid != own));
    // The kernel's threads have no executable, nor has a process that is ending.
    let programs = others.filter(|pid| fs::read_link(format!("/proc/{pid}/exe")).is_ok());
    Ok(programs.filter(|pid| fs::write(format!("{GROUP}/cgroup.procs"), pid).is_ok()).count() > 0)
}

fn says(group: &Path, file: &str, line: &str) -> bool {
    fs::read_to_string(group.join(file)).is_ok_and(|text| text.lines().any(|it| it == line))
}
