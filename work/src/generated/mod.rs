//! Which paths of a tree a program made: those that `.gitignore` covers and git does not track,
//! less what looks like data that nothing could make again.

mod git_index;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use bstr::{BString, ByteSlice};
use parking_lot::Mutex;
use sbx_store::content::diff::Change;
use sbx_store::content::{IgnoreFile, dir, path, read};
use sbx_store::objects::{DirId, Entry, Tree};
use sbx_store::storage::Objects;
use sbx_store::{Result, Task, unless_lost};

use crate::host::beneath;

const MAX_INDEX_BYTES: usize = 1 << 30;

const OUTPUT_DIRS: &str = "__pycache__ build dist target out obj htmlcov .next .gradle .tox";
const OUTPUT_EXTENSIONS: &str = "o a so d obj pyc pyo class rlib gcda gcno tsbuildinfo coverage";
const DATA_EXTENSIONS: &str = "env envrc db sqlite sqlite3 duckdb rdb aof pem key tfstate";
/// The files that SQLite keeps beside a database.
pub(crate) const SQLITE_SUFFIXES: [&str; 3] = ["-wal", "-journal", "-shm"];

/// What shows a directory to be a database: of PostgreSQL, LevelDB or RocksDB, MySQL, and MongoDB.
/// The first of each is a file.
pub(crate) const DATABASE_MARKS: [&[&str]; 4] =
    [&["PG_VERSION", "global"], &["CURRENT", "LOCK"], &["ibdata1"], &["WiredTiger"]];

/// What made a path, as far as names tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Made {
    /// A compiler or a tool's cache.
    Output,
    /// A package manager.
    Installed,
    Unknown,
}

/// Answers for one tree, and reads only the directories that it is asked about.
pub struct Generated<'a> {
    objects: &'a dyn Objects,
    root: DirId,
    /// Where the tree's files lie, when they are not all in the store.
    live: Option<OwnedFd>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    dirs: Vec<Dir>,
    by_path: HashMap<BString, usize>,
    /// By the position in `dirs` of the repository's top.
    tracked: HashMap<usize, HashSet<BString>>,
}

struct Dir {
    path: BString,
    id: Option<DirId>,
    /// The nearest directory above that has rules, within the same repository.
    ruled_by: Option<usize>,
    repository: usize,
    rules: Option<IgnoreFile>,
    is_ignored: bool,
    holds: Holds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    Anything,
    /// Output by its name, though someone may have put a database there.
    Build,
    Only(Made),
    /// A database's own directory, or git's.
    Data,
}

fn is_among(list: &str, word: &[u8]) -> bool {
    list.split(' ').any(|known| known.as_bytes().eq_ignore_ascii_case(word))
}

pub(crate) fn is_database(entries: &[Entry]) -> bool {
    let find = |name: &&str| dir::named(entries, name.as_bytes());
    DATABASE_MARKS.iter().any(|marks| {
        find(&marks[0]).is_some_and(|first| first.dir().is_none())
            && marks.iter().all(|it| find(it).is_some())
    })
}

/// The database that `path` is a journal of, or else `path`.
pub(crate) fn without_sqlite_suffix(path: &[u8]) -> &[u8] {
    SQLITE_SUFFIXES.iter().find_map(|suffix| path.strip_suffix(suffix.as_bytes())).unwrap_or(path)
}

fn extension(name: &[u8]) -> &[u8] {
    without_sqlite_suffix(name).rsplit_once_str(".").map_or(&b""[..], |(_, last)| last)
}

/// Whether a file called `name` holds what nothing could make again.
pub(crate) fn is_data(name: &[u8]) -> bool {
    is_among(DATA_EXTENSIONS, extension(name)) || name.starts_with(b".env.")
}

/// What a file called `name` is in a directory that `holds` this. `None` for data.
fn made(holds: Holds, name: &[u8]) -> Option<Made> {
    match holds {
        Holds::Data => None,
        _ if is_among(OUTPUT_EXTENSIONS, extension(name))
            && holds != Holds::Only(Made::Installed) =>
        {
            Some(Made::Output)
        }
        Holds::Only(made) => Some(made),
        _ if is_data(name) => None,
        Holds::Build => Some(Made::Output),
        Holds::Anything => Some(Made::Unknown),
    }
}

impl<'a> Generated<'a> {
    pub fn new(objects: &'a dyn Objects, tree: &Tree) -> Self {
        Self { objects, root: tree.root, live: None, seen: Mutex::default() }
    }

    /// For a tree that was just scanned in `dir`, and not stored.
    pub(crate) fn reading(self, task: &Task, dir: &Path) -> Self {
        Self { live: beneath::open_reachable(task, dir).ok(), ..self }
    }

    pub fn covers(&self, at: &[u8], is_dir: bool) -> Result<bool> {
        self.kind(at, is_dir).map(|made| made.is_some())
    }

    /// `None` for sources and data.
    pub fn kind(&self, at: &[u8], is_dir: bool) -> Result<Option<Made>> {
        let seen = &mut *self.seen.lock();
        let (parent, name) = path::split(at);
        let within = self.enter(seen, if is_dir { at } else { parent })?;
        let dir = &seen.dirs[within];
        if !dir.is_ignored && (is_dir || !seen.excludes(within, at, false)) {
            return Ok(None);
        }
        let (made, repository) = (made(dir.holds, if is_dir { b"" } else { name }), dir.repository);
        let top = &seen.dirs[repository];
        if made.is_some() && !seen.tracked.contains_key(&repository) {
            let git = self.find(top.id, b".git")?.and_then(|git| git.dir());
            let index = self.file(git, &path::join(&top.path, b".git/index"), MAX_INDEX_BYTES)?;
            seen.tracked.insert(repository, git_index::paths(&index.unwrap_or_default()));
        }
        let inside = path::below(&top.path, at).unwrap_or(at).as_bstr();
        Ok(made.filter(|_| !seen.tracked[&repository].contains(inside)))
    }

