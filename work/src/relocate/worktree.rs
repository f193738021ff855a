//! A git directory of its own for the fork of a worktree whose repository lies outside the tree.
//!
//! It has the worktree's `HEAD` and index, and in `common/` the repository's refs, configuration and
//! hooks. It borrows the objects, as `git clone --shared` does.

use std::fs;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sbx_store::content::{TreeEditor, blob, dir, path};
use sbx_store::objects::{Body, Content, Entry, Meta};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{IoContext, Result};

use crate::host::beneath;

const COMMON: &[u8] = b"common";
const COMMON_LINK: &[u8] = b"commondir";
const NOT_COPIED: [&[u8]; 7] =
    [b"objects", b"lfs", b"worktrees", b"modules", b"gitdir", COMMON_LINK, b"locked"];

fn target(link: &[u8]) -> Option<&[u8]> {
    link.strip_prefix(b"gitdir: ").map(<[u8]>::trim_ascii_end)
}

/// Whether the `.git` file at `at`, which holds `link`, leads out of a tree made in `home`.
pub(super) fn leads_out(home: &[u8], at: &[u8], link: &[u8]) -> bool {
    target(link).is_some_and(|target| match target.starts_with(b"/") {
        true => path::below(home, target).is_none(),
        false => path::normalize(&path::join(path::split(at).0, target)).is_err(),
    })
}

/// Whether `entry` is a git directory that [`copy`] made.
pub(super) fn is_private(objects: &dyn Objects, entry: &Entry) -> Result<bool> {
    let Some(git) = entry.dir().filter(|_| entry.name == ".git") else { return Ok(false) };
    Ok(dir::find(objects, git, COMMON_LINK)?.is_some()
        && dir::find(objects, git, COMMON)?.is_some())
}

/// A private form of the repository at `git`, which is an original's `.git`. `None` unless that
/// holds `link`, the bytes of `like`, or is private already: a commit alone opens no repository.
pub(super) fn copy(
    writer: &Writer,
    git: &Path,
    link: &[u8],
    like: &Entry,
) -> Result<Option<Entry>> {
    let mut copier = Copier { writer, editor: TreeEditor::new(writer, None)?, like: &like.meta };
    let resolved = |dir: &Path, target: &[u8]| dir.join(path::as_host(target)).canonicalize().ok();
    if [COMMON, COMMON_LINK].iter().all(|name| git.join(path::as_host(name)).exists()) {
        copier.dir(git, b"", &[])?;
    } else if git.is_file()
        && fs::read(git).is_ok_and(|there| there == link)
        && let Some(own) = git.parent().zip(target(link)).and_then(|(dir, to)| resolved(dir, to))
    {
        let common = fs::read(own.join(path::as_host(COMMON_LINK))).ok();
        let common = common.and_then(|to| resolved(&own, to.trim_ascii_end()));
        let common: PathBuf = common.unwrap_or_else(|| own.clone());
        copier.dir(&own, b"", &NOT_COPIED)?;
        copier.dir(&common, COMMON, &[&NOT_COPIED[..], &[b"index"]].concat())?;
        copier.file(COMMON_LINK, 0o644, b"common\n")?;
        for dir in ["common/objects", "common/objects/info"] {
            copier.editor.set_dir(dir.as_bytes(), copier.meta(0o755))?;
        }
        let objects = [common.as_os_str().as_bytes(), b"/objects\n"].concat();
        copier.file(b"common/objects/info/alternates", 0o644, &objects)?;
    } else {
        return Ok(None);
    }
    let tree = copier.editor.finish()?;
    Ok(Some(Entry { name: like.name.clone(), ..tree.root_entry() }))
}

struct Copier<'a> {
    writer: &'a Writer<'a>,
    editor: TreeEditor<'a>,
    like: &'a Meta,
}

impl Copier<'_> {
    fn meta(&self, mode: u32) -> Meta {
        Meta { mode, xattrs: Vec::new(), ..self.like.clone() }
    }

    fn file(&mut self, at: &[u8], mode: u32, bytes: &[u8]) -> Result<()> {
        let body = Body::File(Content::Blob(blob::write_bytes(self.writer, bytes)?));
        self.editor.set(at, self.meta(mode), body)
    }

    fn dir(&mut self, from: &Path, at: &[u8], left_out: &[&[u8]]) -> Result<()> {
        let open = beneath::open_reachable(self.writer.task(), from)?;
        self.editor.set_dir(at, self.meta(0o755))?;
        for entry in fs::read_dir(from).context("list", from)? {
            let entry = entry.context("list", from)?;
            let (name, source) = (entry.file_name(), entry.path());
            let (name, at) = (name.as_bytes(), path::join(at, name.as_bytes()));
            if left_out.contains(&name) || name.ends_with(b".lock") {
                continue;
            }
            // Git may be at work there, and what it has just removed is not needed.
            let Ok(stat) = entry.metadata() else { continue };
            if stat.is_dir() {
                self.dir(&source, &at, &[])?;
            } else if let Ok(target) = fs::read_link(&source) {
                let target = from.join(target).as_os_str().as_bytes().into();
                self.editor.set(&at, self.meta(0o777), Body::Symlink(target))?;
            } else if stat.is_file() {
                let mut bytes = Vec::new();
                let file = beneath::open_path(open.as_fd(), name);
                file.and_then(|mut file| file.read_to_end(&mut bytes)).context("read", &source)?;
                self.file(&at, stat.permissions().mode() & 0o777, &bytes)?;
            }
        }
        Ok(())
    }
}
