//! What is mounted where, and what this process can see of it.

use std::ffi::OsString;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use sbx_store::content::Dialect;
use sbx_store::{ErrorKind, Fault, Result};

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

/// The kernel overlay whose root is at the canonical path `dir`, if there is one.
pub(crate) fn overlay_at(dir: &Path) -> Option<Mounted> {
    let table = fs::read("/proc/self/mountinfo").ok()?;
    let fields = table.lines().rev().map(|line| line.split_str(" ").collect::<Vec<_>>());
    let fields = fields.into_iter().find(|fields| {
        fields.get(4).is_some_and(|at| unescape(at) == dir.as_os_str().as_bytes())
    })?;
    let [kind, _, options] = fields.last_chunk()?;
    if *kind != b"overlay" || fields[3] != b"/" {
        return None;
    }
    let options: Vec<_> = options.split_str(",").map(unescape).collect();
    let values = |name: &'static str| {
        options.iter().filter_map(move |option| option.strip_prefix(name.as_bytes()))
    };
    let as_path = |bytes: &[u8]| PathBuf::from(OsString::from_vec(bytes.to_vec()));
    let upper = values("upperdir=").next()?;
    let upper =
        split_paths(upper).pop().filter(|path| path.is_dir()).unwrap_or_else(|| as_path(upper));
    let lowers: Vec<_> = values("lowerdir=")
        .flat_map(split_paths)
        .chain(values("lowerdir+=").map(as_path))
        .collect();
    let index_by_default =
        fs::read("/sys/module/overlay/parameters/index").is_ok_and(|value| value.starts_with(b"Y"));
    let dialect =
        if values("userxattr").next().is_some() { Dialect::Userxattr } else { Dialect::Kernel };
    let reachable =
        |path: &PathBuf| path.is_absolute() && path != dir && fs::read_dir(path).is_ok();
    Some(if values("index=").next().map_or(index_by_default, |value| value == b"on") {
        Mounted::OpaqueOverlay("it is mounted with index=on")
    } else if values("datadir+=").next().is_some() || !lowers.iter().chain([&upper]).all(reachable)
    {
        Mounted::OpaqueOverlay("its layers cannot all be read from here")
    } else if check_readable(dialect).is_err() {
        Mounted::OpaqueOverlay("this user cannot see its markers")
    } else {
        Mounted::Overlay { upper, lowers, dialect }
    })
}
