//! What is mounted where, and what this process can see of it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use sbx_store::content::Dialect;
use sbx_store::{ErrorKind, Fault, IoContext, Result};

use super::read_file::MappedWrites;

/// How far a filesystem's timestamps can be trusted.
#[derive(Clone, Copy)]
pub(super) struct Filesystem {
    pub mapped: MappedWrites,
    /// This kernel keeps its times, and moves a directory's whenever a name comes or goes.
    pub is_local: bool,
}

impl Filesystem {
    pub const UNTRUSTED: Self = Self { mapped: MappedWrites::Unseen, is_local: false };
}

/// `None` for a filesystem that shows the kernel's state and holds no files.
pub(super) fn filesystem(dir: BorrowedFd) -> Option<Filesystem> {
    const RAMFS: u32 = 0x8584_58f6;
    let is = |kinds: &[libc::c_long], found: u32| kinds.iter().any(|kind| *kind as u32 == found);
    let kind = rustix::fs::fstatfs(dir).map_or(RAMFS, |stat| stat.f_type as u32);
    let kernel = [
        libc::PROC_SUPER_MAGIC,
        libc::SYSFS_MAGIC,
        libc::DEVPTS_SUPER_MAGIC,
        libc::CGROUP_SUPER_MAGIC,
        libc::CGROUP2_SUPER_MAGIC,
    ];
    let local =
        [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC, libc::TMPFS_MAGIC];
    let mapped = match kind {
        _ if is(&kernel, kind) => return None,
        _ if kind == RAMFS || is(&[libc::TMPFS_MAGIC, libc::HUGETLBFS_MAGIC], kind) => {
            MappedWrites::Unseen
        }
        _ if is(&[libc::OVERLAYFS_SUPER_MAGIC], kind) => MappedWrites::SeenAfterSync,
        _ => MappedWrites::SeenAfterWriteback,
    };
    Some(Filesystem { mapped, is_local: is(&local, kind) })
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the kernel hides trusted.overlay.* attributes from this user, so deleted files would come back"
)]
struct MarkersHidden;

impl Fault for MarkersHidden {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Failed
    }

    fn hint(&self) -> Option<String> {
        Some("run as root, or mount with userxattr and pass --dialect userxattr".into())
    }
}

/// Fails unless this process sees `dialect`'s markers. Neither uid 0 nor a capability proves that.
pub(crate) fn check_readable(dialect: Dialect) -> Result<()> {
    if dialect != Dialect::Kernel {
        return Ok(());
    }
    // The kernel checks the privilege before it asks the filesystem.
    let probe =
        rustix::fs::memfd_create("sbx-probe", rustix::fs::MemfdFlags::CLOEXEC).and_then(|file| {
            rustix::fs::fsetxattr(file, "trusted.sbx", b"", rustix::fs::XattrFlags::empty())
        });
    if probe == Err(rustix::io::Errno::PERM) { Err(MarkersHidden.into()) } else { Ok(()) }
}

pub(crate) enum Mounted {
    Overlay {
        upper: PathBuf,
        lowers: Vec<PathBuf>,
        dialect: Dialect,
    },
    /// An overlay whose upper does not tell the whole story, and why.
    OpaqueOverlay(&'static str),
}

/// Undoes mountinfo's `\ooo` escapes.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split_str("\\");
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        match part.get(..3).and_then(|digits| u8::from_str_radix(digits.to_str().ok()?, 8).ok()) {
            Some(byte) => bytes.extend([&[byte], &part[3..]].concat()),
            None => bytes.extend([b"\\", part].concat()),
        }
    }
    bytes
}

/// Splits overlayfs's list of paths at each `:` that has no `\` before it.
fn split_paths(list: &[u8]) -> Vec<PathBuf> {
    let mut paths = vec![Vec::new()];
    let mut bytes = list.iter();
    while let Some(byte) = bytes.next() {
        match (byte, paths.last_mut()) {
            (b':', _) | (_, None) => paths.push(Vec::new()),
            (b'\\', Some(path)) => path.extend(bytes.next()),
            (_, Some(path)) => path.push(*byte),
        }
    }
    paths.into_iter().map(|path| OsString::from_vec(path).into()).collect()
}

fn as_path(bytes: &[u8]) -> PathBuf {
    OsString::from_vec(bytes.to_vec()).into()
}

/// A line of the mount table.
#[derive(Clone, Debug)]
pub struct Mount {
    pub id: u64,
    parent: u64,
    pub point: PathBuf,
    /// The part of the filesystem that shows at `point`.
    pub root: PathBuf,
    pub kind: BString,
    pub source: BString,
    /// The filesystem's own.
    options: Vec<Vec<u8>>,
}

impl Mount {
    fn parse(line: &[u8]) -> Option<Self> {
        let fields = Vec::from_iter(line.split_str(" "));
        let [id, parent, _, root, point, .., kind, source, options] = fields[..] else {
            return None;
        };
        Some(Self {
            id: id.to_str().ok()?.parse().ok()?,
            parent: parent.to_str().ok()?.parse().ok()?,
            point: as_path(&unescape(point)),
            root: as_path(&unescape(root)),
            kind: unescape(kind).into(),
            source: unescape(source).into(),
            options: options.split_str(",").map(unescape).collect(),
        })
    }

    /// The rest of each option that starts with `prefix`.
    fn values(&self, prefix: &'static str) -> impl Iterator<Item = &[u8]> {
        self.options.iter().filter_map(move |option| option.strip_prefix(prefix.as_bytes()))
    }

