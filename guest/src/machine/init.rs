//! Process 1: from the initramfs to the image's root.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{WaitOptions, chdir, chroot, wait};

use super::{freeze, identity, network, sys};

const NEW_ROOT: &str = "/root";

static HAS_RUN: AtomicBool = AtomicBool::new(false);

pub(super) fn has_run() -> bool {
    HAS_RUN.load(Relaxed)
}

/// Runs before any thread exists, and returns in a child. Process 1 stays behind to start another
/// whenever that one ends.
pub(crate) fn init() -> io::Result<()> {
    step("load the kernel's modules", load_modules())?;
    step("mount the disk", enter_root())?;
    step("mount /proc, /sys and /dev", mount_kernel_files())?;
    step("set up /etc", identity::mount())?;
    step("set up the network", network::bring_up("lo").and_then(|()| network::configure()))?;
    HAS_RUN.store(true, Relaxed);
    loop {
        match sys::fork() {
            Ok(None) => return Ok(()),
            Ok(Some(agent)) => {
                while !matches!(wait(WaitOptions::empty()), Ok(Some((pid, _))) if pid == agent) {}
                let _ = freeze::thaw();
            }
            // Memory may be short for now.
            Err(_) => {}
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn step(what: &str, outcome: io::Result<()>) -> io::Result<()> {
    outcome.map_err(|error| io::Error::other(format!("cannot {what}: {error}")))
}

fn load_modules() -> io::Result<()> {
    let paths = fs::read_dir("/modules")?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // It is for another processor, or for a device that this VM lacks.
            Ok(()) | Err(Errno::NODEV | Errno::EXIST) => fs::remove_file(&path)?,
            Err(errno) => return Err(io::Error::other(format!("{}: {errno}", path.display()))),
        }
    }
    Ok(())
}

fn mount(source: &str, at: &str, kind: &str, flags: MountFlags, data: &CStr) -> io::Result<()> {
    fs::create_dir_all(at)?;
    Ok(rustix::mount::mount(source, at, kind, flags, data)?)
}

fn enter_root() -> io::Result<()> {
    mount("dev", "/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    // Reading must not write: each changed inode would be stored.
    mount("/dev/vda", NEW_ROOT, "ext4", MountFlags::NOATIME, c"")?;
    chdir(NEW_ROOT)?;
    fs::create_dir_all("dev")?;
    mount_move("/dev", "dev")?;
    mount_move(".", "/")?;
    Ok(chroot(".").and_then(|()| chdir("/"))?)
}

fn mount_kernel_files() -> io::Result<()> {
    for (at, kind, data) in [
        ("/proc", "proc", c""),
        ("/sys", "sysfs", c""),
        ("/dev/pts", "devpts", c"gid=5,mode=620,ptmxmode=666"),
        ("/dev/shm", "tmpfs", c"mode=1777"),
    ] {
        mount(kind, at, kind, MountFlags::NOSUID, data)?;
    }
    // Not every kernel has it.
    let _ = mount("cgroup2", "/sys/fs/cgroup", "cgroup2", MountFlags::NOSUID, c"");
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    Ok(())
}
