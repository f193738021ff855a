//! The programs on this host that use a workspace: finding, pausing and ending them.

mod calls;
mod family;
mod in_use;
mod pause;
mod users;
mod watch;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use rustix::process::Pid;

pub(crate) use self::calls::{Openers, is_open};
pub use self::family::{PausedFamily, descendants};
pub(crate) use self::in_use::Named;
pub use self::in_use::{InUse, check_unwritten, ending_users};
pub(crate) use self::pause::Pause;
use self::users::writers_of_files;
pub(crate) use self::users::{Access, Files, Use, standing_in, works_in};
pub use self::users::{users_of_dir, writers_of_dir};
pub(crate) use self::watch::watch;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Process {
    pid: Pid,
    /// Tells it from a later process with the same id.
    started: u64,
    name: BString,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} (pid {})", self.name, self.pid.as_raw_nonzero())
    }
}

impl Process {
    pub(crate) fn of(pid: Pid) -> Option<Self> {
        let Status { name, started, .. } = Status::of(pid).filter(Status::is_alive)?;
        Some(Self { pid, started, name })
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    /// Whether it has this id here, or in the namespace that it runs in.
    pub(crate) fn is_known_as(&self, pid: Pid) -> bool {
        let status = fs::read(entry(self.pid, "status")).unwrap_or_default();
        let own = status.lines().find_map(|line| line.strip_prefix(b"NSpid:")?.fields().last());
        self.pid == pid || own.and_then(|own| parse_pid(own.to_str().ok()?)) == Some(pid)
    }

    pub(crate) fn is_this_one(&self) -> bool {
        self.pid == rustix::process::getpid()
    }
}

/// From the `stat` of a process or of a thread.
struct Status {
    name: BString,
    state: u8,
    threads: u64,
    parent: Option<Pid>,
    group: u64,
    session: u64,
    started: u64,
}

impl Status {
    fn of(pid: Pid) -> Option<Self> {
        let text = fs::read(entry(pid, "stat")).ok()?;
        // The name may hold anything, brackets too.
        let (name, rest) = text.split_once_str(" (")?.1.rsplit_once_str(") ")?;
        let fields: Vec<_> = rest.to_str().ok()?.split(' ').collect();
        let number = |at: usize| fields.get(at)?.parse().ok();
        Some(Self {
            name: name.into(),
            state: *rest.first()?,
            parent: fields.get(1).and_then(|field| parse_pid(field)),
            group: number(2)?,
            session: number(3)?,
            threads: number(17)?,
            started: number(19)?,
        })
    }

    fn is_alive(&self) -> bool {
        self.threads > 1 || !matches!(self.state, b'Z' | b'X')
    }
}

pub(crate) fn parse_pid(text: &str) -> Option<Pid> {
    Pid::from_raw(text.parse().ok().filter(|pid| *pid > 0)?)
}

fn entry(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_nonzero()).into()
}

fn ids_in(dir: &Path) -> Vec<Pid> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| parse_pid(entry.file_name().to_str()?)).collect()
}

/// The id of every process that shows in `/proc`.
pub(crate) fn all() -> Vec<Pid> {
    ids_in(Path::new("/proc"))
}