    /// For a kernel overlay: its upper as the mounter spelled it, with escapes and without.
    fn upper_spellings(&self) -> Option<[PathBuf; 2]> {
        let upper = self.values("upperdir=").next().filter(|_| self.kind == "overlay")?;
        Some([split_paths(upper).pop()?, as_path(upper)])
    }

    fn dialect(&self) -> Dialect {
        if self.values("userxattr").next().is_some() { Dialect::Userxattr } else { Dialect::Kernel }
    }
}

/// Every mount of this process's namespace, covered ones included. No filesystem is asked.
pub fn table() -> Result<Vec<Mount>> {
    const TABLE: &str = "/proc/self/mountinfo";
    Ok(parse_table(&fs::read(TABLE).context("read", TABLE)?))
}

fn parse_table(text: &[u8]) -> Vec<Mount> {
    text.split_str("\n").filter_map(Mount::parse).collect()
}

/// The mounts at or under `dir` that a path leads to.
fn uncovered<'a>(table: &'a [Mount], dir: &Path) -> impl Iterator<Item = &'a Mount> {
    let by_id: HashMap<_, _> = table.iter().map(|mount| (mount.id, mount)).collect();
    let on: HashMap<_, _> = table.iter().map(|it| ((it.parent, &*it.point), it.id)).collect();
    let is_uncovered = move |mount: &&Mount| {
        let parent =
            |child: &&Mount| by_id.get(&child.parent).copied().filter(|it| it.id != child.id);
        // On each mount down to the root, the way to it must meet no other mount first.
        let mut inner = None::<&Mount>;
        std::iter::successors(Some(*mount), parent).take(table.len()).all(|outer| {
            let way = inner.unwrap_or(outer).point.ancestors();
            let mut met = way.filter_map(|place| on.get(&(outer.id, place)));
            let is_clear = met.all(|id| *id == outer.id || inner.is_some_and(|it| it.id == *id));
            inner = Some(outer);
            is_clear
        })
    };
    let dir = dir.to_owned();
    table.iter().filter(move |mount| mount.point.starts_with(&dir)).filter(is_uncovered)
}

/// The directories and files strictly below the canonical `dir` that something is mounted on, sorted.
pub fn points_beneath(dir: &Path) -> Result<Vec<PathBuf>> {
    let table = table()?;
    let points = uncovered(&table, dir).map(|mount| mount.point.clone());
    let mut points = Vec::from_iter(points.filter(|point| point != dir));
    points.sort();
    Ok(points)
}

/// The dialect and the place of the kernel overlay that is mounted with the canonical `upper`.
pub(crate) fn overlay_over(upper: &Path) -> Option<(Dialect, PathBuf)> {
    let has_it =
        |mount: &Mount| mount.upper_spellings().into_iter().flatten().any(|it| it == upper);
    table().ok()?.into_iter().rfind(has_it).map(|mount| (mount.dialect(), mount.point))
}

/// The kernel overlay whose root is at the canonical path `dir`, if there is one.
pub(crate) fn overlay_at(dir: &Path) -> Option<Mounted> {
    let table = table().ok()?;
    let mount = uncovered(&table, dir).find(|mount| mount.point == dir)?;
    let [unescaped, raw] = mount.upper_spellings().filter(|_| mount.root == Path::new("/"))?;
    let upper = if unescaped.is_dir() { unescaped } else { raw };
    let lowers = mount.values("lowerdir=").flat_map(split_paths);
    let lowers = Vec::from_iter(lowers.chain(mount.values("lowerdir+=").map(as_path)));
    let index_by_default =
        fs::read("/sys/module/overlay/parameters/index").is_ok_and(|value| value.starts_with(b"Y"));
    let reachable =
        |path: &PathBuf| path.is_absolute() && path != dir && fs::read_dir(path).is_ok();
    Some(if mount.values("index=").next().map_or(index_by_default, |value| value == b"on") {
        Mounted::OpaqueOverlay("it is mounted with index=on")
    } else if mount.values("datadir+=").next().is_some()
        || !lowers.iter().chain([&upper]).all(reachable)
    {
        Mounted::OpaqueOverlay("its layers cannot all be read from here")
    } else if check_readable(mount.dialect()).is_err() {
        Mounted::OpaqueOverlay("this user cannot see its markers")
    } else {
        Mounted::Overlay { upper, lowers, dialect: mount.dialect() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_that_another_covers_is_not_listed() {
        let table = parse_table(
            br"1 1 8:1 / / rw shared:1 - ext4 /dev/a rw
2 1 0:2 / /w/a\040b rw - tmpfs lower rw
3 2 0:3 / /w/a\040b/inside rw - tmpfs stacked-on rw
4 2 0:4 / /w/a\040b rw master:3 shared:2 - tmpfs upper rw
5 1 0:5 / /w/c/d rw - tmpfs parent-covered rw
6 1 0:6 / /w/c rw - tmpfs cover rw
7 6 8:1 /etc/hosts /w/c/file rw - ext4 bound rw
8 1 0:8 / /wide rw - tmpfs elsewhere rw",
        );
        let found = uncovered(&table, Path::new("/w"))
            .map(|mount| format!("{} {}", mount.source, mount.point.display()));
        assert_eq!(Vec::from_iter(found), ["upper /w/a b", "cover /w/c", "bound /w/c/file"]);
    }
}
