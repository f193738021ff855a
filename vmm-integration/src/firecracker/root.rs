//! The files that one Firecracker process sees.
//!
//! A snapshot records the path of each drive, and a load opens that path again: there is no
//! override. So each process runs in a directory of its own, in which every recorded path leads to
//! that VM's own disk. Symbolic links do for relative paths. For any other, and under the jailer,
//! the directory becomes the process's root and the files are bind-mounted into it, in a mount
//! namespace that ends with the process.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::program::Program;
use crate::error::{Context, Error, Result};

/// Where sbx keeps its own files in the root, out of the way of recorded paths.
pub(crate) const OWN_DIR: &str = ".sbx";

const LIBRARY_DIRS: [&str; 3] = ["/usr", "/lib", "/lib64"];
const DEVICES: [&str; 5] =
    ["/dev/kvm", "/dev/net/tun", "/dev/null", "/dev/urandom", "/dev/userfaultfd"];

/// How to run Firecracker under its jailer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Jailer {
    pub program: PathBuf,
    pub uid: u32,
    pub gid: u32,
    /// Further arguments for the jailer, such as `--cgroup`.
    pub args: Vec<String>,
    /// Add the VM's number to `uid`.
    #[serde(default)]
    pub uid_per_vm: bool,
}

pub(super) enum Isolation {
    /// Only a working directory.
    None,
    /// A root directory that sbx enters.
    Private,
    /// A root directory that the jailer enters.
    Jailed { jailer: Jailer, base: PathBuf, id: String },
}

pub(crate) struct Root {
    pub dir: PathBuf,
    pub(super) isolation: Isolation,
    /// Source and target, in the order of mounting.
    pub(super) binds: Vec<(PathBuf, PathBuf)>,
    exposed: Vec<PathBuf>,
}

