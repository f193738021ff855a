//! What a request may leave on the host that gives its reader more rights.

use std::os::fd::BorrowedFd;

use rustix::fs::{StatVfsMountFlags, fstatvfs};
use sbx_store::Task;
use sbx_store::objects::Meta;

use super::attributes::SET_ID_BITS;

const CAPABILITIES: &[u8] = b"security.capability";

/// Whether set-id programs, file capabilities and devices may be made.
#[derive(Clone, Copy)]
pub(super) struct Privileges {
    pub are_allowed: bool,
}

impl Privileges {
    /// They are harmless in a mount that ignores them, if it is sbx's own and so the only way in.
    pub fn of(task: &Task, dir: BorrowedFd, is_own_mount: bool) -> Self {
        let inert = StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV;
        let is_inert = || is_own_mount && fstatvfs(dir).is_ok_and(|it| it.f_flag.contains(inert));
        Self { are_allowed: task.may_make_privileged() || is_inert() }
    }

    /// What a file gets in place of `meta`, if that is too much.
    pub fn cut(self, meta: &Meta) -> Option<Meta> {
        let is_privileged = meta.mode & SET_ID_BITS != 0 || meta.xattr(CAPABILITIES).is_some();
        (is_privileged && !self.are_allowed).then(|| {
            let mut plain = Meta { mode: meta.mode & !SET_ID_BITS, ..meta.clone() };
            plain.xattrs.retain(|(key, _)| key != CAPABILITIES);
            plain
        })
    }
}
