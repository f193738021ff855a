//! A git directory's refs: loose, packed or in tables.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use sbx_store::content::{dir, path, read};
use sbx_store::objects::{Entry, Tree};
use sbx_store::storage::Objects;
use sbx_store::{Error, Result};

use super::reftable::{self, Header, Records};
use crate::merge::graft;

const MAX_FILE_BYTES: usize = 256 << 20;

/// By full name, `HEAD` among them. A value is an id in hex, or `ref: NAME`.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Refs(pub BTreeMap<BString, BString>);

/// The bytes of a regular file; none for anything else.
pub(super) fn bytes_of(objects: &dyn Objects, entry: Option<&Entry>) -> Result<Vec<u8>> {
    let Some(content) = entry.and_then(Entry::content) else { return Ok(Vec::new()) };
    read::to_vec(objects, content, MAX_FILE_BYTES)?.ok_or_else(|| {
        Error::limit(
            "the size in bytes of a git directory's list of refs or objects",
            MAX_FILE_BYTES,
        )
    })
}

pub(super) fn is_id(value: &[u8]) -> bool {
    matches!(value.len(), 40 | 64) && value.iter().all(u8::is_ascii_hexdigit)
}

/// The id and the name on a line of `packed-refs`.
fn packed_line(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (id, name) = line.trim_ascii_end().split_once_str(" ")?;
    let is_plain =
        name.starts_with(b"refs/") && path::normalize(name).is_ok_and(|plain| plain == name);
    (is_id(id) && is_plain).then_some((id, name))
}

/// `packed-refs` with only the refs that `keeps` accepts.
pub(super) fn filter_packed(packed: &[u8], keeps: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let mut kept = true;
    let lines = packed.lines_with_terminator().filter(|line| {
        // A line with a caret belongs to the tag before it.
        if !line.starts_with(b"^") {
            kept = packed_line(line).is_none_or(|(_, name)| keeps(name));
        }
        kept
    });
    lines.collect::<Vec<_>>().concat()
}

/// The tables of a git directory in the `reftable` format.
pub(super) struct Stack {
    list: Vec<u8>,
    newest: Header,
    records: Records,
}

impl Stack {
    /// `None` if there is none, or it cannot be read.
    pub fn read(objects: &dyn Objects, git: &Tree) -> Result<Option<Self>> {
        let file = |name: &[u8]| {
            bytes_of(objects, dir::lookup(objects, git, &path::join(b"reftable", name))?.as_ref())
        };
        let (list, mut records, mut newest) = (file(b"tables.list")?, Records::new(), None);
        for name in list.lines().filter(|name| !name.is_empty()) {
            newest = reftable::read(&file(name)?, &mut records);
            if newest.is_none() {
                break;
            }
        }
        Ok(newest.map(|newest| Self { list, newest, records }))
    }

    /// The files to write, by name, to make these changes.
    pub fn with(&self, changes: &Records) -> Result<Vec<(String, Vec<u8>)>> {
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        let table = reftable::write(self.newest, changes);
        let table = table.ok_or_else(|| {
            Error::limit("the size in bytes of a git directory's changed refs", 1 << 24)
        })?;
        let list = [self.list.trim_ascii_end(), b"\n", table.0.as_bytes(), b"\n"].concat();
        Ok(vec![table, ("tables.list".into(), list)])
    }
}

impl Refs {
    /// `None` if they are in tables that cannot be read.
    pub fn read(objects: &dyn Objects, git: &Tree) -> Result<Option<Self>> {
        if dir::find(objects, git.root, b"reftable")?.is_none() {
            return Self::read_files(objects, git).map(Some);
        }
        Ok(Stack::read(objects, git)?.map(|stack| {
            let records = stack
                .records
                .into_iter()
                .filter(|(name, _)| name == "HEAD" || name.starts_with(b"refs/"));
            Self(records.filter_map(|(name, value)| Some((name, value?))).collect())
        }))
    }

    fn read_files(objects: &dyn Objects, git: &Tree) -> Result<Self> {
        let find = |name: &[u8]| dir::find(objects, git.root, name);
        let packed = bytes_of(objects, find(b"packed-refs")?.as_ref())?;
        let mut refs: BTreeMap<BString, BString> = packed
            .lines()
            .filter_map(packed_line)
            .map(|(id, name)| (name.into(), id.into()))
            .collect();
        let mut pending: Vec<(BString, Entry)> = [find(b"HEAD")?, find(b"refs")?]
            .into_iter()
            .flatten()
            .map(|entry| (entry.name.clone(), entry))
            .collect();
        while let Some((name, entry)) = pending.pop() {
            path::check_depth(path::names(&name).count())?;
            pending.extend(
                dir::load(objects, entry.dir())?
                    .into_iter()
                    .map(|inner| (path::join(&name, &inner.name), inner)),
            );
            let bytes = bytes_of(objects, Some(&entry))?;
            let value = bytes.trim_ascii();
            if (is_id(value) || value.starts_with(b"ref: ")) && !name.ends_with(b".lock") {
                refs.insert(name, value.into());
            }
        }
        Ok(Self(refs))
    }

    pub fn get(&self, name: &[u8]) -> Option<&BString> {
        self.0.get(name.as_bstr())
    }

    /// The branch that is checked out.
    pub fn branch(&self) -> Option<&[u8]> {
        self.get(b"HEAD")?.strip_prefix(b"ref: ")
    }

    /// What is checked out: `HEAD`, and where its branch is.
    pub fn position(&self) -> [Option<&BString>; 2] {
        [self.get(b"HEAD"), self.branch().and_then(|branch| self.get(branch))]
    }

    /// Whether both use the same hash function, as far as can be told.
    pub fn has_ids_like(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|refs| refs.0.values().find(|value| is_id(value)));
        ours.zip(theirs).is_none_or(|(ours, theirs)| ours.len() == theirs.len())
    }

    /// Git cannot have both `a` and `a/b`.
    pub fn clashes_with(&self, name: &[u8]) -> bool {
        let inside = BString::from([name, b"/"].concat());
        graft::parents(name).any(|parent| self.get(parent).is_some())
            || self
                .0
                .range(inside.clone()..)
                .next()
                .is_some_and(|(other, _)| other.starts_with(&inside))
    }

    /// Keeps `id`, which lost the name `name`, under a name of its own.
    pub fn keep_aside(&mut self, name: &[u8], id: &BString) -> BString {
        let (kind, stem): (&[u8], _) = match name.strip_prefix(b"refs/heads/") {
            Some(branch) => (b"refs/heads/", branch),
            None if name.ends_with(b"HEAD") => (b"refs/heads/", name),
            None => (b"refs/", name.strip_prefix(b"refs/").unwrap_or(name)),
        };
        let first = [kind, b"sbx/", &stem[..stem.len().min(200)], b"-", &id[..8]].concat();
        let fallbacks = (1..).map(|number| format!("refs/sbx-{id}-{number}").into_bytes());
        let is_free = |name: &Vec<u8>| {
            !self.clashes_with(name) && self.get(name).is_none_or(|other| other == id)
        };
        let aside = BString::from(
            std::iter::once(first).chain(fallbacks).find(is_free).unwrap_or_default(),
        );
        self.0.insert(aside.clone(), id.clone());
        aside
    }
}
