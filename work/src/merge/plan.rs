//! From commits to a merged tree. Nothing here moves a ref or touches a file.

use std::collections::HashSet;

use bstr::BString;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::{dir, path};
use sbx_store::history::Held;
use sbx_store::objects::{CommitId, Entry, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result, Store};
use serde::{Deserialize, Serialize};

use super::choices::Chooser;
use super::databases::with_journals;
use super::graft::{self, Grafter};
use super::ignored::Ignored;
use super::machine::{self, Machine};
use super::text::Markers;
use super::tree::{Merger, Report};
use super::{Choices, MergeError, Three, bases, links};
use crate::capture::Captured;
use crate::ext4::Excerpt;
use crate::relocate::{Home, rehome};
use crate::verbs::FORKED_WORK;

/// Past this many merges of bases, the newest base stands for the rest.
const MAX_BASE_MERGES: usize = 200;

/// What to merge into ours.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Recipe {
    /// Several for a criss-cross history, none for an unrelated one.
    pub bases: Vec<CommitId>,
    /// `None` for an empty tree, when a first commit is reverted.
    pub theirs: Option<CommitId>,
    /// What markers call theirs.
    pub label: String,
    /// Empty for the whole tree.
    pub paths: Vec<BString>,
}

pub(super) struct Plan {
    pub merged: Captured,
    pub report: Report,
}

pub(super) struct Planner<'a> {
    store: &'a Store,
    writer: &'a Writer<'a>,
    /// Every commit that a result may take objects from.
    held: Vec<Held>,
    base_merges: usize,
    /// That of ours. The other commits are made to name it too.
    home: Option<Home>,
    /// Stands for each commit's machine, when the files of a guest are merged.
    pub excerpt: Option<&'a Excerpt<'a>>,
}

pub(super) fn contents(commit: &Held) -> Captured {
    Captured { machine: commit.machine.clone(), ..commit.tree.clone().into() }
}

impl<'a> Planner<'a> {
    pub fn new(store: &'a Store, writer: &'a Writer<'a>) -> Self {
        Self { store, writer, held: Vec::new(), base_merges: 0, home: None, excerpt: None }
    }

    pub fn plan(&mut self, ours: CommitId, recipe: &Recipe, choices: &Choices) -> Result<Plan> {
        let chooser = Chooser::new(choices)?;
        self.home = Home::of(&self.store.read_commit(ours)?);
        let (tips, ours) = (recipe.theirs.map(|theirs| [ours, theirs]), self.load(ours)?);
        let mut base = self.base(&recipe.bases, &ours)?;
        if let (&[id], Some(tips)) = (recipe.bases.as_slice(), tips) {
            base.tree = self.with_forked_work(id, base.tree, tips)?;
        }
        let mut theirs = self.base(recipe.theirs.as_slice(), &ours)?;
        if !recipe.paths.is_empty() {
            theirs = self.narrowed([&base, &ours, &theirs], &recipe.paths)?;
        }
        let mut merger = Merger::new(self.writer, Some(&chooser), Markers::new(&recipe.label));
        merger.ignored = Some(Ignored::new(self.writer, [&ours.tree, &theirs.tree], recipe.theirs));
        let mut plan = merger.merge([&base, &ours, &theirs])?;
        plan.report.open.sort_by(|a, b| a.path.cmp(&b.path));
        plan.report.settled.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(plan)
    }

    /// Fails if `result` took data by id that a purge or a repair has removed.
    pub fn check(&self, result: &Held) -> Result<()> {
        for commit in &self.held {
            if !self.store.is_reusable(commit)? {
                return self
                    .store
                    .is_reusable(result)?
                    .then_some(())
                    .ok_or(MergeError::LacksData.into());
            }
        }
        Ok(())
    }

    pub fn load(&mut self, id: CommitId) -> Result<Captured> {
        let commit = self.store.hold(id)?;
        self.held.push(commit.clone());
        if let Some(excerpt) = self.excerpt {
            return excerpt.take_from(&commit.tree).map(Captured::from);
        }
        let Some(home) = &self.home else { return Ok(contents(&commit)) };
        Ok(Captured { tree: rehome(self.writer, &commit, &home.dir)?, ..contents(&commit) })
    }