    /// The position of the directory `at`, which the tree need not have.
    fn enter(&self, seen: &mut Seen, at: &[u8]) -> Result<usize> {
        let mut missing = Vec::new();
        let mut next = Some(at);
        while let Some(at) = next.filter(|at| !seen.by_path.contains_key(at.as_bstr())) {
            missing.push(at);
            next = (!at.is_empty()).then(|| path::split(at).0);
        }
        let mut position = next.map(|at| seen.by_path[at.as_bstr()]);
        for at in missing.into_iter().rev() {
            let dir = self.describe(seen, position, at)?;
            position = Some(seen.dirs.len());
            seen.by_path.insert(at.into(), seen.dirs.len());
            seen.dirs.push(dir);
        }
        Ok(position.unwrap_or_default())
    }

    fn describe(&self, seen: &Seen, parent: Option<usize>, at: &[u8]) -> Result<Dir> {
        let (name, outer) = (path::split(at).1, parent.map(|parent| &seen.dirs[parent]));
        let id = match outer {
            Some(outer) => self.find(outer.id, name)?.and_then(|entry| entry.dir()),
            None => Some(self.root),
        };
        let entries = unless_lost(dir::load(self.objects, id), true)?.unwrap_or_default();
        let has = |name: &str| dir::named(&entries, name.as_bytes()).is_some();
        // A repository inside another has rules of its own, even where the outer one ignores it.
        let outer = parent.zip(outer).filter(|_| !has(".git"));
        let holds = match outer.map_or(Holds::Anything, |(_, outer)| outer.holds) {
            Holds::Data => Holds::Data,
            _ if name == b".git" || has("PG_VERSION") || is_database(&entries) => Holds::Data,
            _ if name == b"node_modules" || has("pyvenv.cfg") => Holds::Only(Made::Installed),
            _ if name == b"__pycache__" => Holds::Only(Made::Output),
            Holds::Only(made) => Holds::Only(made),
            _ if has("CACHEDIR.TAG") => Holds::Only(Made::Output),
            _ if is_among(OUTPUT_DIRS, name) => Holds::Build,
            inherited => inherited,
        };
        let is_ignored = outer
            .is_some_and(|(parent, outer)| outer.is_ignored || seen.excludes(parent, at, true));
        let rules = match has(".gitignore") && !is_ignored {
            true => self.file(id, &path::join(at, b".gitignore"), IgnoreFile::MAX_BYTES)?,
            false => None,
        };
        Ok(Dir {
            path: at.into(),
            id,
            ruled_by: outer
                .and_then(|(at, outer)| outer.rules.as_ref().map(|_| at).or(outer.ruled_by)),
            repository: outer.map_or(seen.dirs.len(), |(_, outer)| outer.repository),
            rules: rules.map(|rules| IgnoreFile::parse(&rules)),
            is_ignored,
            holds,
        })
    }

    fn find(&self, dir: Option<DirId>, name: &[u8]) -> Result<Option<Entry>> {
        let found = dir.map_or(Ok(None), |dir| dir::find(self.objects, dir, name));
        unless_lost(found, true).map(Option::flatten)
    }

    /// The bytes of the regular file `at`, which is in `dir`.
    fn file(&self, dir: Option<DirId>, at: &[u8], limit: usize) -> Result<Option<Vec<u8>>> {
        let content = self.find(dir, path::split(at).1)?.and_then(|entry| entry.content());
        let Some(content) = content.filter(|content| content.size() <= limit as u64) else {
            return Ok(None);
        };
        let live = |root: BorrowedFd| {
            let mut bytes = Vec::new();
            beneath::open_path(root, at).ok()?.take(limit as u64).read_to_end(&mut bytes).ok()?;
            Some(bytes)
        };
        match self.live.as_ref().and_then(|root| live(root.as_fd())) {
            Some(bytes) => Ok(Some(bytes)),
            None => {
                unless_lost(read::to_vec(self.objects, content, limit), true).map(Option::flatten)
            }
        }
    }
}

impl Seen {
    /// Whether the nearest rule for `at`, which is in the directory at `within`, ignores it.
    fn excludes(&self, within: usize, at: &[u8], is_dir: bool) -> bool {
        let dirs = std::iter::successors(Some(within), |dir| self.dirs[*dir].ruled_by);
        let verdict = |dir: &Dir| dir.rules.as_ref()?.verdict(path::below(&dir.path, at)?, is_dir);
        dirs.map(|dir| &self.dirs[dir]).find_map(verdict).unwrap_or(false)
    }
}

/// Whether `change` concerns a generated path: of `new`, or of `old` if it is a deletion.
pub fn is_generated(old: Option<&Generated>, new: &Generated, change: &Change) -> Result<bool> {
    match (&change.new, &change.old, old) {
        (Some(entry), ..) => new.covers(&change.path, entry.dir().is_some()),
        (None, Some(entry), Some(old)) => old.covers(&change.path, entry.dir().is_some()),
        _ => Ok(false),
    }
}
