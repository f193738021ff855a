//! Paths as a sandbox sees them, in its commits.

use bstr::BString;
use sbx_store::content::path;
use sbx_store::history::Kind;
use sbx_store::objects::{Body, Commit};
use sbx_store::{Error, ErrorKind, Result};
use sbx_work::ext4::View;

use crate::Spec;

/// As in the kernel.
const MAX_LINKS: usize = 40;

/// Where the sandbox's `/` is in the tree. `None` for a commit that is not a sandbox's.
fn root_in(commit: &Commit) -> Option<&'static str> {
    Some(match Spec::of(commit)?.kind {
        Kind::Vm => "disks/rootfs",
        Kind::Gvisor => "files",
        _ => "",
    })
}

/// The path in the tree for an absolute one in the sandbox, whose links are followed: the last
/// one only if `follow`. `None` if `typed` is relative, or the commit is not a sandbox's.
pub fn locate(view: &View, commit: &Commit, typed: &[u8], follow: bool) -> Result<Option<BString>> {
    let Some(root) = typed.starts_with(b"/").then(|| root_in(commit)).flatten() else {
        return Ok(None);
    };
    let reversed = |path: &[u8]| path::names(path).rev().map(BString::from).collect::<Vec<_>>();
    let (mut at, mut left, mut links) = (BString::from(root), reversed(typed), 0);
    while let Some(name) = left.pop() {
        let next = match name.as_slice() {
            b"." => continue,
            b".." if at == root => continue,
            b".." => path::split(&at).0.into(),
            name => path::join(&at, name),
        };
        match view.entry(&commit.tree, &next).map(|entry| entry.body) {
            Ok(Body::Symlink(target)) if follow || !left.is_empty() => {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Error::limit(
                        format!("the number of links on the way to {next:?}"),
                        MAX_LINKS,
                    ));
                } else if target.starts_with(b"/") {
                    at = root.into();
                }
                left.extend(reversed(&target));
            }
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => at = next,
        }
    }
    // A disk's path stands for the directory in it only with a slash.
    Ok(Some(if at == root && !root.is_empty() { format!("{root}/").into() } else { at }))
}
