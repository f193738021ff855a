//! A sandbox's limit on memory, which is a cgroup of its own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use rustix::process::Pid;
use sbx_store::history::Kind;
use sbx_store::{IoContext, Result};

use crate::{Check, SandboxError};

const ROOT: &str = "/sys/fs/cgroup";
/// In the sandbox's folder, a link to its cgroup.
const LINK: &str = "cgroup";
const LACK: &str = "this user may make no cgroup that limits memory";
const FIX: &str =
    "for --mem, run sbx as root, or start its server with `systemd-run --user sbx serve`";

/// Where this process may make such a cgroup. In version 2 that is above its own, since a cgroup
/// with processes passes no controller on.
fn parent() -> Option<PathBuf> {
    let table = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = |controller| table.lines().find_map(|line| Some(line.split_once(controller)?.1));
    let is_writable = |dir: &Path| rustix::fs::access(dir, Access::WRITE_OK).is_ok();
    if let Some(own) = own(":memory:/") {
        return Some(Path::new(ROOT).join("memory").join(own)).filter(|dir| is_writable(dir));
    }
    let passes_it_on = |dir: &Path| {
        let controllers = fs::read_to_string(dir.join("cgroup.subtree_control"));
        controllers.is_ok_and(|all| all.split_whitespace().any(|name| name == "memory"))
    };
    let own = Path::new(ROOT).join(own("0::/")?);
    own.ancestors().find(|dir| passes_it_on(dir) && is_writable(dir)).map(Path::to_owned)
}

pub(crate) fn check() -> Check {
    let parent = parent();
    Check {
        name: "cgroups",
        fix: parent.is_none().then(|| FIX.into()),
        detail: parent.map_or(LACK.into(), |dir| dir.display().to_string()),
    }
}

pub(crate) fn limit(kind: Kind, folder: &Path, pid: Pid, bytes: u64) -> Result<()> {
    let lack = SandboxError::Lacking { kind, detail: LACK.into(), fix: FIX.into() };
    let name = format!("sbx-{}", folder.file_name().unwrap_or_default().display());
    let group = parent().ok_or(lack)?.join(name);
    release(folder);
    symlink(&group, folder.join(LINK)).context("write to", folder)?;
    fs::create_dir_all(&group).context("create", &group)?;
    let write = |name, value: u64| fs::write(group.join(name), value.to_string());
    let (memory, swap) = match group.join("memory.max").exists() {
        true => ("memory.max", ("memory.swap.max", 0)),
        false => ("memory.limit_in_bytes", ("memory.memsw.limit_in_bytes", bytes)),
    };
    write(memory, bytes).context("set the limit of", &group)?;
    // A kernel that does not count swap has no such file.
    let _ = write(swap.0, swap.1);
    write("cgroup.procs", pid.as_raw_pid() as u64).context("join", &group)
}

/// For a sandbox that has ended.
pub(crate) fn release(folder: &Path) {
    let link = folder.join(LINK);
    let _ = fs::read_link(&link).and_then(fs::remove_dir);
    let _ = fs::remove_file(link);
}
