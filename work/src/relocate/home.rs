//! What a commit records of its home: the path, and the directories whose entries have a role.
//! With those, a fork reads nothing else of the tree.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice, ByteVec};
use sbx_store::content::{TreeEditor, dir, path, read};
use sbx_store::objects::{Commit, DirId, Entry, Tree};
use sbx_store::storage::{Objects, Writer};
use sbx_store::{Result, parallel, unless_lost};

use super::cargo;
use super::rewrite::Move;
use super::role::{self, Role};

/// In a commit's metadata. The first line is the path, and each other a directory, or `*` for all.
pub const HOME_KEY: &str = "sbx.home";
/// Every commit repeats the list, so a longer one is given up.
const MAX_SITES_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home {
    pub(crate) dir: BString,
    /// `None` if any directory may be one.
    sites: Option<BTreeSet<BString>>,
}

pub(super) type Bound = (BString, Entry, Role);
/// Takes a path and its two entries, and says whether to go on below it.
type Visit<'a> = &'a mut (dyn FnMut(&[u8], Option<&Entry>, Option<&Entry>) -> Result<bool> + Send);

/// Visits the entries that differ, in the directories that `new` has.
pub(super) fn differences(
    objects: &dyn Objects,
    old: Option<&Tree>,
    new: &Tree,
    visit: Visit,
) -> Result<()> {
    fn walk(
        objects: &dyn Objects,
        at: &[u8],
        (old, new): (Option<DirId>, DirId),
        depth: usize,
        visit: Visit,
    ) -> Result<()> {
        if old == Some(new) {
            return Ok(());
        }
        path::check_depth(depth)?;
        let old = unless_lost(dir::load(objects, old), true)?.unwrap_or_default();
        let new = dir::load(objects, new)?;
        for (old, new) in dir::pair(&old, &new).filter(|(old, new)| old != new) {
            let Some(entry) = new.or(old) else { continue };
            let at = path::join(at, &entry.name);
            if visit(&at, old, new)?
                && let Some(inner) = new.and_then(Entry::dir)
            {
                walk(objects, &at, (old.and_then(Entry::dir), inner), depth + 1, visit)?;
            }
        }
        Ok(())
    }
    parallel::run(|| walk(objects, b"", (old.map(|old| old.root), new.root), 0, visit))
}

impl Home {
    pub(crate) fn of(commit: &Commit) -> Option<Self> {
        let mut lines = commit.metadata.get(HOME_KEY)?.lines().map(Vec::unescape_bytes);
        let dir = lines.next().filter(|dir| dir.len() > 1 && dir.starts_with(b"/"))?.into();
        let site = |line: Vec<u8>| path::normalize(line.strip_prefix(b"/")?).ok();
        Some(Self { dir, sites: lines.map(site).collect() })
    }

    /// For a commit that records none.
    pub(super) fn assumed(dir: &[u8]) -> Self {
        Self { dir: dir.into(), sites: None }
    }

    /// For a commit that records none, and in which nothing can name `dir`.
    pub(super) fn unnamed(dir: &[u8]) -> Self {
        Self { dir: dir.into(), sites: Some(BTreeSet::new()) }
    }

    fn encode(&self) -> String {
        let line = |site: &BString| format!("\n/{}", site.escape_bytes());
        let sites = self.sites.as_ref().map(|sites| sites.iter().map(line).collect::<String>());
        let sites = sites.filter(|sites| sites.len() <= MAX_SITES_BYTES);
        format!("{}{}", self.dir.escape_bytes(), sites.as_deref().unwrap_or("\n*"))
    }

    /// The entries of `tree` that have a role, but for bytecode. Those that `known` has too may
    /// be left out.
    pub(super) fn bound(
        &self,
        objects: &dyn Objects,
        known: Option<&Tree>,
        tree: &Tree,
    ) -> Result<Vec<Bound>> {
        let mut bound = Vec::new();
        let mut consider = |at: &[u8], entry: &Entry| {
            let role = role::of(objects, tree, &self.dir, at, entry)?;
            let role = role.filter(|role| *role != Role::Bytecode);
            bound.extend(role.map(|role| (at.into(), entry.clone(), role)));
            Ok(true)
        };
        for site in self.sites.iter().flatten() {
            let found = dir::lookup(objects, tree, site)?.and_then(|site| site.dir());
            for entry in dir::load(objects, found)? {
                consider(&path::join(site, &entry.name), &entry)?;
            }
        }
        if self.sites.is_none() {
            differences(objects, known, tree, &mut |at, _, new| {
                new.map_or(Ok(false), |new| consider(at, new))
            })?;
        }
        Ok(bound)
    }
}

/// Puts the home of a new commit into its `metadata`: that of its capture, or else of its parents.
pub(crate) fn record_home(
    writer: &Writer,
    captured: Option<&Home>,
    parents: &[Commit],
    tree: &Tree,
    metadata: &mut BTreeMap<String, String>,
) -> Result<()> {
    metadata.remove(HOME_KEY);
    let mut known = parents.iter().filter_map(|parent| Some((Home::of(parent)?, &parent.tree)));
    let known = known.find(|(home, _)| captured.is_none_or(|captured| captured.dir == home.dir));
    let (mut home, old) = match (known, captured) {
        (Some((home, old)), _) => (home, Some(old)),
        (None, Some(home)) => {
            let old = parents.first().filter(|_| home.sites.is_some());
            (Home::unnamed(&home.dir), old.map(|old| &old.tree))
        }
        (None, None) => return Ok(()),
    };
    if let Some(sites) = &mut home.sites {
        let mut cargos = Vec::new();
        let walked = differences(writer, old, tree, &mut |at, old, new| {
            if old.and_then(Entry::dir).is_some() && new.and_then(Entry::dir).is_none() {
                sites.retain(|site| path::below(at, site).is_none());
            }
            match new.map_or(Ok(None), |new| role::of(writer, tree, &home.dir, at, new))? {
                None | Some(Role::Bytecode) => {}
                Some(role @ (Role::BuildRecord | Role::ScriptOutput)) => {
                    cargos.push((BString::from(at), role));
                }
                Some(_) => drop(sites.insert(path::split(at).0.into())),
            }
            Ok(true)
        });
        // Every crate has these, and only their text tells the few that matter.
        if !cargos.is_empty() {
            writer.flush()?;
        }
        for (at, role) in cargos {
            let matters = match role {
                Role::BuildRecord => cargo::compiled_in(writer, tree, &at)?.is_some(),
                _ => cargo::names_sources(writer, tree, &home.dir, &at)?,
            };
            sites.extend(matters.then(|| path::split(&at).0.into()));
        }
        if unless_lost(walked, true)?.is_none() {
            home.sites = None;
        }
    }
    metadata.insert(HOME_KEY.into(), home.encode());
    Ok(())
}

/// The tree of `commit` as it would be had it been made in `dir`.
pub(crate) fn rehome(writer: &Writer, commit: &Commit, dir: &[u8]) -> Result<Tree> {
    let Some(home) = Home::of(commit).filter(|home| home.dir != dir) else {
        return Ok(commit.tree.clone());
    };
    let mut editor = TreeEditor::new(writer, Some(&commit.tree))?;
    for (at, entry, role) in home.bound(writer, None, &commit.tree)? {
        let read = |content| read::to_vec(writer, content, role::MAX_BYTES);
        let body = Move { from: &home.dir, to: dir }.body(writer, &entry, role, read)?;
        editor.set(&at, entry.meta, body)?;
    }
    editor.finish()
}
