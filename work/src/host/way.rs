//! What stands in the way of rewriting a directory: the programs that use it, and mounts.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use sbx_store::content::diff::Change;
use sbx_store::content::path::{self, ancestors};
use sbx_store::objects::{Content, Entry};
use sbx_store::{ErrorKind, Fault, Result, Task};

use super::listing::Listing;
use super::stat::Stamp;
use super::{beneath, mounts};
use crate::generated::SQLITE_SUFFIXES;
use crate::processes::{self, Access, Files, InUse, Openers, Process};

/// Past this many files, one look at every process is quicker than asking about each file.
const MAX_PROBES: usize = 2000;

const POSTGRES_PID_FILE: &[u8] = b"postmaster.pid";

/// What a rewrite has to go around.
#[derive(Default)]
pub(crate) struct Way {
    /// Left as they are, with all beneath them.
    pub mounts: BTreeSet<BString>,
    /// The same, but neither tree's from now on.
    pub ignored: BTreeSet<BString>,
    /// Emptied but not removed, since a program stands in them or has its log there.
    pub kept_dirs: BTreeSet<BString>,
    /// Files that are open for appending, which are put back in place.
    pub logs: Vec<Change>,
    pub appenders: Vec<Process>,
}

#[derive(Debug, thiserror::Error)]
#[error("{dir:?} would have to become a file, but {reason}")]
struct MustStay {
    dir: BString,
    reason: String,
}

impl Fault for MustStay {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Refused
    }

    fn hint(&self) -> Option<String> {
        Some("nothing was changed; unmount or leave it, then run the command again".into())
    }
}

fn is_dir(entry: &Option<Entry>) -> bool {
    entry.as_ref().is_some_and(|entry| entry.dir().is_some())
}

fn content(entry: &Option<Entry>) -> Option<Content> {
    entry.as_ref()?.content()
}

/// The rewrite of the canonical `dir` by `changes`, which are sorted by path.
pub(crate) struct Rewrite<'a> {
    pub task: &'a Task,
    pub dir: &'a Path,
    pub changes: &'a [Change],
    /// Whether a file's being open shows on the file itself. Through an overlay it may not.
    pub can_probe: bool,
    /// The directory itself goes, so no program can keep a place in it.
    pub is_removal: bool,
}

