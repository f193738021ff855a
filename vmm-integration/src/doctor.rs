//! What this host can do for VMs, and how to get what it lacks.

use std::fs::{self, File};
use std::path::Path;

use crate::capture::{copy, staging};
use crate::firecracker::program::Program;
use crate::host::{self, Cpu};

/// One thing that the host has or lacks.
#[derive(Clone, Debug)]
pub struct Check {
    pub name: &'static str,
    /// What was found.
    pub detail: String,
    /// What its lack costs and what to do about it. Absent when all is well.
    pub fix: Option<&'static str>,
}

fn check(name: &'static str, finding: Finding, fix: &'static str) -> Check {
    Check {
        name,
        fix: finding.is_err().then_some(fix),
        detail: finding.unwrap_or_else(|lack| lack),
    }
}

/// What no VM runs without.
pub(crate) fn essentials(firecracker: &Path) -> Vec<Check> {
    vec![
        check(
            "kvm",
            kvm(),
            "VMs need KVM: enable virtualization (nested, inside a VM) and join the kvm group",
        ),
        check(
            "firecracker",
            firecracker_version(firecracker),
            "install Firecracker 1.12 or later, on PATH or named by SBX_FIRECRACKER",
        ),
    ]
}

/// Probes the host. `scratch` is on the store's filesystem, and `tmpfs` is where Diffs are staged.
pub(crate) fn examine(firecracker: &Path, scratch: &Path, tmpfs: &Path) -> Vec<Check> {
    let rest = [
        check(
            "userfaultfd",
            userfaultfd(),
            "huge pages and VMs without FUSE need it: grant read and write on /dev/userfaultfd, \
             or before Linux 6.1 set the sysctl vm.unprivileged_userfaultfd=1",
        ),
        check(
            "reflinks",
            reflinks(scratch),
            "only `commit --firecracker` and VMs without FUSE care: their disks are copied during \
             the pause, unless they are on XFS or Btrfs",
        ),
        check(
            "holes (store)",
            holes(scratch),
            "a snapshot too large for tmpfs is taken as a Full: put the store on ext4 or XFS",
        ),
        check(
            "holes (tmpfs)",
            tmpfs_holes(tmpfs),
            "Diffs are staged on disk, which lengthens the pause: point SBX_STAGING_DIR at a \
             tmpfs mounted with huge=never",
        ),
    ];
    essentials(firecracker).into_iter().chain(rest).collect()
}

type Finding = Result<String, String>;

fn device(path: &str) -> Result<(), String> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map(drop).map_err(|error| format!("{path}: {error}"))
}

fn kvm() -> Finding {
    device("/dev/kvm")?;
    let (cpu, kernel) = (Cpu::of_host(), host::kernel_release());
    Ok(format!("{cpu}, Linux {kernel}"))
}

fn firecracker_version(path: &Path) -> Finding {
    let program = Program::inspect(path).map_err(|error| error.to_string())?;
    let caveat = match program.version.corrupts_split_diffs() {
        true => "; guests over 3 GiB get Full snapshots until you upgrade to 1.14.2",
        false => "",
    };
    Ok(format!(
        "{} at {:?}, snapshot format {}{caveat}",
        program.version, program.path, program.snapshot_format
    ))
}

pub(crate) fn userfaultfd() -> Finding {
    const DEVICE: &str = "/dev/userfaultfd";
    // Firecracker uses the device if there is one, and then does not fall back on the system call.
    if Path::new(DEVICE).exists() {
        return device(DEVICE).map(|()| DEVICE.into());
    }
    match fs::read_to_string("/proc/sys/vm/unprivileged_userfaultfd") {
        Ok(allowed) if allowed.trim() == "1" || rustix::process::geteuid().is_root() => {
            Ok("the userfaultfd system call".into())
        }
        Ok(_) => Err("the system call is for root only".into()),
        Err(_) => Err("this kernel was built without it".into()),
    }
}

fn reflinks(dir: &Path) -> Finding {
    match copy::can_reflink(dir).map_err(|error| error.to_string())? {
        true => Ok("the store's filesystem has them".into()),
        false => Err("the store's filesystem has none".into()),
    }
}

fn holes(dir: &Path) -> Finding {
    match staging::reports_holes(dir).map_err(|error| error.to_string())? {
        true => Ok(format!("{dir:?} reports holes page by page")),
        false => Err(format!("{dir:?} does not report holes page by page")),
    }
}

fn tmpfs_holes(dir: &Path) -> Finding {
    match staging::is_in_memory(dir) {
        true => holes(dir),
        false => Err(format!("{dir:?} is not a tmpfs")),
    }
}
