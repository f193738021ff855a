//! Real mounts that go away with the test.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use rustix::mount::{UnmountFlags, unmount};

use super::{Dir, TestEnv, wait_until};

/// Derefs to the mount point. Dropping it unmounts.
pub struct Mount(Dir);

impl Mount {
    /// Runs `command` in `parent` with the mount point `name` as its last word.
    #[track_caller]
    pub fn new(parent: &Dir, name: &str, command: &str) -> Self {
        let point = parent.mkdir(name);
        parent.sh(&format!("{command} {name}"));
        Self(point)
    }

    /// A small ext4 filesystem on a loop device, for tests that fill a disk.
    #[track_caller]
    pub fn ext4(parent: &Dir, name: &str, mib: u64) -> Self {
        parent.sh(&format!("mkfs.ext4 -q -m 0 -b 4096 {name}.img {mib}M"));
        Self::new(parent, name, &format!("mount -o loop {name}.img"))
    }

    /// A kernel overlay of `upper` on `lowers` (top first), which are names in `parent`.
    #[track_caller]
    pub fn overlay(parent: &Dir, name: &str, lowers: &[&str], upper: &str, options: &str) -> Self {
        let layers = layer_options(parent, lowers, upper);
        let command = format!("mount -t overlay overlay -o {layers},{options}");
        Self::new(parent, name, &command)
    }

    /// The same through `fuse-overlayfs`.
    #[track_caller]
    pub fn fuse_overlay(parent: &Dir, name: &str, lowers: &[&str], upper: &str) -> Self {
        let layers = layer_options(parent, lowers, upper);
        // With caching, the mount shows mtimes of its own and not those of the layers.
        let command = format!("fuse-overlayfs -o {layers},writeback=0,timeout=0");
        Self::new(parent, name, &command)
    }
}

impl TestEnv {
    /// For root: the store lies on an overlay, so the holder serves lazy workspaces as for any user.
    pub fn with_fuse_overlay() -> Self {
        let env = Self::direct().with_store("layered/store");
        // It goes with all else that is mounted there.
        std::mem::forget(Mount::overlay(&env, "layered", &["lower"], "upper", "index=off"));
        env.serving_if_asked()
    }
}

fn layer_options(parent: &Dir, lowers: &[&str], upper: &str) -> String {
    let full = |name: &str| parent.mkdir(name).path().display().to_string();
    format!(
        "lowerdir={},upperdir={},workdir={}",
        Vec::from_iter(lowers.iter().map(|name| full(name))).join(":"),
        full(upper),
        full(&format!("{upper}.work"))
    )
}

impl Deref for Mount {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.0
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        detach(self.path());
    }
}

/// A plain `umount`. The mount is busy while another test's child, between its fork and its exec,
/// has a file that this one had open there.
#[track_caller]
pub fn umount(parent: &Dir, name: &str) {
    wait_until("the mount to be free", || parent.call("umount").arg(name).run().status.success());
}

/// The mount points at or below `dir`, oldest first.
pub fn mounts_under(dir: &Path) -> Vec<PathBuf> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap();
    String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|line| line.split(' ').nth(4))
        .map(|point| PathBuf::from(point.replace("\\040", " ")))
        .filter(|point| point.starts_with(dir))
        .collect()
}

pub(super) fn detach_all_under(dir: &Path) {
    mounts_under(dir).iter().rev().for_each(|point| detach(point));
}

/// Makes a lazy workspace's directory one that can be removed.
pub(super) fn free(point: &Path) {
    detach_all_under(point);
    if let Ok(dir) = std::fs::File::open(point) {
        let _ = ioctl_getflags(&dir).and_then(|all| ioctl_setflags(&dir, all - IFlags::IMMUTABLE));
    }
}

fn detach(point: &Path) {
    if unmount(point, UnmountFlags::DETACH).is_err() {
        let _ = Command::new("fusermount3").arg("-uz").arg(point).output();
    }
}