impl Root {
    /// Makes a root below `base` that can hold all of the `recorded` paths. The jailer names
    /// the VM's cgroups after `id`.
    pub fn create<'a>(
        base: &Path,
        id: &str,
        program: &Program,
        jailer: Option<&Jailer>,
        mut recorded: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let name = program.path.file_name().unwrap_or_default();
        let (dir, isolation) = match jailer.cloned() {
            Some(jailer) => {
                let dir = base.join(name).join(id).join("root");
                (dir, Isolation::Jailed { jailer, base: base.into(), id: id.into() })
            }
            None if recorded.all(stays_below) => (base.join("root"), Isolation::None),
            None => (base.join("root"), Isolation::Private),
        };
        fs::create_dir_all(&dir).at("create", &dir)?;
        let mut root = Self { dir, isolation, binds: Vec::new(), exposed: Vec::new() };
        let own = root.make_way(&Path::new(OWN_DIR).join("x"))?;
        root.hand_over(own.parent().unwrap_or(&own))?;
        if program.dynamic && root.is_confined() {
            root.share_with_host(&LIBRARY_DIRS)?;
        }
        if let Isolation::Private = root.isolation {
            root.share_with_host(&DEVICES)?;
            root.share_with_host(&["/sys/devices/system/cpu"])?;
            root.expose_file(&program.path, &Path::new(OWN_DIR).join(name))?;
        }
        Ok(root)
    }

    fn is_confined(&self) -> bool {
        !matches!(self.isolation, Isolation::None)
    }

    /// One of sbx's own files: its path for us, and its path for Firecracker.
    pub fn own(&self, name: &str) -> (PathBuf, String) {
        own_file(&self.dir, name)
    }

    /// Writes one of sbx's own files, and returns its path for Firecracker.
    pub fn write_own(&self, name: &str, content: &[u8]) -> Result<String> {
        let (path, seen_as) = self.own(name);
        fs::write(&path, content).at("write", &path)?;
        self.hand_over(&path)?;
        Ok(seen_as)
    }

    /// Lets a jailed Firecracker write to a file or directory that we made.
    pub fn hand_over(&self, path: &Path) -> Result<()> {
        match &self.isolation {
            Isolation::Jailed { jailer, .. } => {
                lchown(path, Some(jailer.uid), Some(jailer.gid)).at("give the jail", path)
            }
            _ => Ok(()),
        }
    }

    /// Makes the file `host` appear at `seen_as`. It is not opened: it may be on our own mount.
    pub fn expose_file(&mut self, host: &Path, seen_as: &Path) -> Result<()> {
        self.expose(host, seen_as, false)
    }

    pub fn expose_dir(&mut self, host: &Path, seen_as: &Path) -> Result<()> {
        self.expose(host, seen_as, true)
    }

    fn expose(&mut self, host: &Path, seen_as: &Path, is_dir: bool) -> Result<()> {
        let target = self.make_way(seen_as)?;
        self.exposed.push(target.clone());
        if self.is_confined() {
            self.bind(host, target, is_dir)
        } else {
            symlink(host, &target).at("create the link", &target)
        }
    }

    fn share_with_host(&mut self, paths: &[&str]) -> Result<()> {
        for path in paths.iter().map(Path::new).filter(|path| path.exists()) {
            let target = self.make_way(path)?;
            self.bind(path, target, path.is_dir())?;
        }
        Ok(())
    }

    fn bind(&mut self, host: &Path, target: PathBuf, is_dir: bool) -> Result<()> {
        if is_dir {
            fs::create_dir_all(&target).at("create", &target)?;
        } else {
            File::create_new(&target).at("create", &target)?;
        }
        self.binds.push((host.to_owned(), target));
        Ok(())
    }

    /// Makes the directories that lead to `seen_as`, and returns where it is on the host. Recorded
    /// paths come from commits, so none may lead through a link and out of the root.
    fn make_way(&self, seen_as: &Path) -> Result<PathBuf> {
        let mut path = self.dir.clone();
        for component in seen_as.components() {
            if !path.exists() {
                fs::create_dir(&path).at("create", &path)?;
                fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).at("chmod", &path)?;
            }
            match component {
                Component::Normal(name) => path.push(name),
                Component::ParentDir if path != self.dir => drop(path.pop()),
                _ => {}
            }
            if self.exposed.contains(&path) {
                let why = format!("{seen_as:?} collides with another of the VM's files");
                return Err(Error::invalid("recorded path", why));
            }
        }
        Ok(path)
    }
}

/// As [`Root::own`], for the root at `dir`.
pub(crate) fn own_file(dir: &Path, name: &str) -> (PathBuf, String) {
    let seen_as = format!("{OWN_DIR}/{name}");
    (dir.join(&seen_as), seen_as)
}

fn stays_below(path: &str) -> bool {
    let mut components = Path::new(path).components();
    components.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::firecracker::version::Version;

    fn root(base: &Path, recorded: &str) -> Root {
        let program = Program {
            path: "/bin/true".into(),
            version: Version(1, 16, 1),
            snapshot_format: Version(10, 0, 0),
            dynamic: false,
        };
        Root::create(base, "id", &program, None, [recorded].into_iter()).unwrap()
    }

    #[test]
    fn a_recorded_path_cannot_climb_out_of_the_root() {
        let base = tempfile::tempdir().unwrap();
        let mut root = root(base.path(), "../../a/../disk");
        root.expose_file(Path::new("/x"), Path::new("../../a/../disk")).unwrap();
        assert_eq!(root.binds.last().unwrap().1, base.path().join("root/disk"));
        assert!(base.path().join("root/a").is_dir());
    }

    #[test]
    fn a_recorded_path_cannot_pass_through_a_link() {
        let (base, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut root = root(base.path(), "vsock/sub/disk");
        root.expose_dir(outside.path(), Path::new("vsock")).unwrap();
        let exposed = root.expose_file(Path::new("/x"), Path::new("vsock/sub/disk"));
        assert!(exposed.unwrap_err().to_string().contains("collides"));
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
