//! Everything about a directory tree that a commit promises to keep, read without sbx.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fmt::Write;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    Dir,
    File { size: u64, hash: blake3::Hash },
    Symlink(PathBuf),
    Fifo,
    Socket,
    CharDevice(u64),
    BlockDevice(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub kind: Kind,
    /// In octal, to read well in a failure.
    pub mode: String,
    pub owner: (u32, u32),
    pub mtime: (i64, i64),
    /// Names and values with unprintable bytes escaped.
    pub xattrs: BTreeMap<String, String>,
    /// The first other name of the same inode, in path order.
    pub linked_to: Option<PathBuf>,
}

/// Entries by relative path. The root's path is empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot(pub BTreeMap<PathBuf, Entry>);

impl Snapshot {
    pub fn of(root: &Path) -> Self {
        let mut walk = Walk::default();
        walk.visit(root, PathBuf::new());
        Self(walk.entries)
    }

    pub fn without_mtimes(mut self) -> Self {
        self.0.values_mut().for_each(|entry| entry.mtime = (0, 0));
        self
    }

    /// Leaves out `path` and all below it.
    pub fn without(mut self, path: &str) -> Self {
        self.0.retain(|name, _| !name.starts_with(path));
        self
    }

    /// Every path but the root's, in order.
    pub fn paths(&self) -> Vec<String> {
        let paths = self.0.keys().skip(1);
        paths.map(|path| path.display().to_string()).collect()
    }

    /// Panics listing the entries that differ.
    #[track_caller]
    pub fn assert_eq(&self, expected: &Snapshot) {
        let paths = BTreeSet::from_iter(self.0.keys().chain(expected.0.keys()));
        let mut report = String::new();
        for path in paths {
            let (found, wanted) = (self.0.get(path), expected.0.get(path));
            if found != wanted {
                writeln!(report, "{path:?}\n  found  {found:?}\n  wanted {wanted:?}").unwrap();
            }
        }
        assert!(report.is_empty(), "the trees differ:\n{report:.8000}");
    }
}

#[derive(Default)]
struct Walk {
    entries: BTreeMap<PathBuf, Entry>,
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl Walk {
    fn visit(&mut self, at: &Path, name: PathBuf) {
        let stat = at.symlink_metadata();
        let stat = stat.unwrap_or_else(|error| panic!("cannot stat {name:?}: {error}"));
        let inode = (stat.dev(), stat.ino());
        let first_name = self.first_names.entry(inode).or_insert(name.clone());
        let entry = Entry {
            kind: kind_of(at, &stat),
            mode: format!("{:o}", stat.mode() & 0o7777),
            owner: (stat.uid(), stat.gid()),
            mtime: (stat.mtime(), stat.mtime_nsec()),
            xattrs: xattrs_of(at),
            linked_to: (!stat.is_dir() && *first_name != name).then(|| first_name.clone()),
        };
        self.entries.insert(name.clone(), entry);
        if stat.is_dir() {
            // Going through the descriptor keeps paths short at any depth.
            let dir = File::open(at).unwrap();
            let short = PathBuf::from(format!("/proc/self/fd/{}", dir.as_raw_fd()));
            let children = fs::read_dir(&short).unwrap();
            for child in BTreeSet::from_iter(children.map(|child| child.unwrap().file_name())) {
                self.visit(&short.join(&child), name.join(&child));
            }
        }
    }
}

fn kind_of(path: &Path, stat: &fs::Metadata) -> Kind {
    match stat.file_type() {
        kind if kind.is_dir() => Kind::Dir,
        kind if kind.is_symlink() => Kind::Symlink(fs::read_link(path).unwrap()),
        kind if kind.is_fifo() => Kind::Fifo,
        kind if kind.is_socket() => Kind::Socket,
        kind if kind.is_char_device() => Kind::CharDevice(stat.rdev()),
        kind if kind.is_block_device() => Kind::BlockDevice(stat.rdev()),
        _ => {
            let mut hasher = blake3::Hasher::new();
            hasher.update_reader(File::open(path).unwrap()).unwrap();
            let (size, hash) = (stat.len(), hasher.finalize());
            Kind::File { size, hash }
        }
    }
}

fn xattrs_of(path: &Path) -> BTreeMap<String, String> {
    let (mut names, mut value) = (vec![0; 1 << 16], vec![0; 1 << 16]);
    let listed = match rustix::fs::llistxattr(path, &mut names[..]) {
        Err(rustix::io::Errno::NOTSUP) => 0,
        listed => listed.unwrap(),
    };
    let names = names[..listed].split(|&byte| byte == 0);
    names
        .filter(|name| !name.is_empty())
        .map(|name| {
            let size = rustix::fs::lgetxattr(path, OsStr::from_bytes(name), &mut value[..]);
            let value = value[..size.unwrap()].escape_ascii().to_string();
            (name.escape_ascii().to_string(), value)
        })
        .collect()
}
