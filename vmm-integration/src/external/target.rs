//! A Firecracker that something else launched, seen through `/proc`. It may be in a jail, so the
//! paths that it reports and accepts are relative to its own root and working directory.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::process::Pid;

use crate::capture::staging::StagingDir;
use crate::error::{Context, Error, Result};
use crate::files;
use crate::firecracker::config::Drive;

pub(super) struct Target {
    proc_dir: PathBuf,
    /// Names this process and no other, even after its pid is reused or the host restarts.
    pub identity: String,
}

impl Target {
    pub fn new(pid: Pid) -> Result<Self> {
        let proc_dir = PathBuf::from(format!("/proc/{pid}"));
        let read = |path: &Path| fs::read(path).at("read", path);
        let stat = read(&proc_dir.join("stat"))?;
        // Field 22. The name, which is field 2, may hold anything, but ends at the last bracket.
        let stat = String::from_utf8_lossy(&stat);
        let started = stat.rsplit(')').next().and_then(|rest| rest.split(' ').nth(20));
        let boot = read(Path::new("/proc/sys/kernel/random/boot_id"))?;
        let boot = String::from_utf8_lossy(&boot);
        let identity = format!("{}_{pid}_{}", boot.trim(), started.unwrap_or_default());
        Ok(Self { proc_dir, identity })
    }

    /// Whether the process with this identity still exists.
    pub fn is_alive(identity: &str) -> bool {
        let pid = identity.split('_').nth(1).and_then(|pid| pid.parse().ok());
        let target = pid.and_then(Pid::from_raw).and_then(|pid| Self::new(pid).ok());
        target.is_some_and(|target| target.identity == identity)
    }

    /// Opens the very file that the process has open for `drive`, and the directory that holds it.
    pub fn open_drive(&self, drive: &Drive) -> Result<(File, Option<OwnedFd>)> {
        let path = Path::new(&drive.path);
        let file = File::from(self.open(path, OFlags::RDONLY | OFlags::NONBLOCK)?);
        let found = file.metadata().at("inspect", path)?;
        let descriptors = self.proc_dir.join("fd");
        let mut held = fs::read_dir(&descriptors).at("list", &descriptors)?.flatten();
        let is_it = |other: fs::Metadata| (other.dev(), other.ino()) == (found.dev(), found.ino());
        if !held.any(|entry| fs::metadata(entry.path()).is_ok_and(is_it)) {
            return Err(Error::Unsupported(format!(
                "{path:?} is no longer the file that Firecracker opened for drive {:?}",
                drive.id
            )));
        }
        let dir = self.open(&path.with_file_name("."), OFlags::PATH | OFlags::DIRECTORY);
        Ok((file, dir.ok()))
    }

    /// Opens `path` as the process would: links cannot lead out of its root.
    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let link = |name| {
            let link = self.proc_dir.join(name);
            fs::read_link(&link).at("read", &link)
        };
        let (root, cwd) = (link("root")?, link("cwd")?);
        let absolute = cwd.strip_prefix(root).unwrap_or(&cwd).join(path);
        let root = self.proc_dir.join("root");
        let root = File::open(&root).at("open", &root)?;
        let flags = flags | OFlags::CLOEXEC;
        rustix::fs::openat2(root, absolute, flags, Mode::empty(), ResolveFlags::IN_ROOT)
            .at("open Firecracker's file", path)
    }

    /// Whether the process reaches our directory by the same path. Owners are taken to be able to
    /// enter what is theirs, and others only what is open to all.
    pub fn reaches(&self, dir: &Path) -> bool {
        let theirs = self.open(dir, OFlags::PATH).ok().map(File::from);
        let (Some(Ok(theirs)), Ok(ours), Ok((uid, _))) =
            (theirs.map(|dir| dir.metadata()), fs::metadata(dir), self.owner())
        else {
            return false;
        };
        let enterable = |dir: &Path| {
            fs::metadata(dir).is_ok_and(|dir| uid == 0 || dir.uid() == uid || dir.mode() & 1 != 0)
        };
        (theirs.dev(), theirs.ino()) == (ours.dev(), ours.ino())
            && dir.to_str().is_some()
            && dir.ancestors().all(enterable)
    }

    /// Where a directory called `name` would be, below a `parent` that the process reaches, or
    /// with none, in its working directory.
    pub fn staging_dir(&self, parent: Option<&Path>, name: &str) -> StagingDir {
        match parent {
            Some(parent) => {
                StagingDir::new(parent.join(name), parent.join(name).to_string_lossy().into_owned())
            }
            None => StagingDir::new(self.proc_dir.join("cwd").join(name), name.to_owned()),
        }
    }

    /// Makes a directory that only the process and we can use.
    pub fn make_dir(&self, path: &Path) -> Result<()> {
        files::make_new_private_dir(path)?;
        let (uid, gid) = self.owner()?;
        if uid != rustix::process::geteuid().as_raw() {
            chown(files::fd_path(&files::open_dir(path)?), Some(uid), Some(gid))
                .at("give Firecracker", path)?;
        }
        Ok(())
    }

    fn owner(&self) -> Result<(u32, u32)> {
        let path = self.proc_dir.join("status");
        let status = fs::read(&path).at("read", &path)?;
        let status = String::from_utf8_lossy(&status);
        // The fourth id is the one that file access goes by.
        let id = |key| crate::host::field(&status, key)?.split('\t').nth(3)?.parse().ok();
        let ids = id("Uid").zip(id("Gid"));
        ids.ok_or_else(|| Error::invalid("process status", format!("{path:?} names no owner")))
    }
}