impl Rewrite<'_> {
    /// Changes nothing, and refuses if the rewrite would go wrong or stop halfway.
    pub fn find_way(&self) -> Result<Way> {
        let mut way = Way::default();
        for point in mounts::points_beneath(self.dir)? {
            let point = point.strip_prefix(self.dir).unwrap_or(&point).as_os_str().as_bytes();
            self.keep(&mut way, path::split(point).0, || {
                format!("{:?} is a mount", point.as_bstr())
            })?;
            way.mounts.insert(point.into());
        }
        let is_ours = |change: &&Change| {
            !ancestors(&change.path).any(|above| way.mounts.contains(above.as_bstr()))
        };
        let changes: Vec<_> = self.changes.iter().filter(is_ours).collect();
        if changes.is_empty() {
            return Ok(way);
        }
        let root = beneath::open_reachable(self.task, self.dir)?;
        let mut refusals = self.data_directories(root.as_fd(), &changes);
        refusals.extend(self.open_files(root.as_fd(), &changes, &mut way)?);
        if let Some((path, _)) = refusals.first().cloned() {
            return Err(
                InUse::new(path, refusals.into_iter().filter_map(|it| it.1).collect()).into()
            );
        }
        let gone = changes.iter().filter(|it| is_dir(&it.old) && !is_dir(&it.new));
        let gone: Vec<_> = gone.map(|change| &change.path).collect();
        if !gone.is_empty() && !self.is_removal {
            for (process, dir) in processes::standing_in(&Files::under(self.dir, gone)) {
                self.keep(&mut way, dir, || format!("{process} stands in {dir:?}"))?;
                self.task.warn(format!("{dir:?} is kept, empty, since a process stands in it"));
            }
        }
        Ok(way)
    }

    fn change(&self, path: &[u8]) -> Option<&Change> {
        let at = self.changes.binary_search_by(|change| change.path.as_slice().cmp(path));
        at.ok().map(|at| &self.changes[at])
    }

    fn keep(&self, way: &mut Way, dir: &[u8], reason: impl Fn() -> String) -> Result<()> {
        for dir in ancestors(dir) {
            if self.change(dir).is_some_and(|change| change.new.is_some() && !is_dir(&change.new)) {
                return Err(MustStay { dir: dir.into(), reason: reason() }.into());
            }
            way.kept_dirs.insert(dir.into());
        }
        Ok(())
    }

    /// Sorts the open files into logs, which go into `way`, and refusals.
    fn open_files(
        &self,
        root: BorrowedFd,
        changes: &[&Change],
        way: &mut Way,
    ) -> Result<Vec<(BString, Option<Process>)>> {
        let mut replaced = BTreeSet::new();
        for Change { path, old, new, relinked } in changes {
            let is_replaced = *relinked || content(old) != content(new);
            replaced.extend(content(old).filter(|_| is_replaced).map(|_| path.clone()));
            let database = SQLITE_SUFFIXES.iter().find_map(|end| path.strip_suffix(end.as_bytes()));
            replaced.extend(database.filter(|_| is_replaced).map(BString::from));
        }
        let probe =
            |path: &BString, by| processes::is_open(beneath::open_path(root, path).ok()?, by);
        if self.can_probe && replaced.len() <= MAX_PROBES {
            replaced.retain(|path| probe(path, Openers::Any) != Some(false));
        }
        if replaced.is_empty() {
            return Ok(Vec::new());
        }
        let files = Files::under(self.dir, &replaced);
        let mut uses = files.uses(&processes::all());

        let is_log = |path: &BString| {
            self.change(path).filter(|it| {
                !self.is_removal && !it.relinked && (it.new.is_none() || content(&it.new).is_some())
            })
        };
        // A lock on a log is its appender's own business.
        let appending = uses.iter().filter(|it| it.access == Access::Appending);
        let appending: HashSet<_> = appending.map(|it| (it.path, it.process.clone())).collect();
        let locks = files.locks().into_iter();
        uses.extend(locks.filter(|it| !appending.contains(&(it.path, it.process.clone()))));
        let (mut refusals, mut written) = (Vec::new(), BTreeSet::new());
        for processes::Use { process, path, access } in uses {
            // An image is patched in place, under its readers.
            let is_image = self.change(path).is_some_and(|it| {
                matches!(
                    [content(&it.old), content(&it.new)],
                    [Some(Content::Image(_)), Some(Content::Image(_))]
                )
            });
            if access == Access::Reading && !is_image {
                continue;
            }
            let is_first = written.insert(path);
            match is_log(path).filter(|_| access == Access::Appending) {
                Some(log) => {
                    self.keep(way, path::split(path).0, || {
                        format!("{process} appends to {path:?}")
                    })?;
                    way.logs.extend(is_first.then(|| log.clone()));
                    way.appenders.push(process);
                }
                None => refusals.push((path.clone(), Some(process))),
            }
        }
        let is_unseen = |path: &&BString| {
            self.can_probe && !written.contains(path) && probe(path, Openers::Writers) == Some(true)
        };
        refusals.extend(replaced.iter().filter(is_unseen).map(|path| (path.clone(), None)));
        Ok(refusals)
    }

    /// A server that stands in a directory beside its pid file keeps its data there, and holds
    /// much of it in memory with no file open.
    fn data_directories(
        &self,
        root: BorrowedFd,
        changes: &[&Change],
    ) -> Vec<(BString, Option<Process>)> {
        let dirs: BTreeSet<_> =
            changes.iter().flat_map(|change| ancestors(path::split(&change.path).0)).collect();
        let mut servers = Vec::new();
        for dir in dirs {
            let Ok(open) = beneath::open_path(root, &path::join(dir, b".")) else { continue };
            let Ok(listing) = Listing::read(open.as_fd(), Stamp::UNTRUSTED) else { continue };
            // The project's own root is no data directory just for having a pid file.
            let is_pid_file = |name: &&[u8]| {
                *name == POSTGRES_PID_FILE || (!dir.is_empty() && name.ends_with(b".pid"))
            };
            for name in listing.names().into_iter().filter(is_pid_file) {
                let mut text = Vec::new();
                let file = beneath::open_path(open.as_fd(), name);
                let _ = file.and_then(|file| file.take(32).read_to_end(&mut text));
                let Some(pid) =
                    text.fields().next().and_then(|it| processes::parse_pid(it.to_str().ok()?))
                else {
                    continue;
                };
                let place = Files::under(self.dir, [&BString::from(dir)]);
                let standing = processes::standing_in(&place).into_iter().map(|it| it.0);
                let named = standing.filter(|process| process.is_known_as(pid));
                servers.extend(named.map(|server| (path::join(dir, name), Some(server))));
            }
        }
        servers
    }
}