    /// The one tree that stands for `bases`: their own merge, or with none an empty one.
    fn base(&mut self, bases: &[CommitId], ours: &Captured) -> Result<Captured> {
        let Some(newest) = bases.first() else {
            return Ok(graft::tree_of(&ours.tree.meta, dir::write(self.writer, &[], None)?).into());
        };
        let mut merged = self.load(*newest)?;
        for (count, next) in bases.iter().enumerate().skip(1) {
            if self.base_merges == MAX_BASE_MERGES {
                self.writer
                    .task()
                    .warn("the histories cross too often to merge all their common ancestors");
                break;
            }
            self.base_merges += 1;
            let markers = Markers { width: 8 + self.base_merges, theirs: "base" };
            let older = bases::find(self.store, self.writer.task(), &bases[..count], *next)?;
            let (base, next) = (self.base(&older, ours)?, self.load(*next)?);
            merged = Merger::new(self.writer, None, markers).merge([&base, &merged, &next])?.merged;
        }
        Ok(merged)
    }

    /// A fork of unsaved work starts at a commit that its source never has. What the source went on
    /// to commit just so, both had in common, and the fork may since have changed it back.
    fn with_forked_work(&mut self, id: CommitId, base: Tree, tips: [CommitId; 2]) -> Result<Tree> {
        let [one, other] = tips.map(|tip| bases::step_towards(self.store, id, tip));
        let Some((one, other)) = one?.zip(other?) else { return Ok(base) };
        let firsts = self.store.contents(one)?.zip(self.store.contents(other)?);
        if firsts.is_none_or(|(a, b)| a.message != FORKED_WORK && b.message != FORKED_WORK) {
            return Ok(base);
        }
        let (one, other) = (self.load(one)?.tree, self.load(other)?.tree);
        let mut grafter = Grafter::new(self.writer, &base)?;
        let mut taken = HashSet::<BString>::new();
        for Change { path, new, .. } in diff::trees(self.writer, Some(&base), &one, &[])? {
            self.writer.task().check()?;
            if path.is_empty() || path::ancestors(&path).any(|above| taken.contains(above)) {
                continue;
            }
            let twin = dir::lookup(self.writer, &other, &path)?;
            let contents = [&new, &twin].map(|entry| entry.as_ref().and_then(Entry::dir));
            if diff::alike(new.as_ref(), twin.as_ref())
                && contents[0] == contents[1]
                && graft::obstacle(self.writer, &base, &path)?.is_none()
            {
                grafter.put(&path, new.as_ref(), &[&one])?;
                taken.insert(path);
            }
        }
        Ok(Tree { root: grafter.finish()?.root, ..base })
    }

    /// Theirs as it would be had it changed only `paths`. A machine or a git directory is never split.
    fn narrowed(&self, sides: Three<&Captured>, paths: &[BString]) -> Result<Captured> {
        let [base, _, theirs] = sides;
        let has_machine =
            super::try_each(sides, |side| Ok(Machine::of(self.writer, &side.tree)?.exists()))?
                .contains(&true);
        let (mut taken, mut machine) = (Vec::<BString>::new(), &base.machine);
        for path in paths {
            if super::try_each(sides, |side| dir::lookup(self.writer, &side.tree, path))?
                .iter()
                .all(Option::is_none)
            {
                return Err(Error::not_found("path", path));
            } else if has_machine && machine::is_part(path) {
                taken.extend(machine::PARTS.map(BString::from));
                machine = &theirs.machine;
            } else {
                let git = graft::parents(path).find(|dir| path::split(dir).1 == b".git");
                taken.push(git.unwrap_or(path).into());
            }
        }
        let taken = with_journals(self.writer, &taken, &theirs.tree, &base.tree)?;
        let mut grafter = Grafter::new(self.writer, &base.tree)?;
        taken.iter().try_for_each(|path| grafter.copy(path, &theirs.tree))?;
        let tree = links::take(self.writer, &base.tree, &theirs.tree, &taken, grafter.finish()?)?;
        Ok(Captured { machine: machine.clone(), ..tree.into() })
    }
}

impl Merger<'_> {
    fn merge(mut self, sides: Three<&Captured>) -> Result<Plan> {
        let mut trees = sides.map(|side| graft::tree_of(&side.tree.meta, side.tree.root));
        let machine = self.machine(sides, &mut trees)?;
        let trees = self.follow_moved_dirs(trees)?;
        let roots = self.follow_renames(trees)?.each_ref().map(Tree::root_entry);
        let root = self.entry(b"", roots.each_ref().map(Some), 0)?;
        let tree = root.and_then(|root| Some(graft::tree_of(&root.meta, root.dir()?)));
        let tree =
            tree.ok_or_else(|| Error::invalid("resolution", "/", "the root stays a directory"))?;
        let tree = links::merge(self.writer, sides.map(|side| &side.tree), tree)?;
        self.report.notes.extend(self.ignored.iter().flat_map(Ignored::notes));
        Ok(Plan { merged: Captured { machine, ..tree.into() }, report: self.report })
    }
}
