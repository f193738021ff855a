//! Directories to edit and run commands in.

use std::ffi::OsStr;
use std::fs;
use std::ops::Deref;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use super::env::Launcher;
use super::{Call, Snapshot};

/// A directory inside a [`TestEnv`](super::TestEnv). All names are relative to it.
#[derive(Clone)]
pub struct Dir {
    path: PathBuf,
    pub(super) launcher: Launcher,
}

impl Dir {
    pub(super) fn new(path: PathBuf, launcher: Launcher) -> Self {
        Self { path, launcher }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    /// A directory that need not exist yet.
    pub fn dir(&self, name: impl AsRef<Path>) -> Dir {
        Dir::new(self.join(name), self.launcher.clone())
    }

    /// A new name in the scratch directory, outside every workspace. It does not exist yet.
    pub fn spare(&self) -> Dir {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("spare{}", NEXT.fetch_add(1, Ordering::Relaxed));
        self.dir(self.launcher.home.with_file_name(name))
    }

    pub fn mkdir(&self, name: impl AsRef<Path>) -> Dir {
        let dir = self.dir(name);
        fs::create_dir_all(&dir.path).unwrap();
        if let Some(user) = self.launcher.user {
            chown(&dir.path, Some(user), Some(user)).unwrap();
        }
        dir
    }

    /// Any program, run here. `sbx` is on its `PATH`.
    pub fn call(&self, program: impl AsRef<OsStr>) -> Call {
        self.launcher.call(program.as_ref(), &self.path)
    }

    /// `sbx` with `args` split at white space. Add others with [`Call::arg`].
    pub fn sbx(&self, args: &str) -> Call {
        self.call("sbx").args(args.split_whitespace())
    }

    /// Runs a bash script here, expects every line to succeed, and returns stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.call("bash").args(["-euo", "pipefail", "-c", script]).ok()
    }

    /// Writes a file, and makes its parents.
    pub fn write(&self, name: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
        let path = self.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        let path = self.join(name);
        match fs::read_to_string(&path) {
            Ok(text) => text,
            Err(error) => panic!("cannot read {path:?}: {error}"),
        }
    }

    /// Whether the name exists. A dangling symlink does.
    pub fn has(&self, name: impl AsRef<Path>) -> bool {
        self.join(name).symlink_metadata().is_ok()
    }

    #[track_caller]
    pub fn metadata(&self, name: impl AsRef<Path>) -> fs::Metadata {
        self.join(name).symlink_metadata().unwrap()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.path)
    }
}

/// A [`Dir`] that sbx knows as a workspace.
pub struct Workspace(pub(super) Dir);

impl Workspace {
    /// Commits, and returns the full id.
    #[track_caller]
    pub fn commit(&self, message: &str) -> String {
        self.sbx("commit -q -m").arg(message).line()
    }
}

impl Deref for Workspace {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.0
    }
}
