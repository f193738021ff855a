//! Following renames. Before the walk, a file that one side renamed and the other changed is moved
//! in all three trees, so that the walk meets its versions under one name.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bstr::{BString, ByteSlice};
use sbx_store::Result;
use sbx_store::content::diff::{self, alike};
use sbx_store::content::patch::MAX_TEXT_BYTES;
use sbx_store::content::{dir, path, read};
use sbx_store::objects::{Content, Entry, Tree};
use sbx_store::storage::Writer;

use super::graft::{self, Grafter};
use super::tree::{Merger, Sides, by_name};
use super::{Conflict, ConflictKind, Resolution, Side, Three, Version, git, try_each};
use crate::generated::{Generated, is_generated};

/// Two files are one if they share this much of the larger, as in git.
const MIN_PERCENT: u64 = 50;
const MAX_PIECE_BYTES: usize = 64;
const CANDIDATES_PER_FILE: usize = 4;
/// Bytes read and pieces compared in the search for files that were renamed and edited.
const SEARCH_BUDGET: u64 = 256 << 20;

/// Files of the base that one side no longer has and the other has changed or lacks too.
type Contested = BTreeMap<BString, Three<Option<Entry>>>;

fn content_of(entry: &Entry) -> Option<Content> {
    entry.content().filter(|content| matches!(content, Content::Blob(blob) if blob.len > 0))
}

impl Merger<'_> {
    pub(super) fn follow_renames(&mut self, trees: Three<Tree>) -> Result<Three<Tree>> {
        let mut contested = Contested::new();
        let roots = trees.each_ref().map(Tree::root_entry);
        self.find_contested(b"", roots.each_ref().map(Some), 0, &mut contested)?;
        let [mut ours, mut theirs] = [HashMap::new(), HashMap::new()];
        for (renames, side) in [(&mut ours, 1), (&mut theirs, 2)] {
            if contested.values().any(|sides| sides[side].is_none()) {
                let is_gone =
                    |path: &[u8]| contested.get(path).is_some_and(|sides| sides[side].is_none());
                *renames = detect(self.writer, &trees[0], &trees[side], &is_gone)?;
            }
        }
        if ours.is_empty() && theirs.is_empty() {
            return Ok(trees);
        }
        let mut grafters = try_each(trees.each_ref(), |tree| Grafter::new(self.writer, tree))?;
        let mut claimed = HashSet::new();
        for (path, [base, our_entry, their_entry]) in contested {
            let stayed =
                |entry: Option<Entry>| entry.map(|entry| Version { path: path.clone(), entry });
            let renamed = [ours.remove(&path), theirs.remove(&path)];
            if renamed.iter().all(Option::is_none) {
                continue;
            }
            let [our_new, their_new] = renamed;
            let versions =
                [stayed(base), our_new.or(stayed(our_entry)), their_new.or(stayed(their_entry))];
            let Some(home) = self.new_home(&path, &versions, &mut grafters)? else { continue };
            if self.is_vacant(&home, &versions, &trees)? && claimed.insert(home.clone()) {
                for (grafter, version) in grafters.iter_mut().zip(&versions) {
                    if let Some(version) = version.as_ref().filter(|version| version.path != home) {
                        grafter.put(&version.path, None, &[])?;
                        grafter.put(&home, Some(&version.entry), &trees.each_ref())?;
                    }
                }
                self.origins.insert(
                    home,
                    versions.map(|version| version.map_or(path.clone(), |version| version.path)),
                );
            }
        }
        try_each(grafters, Grafter::finish)
    }

    /// Where the versions of a renamed file are to meet; `None` if they are not.
    fn new_home(
        &mut self,
        path: &BString,
        versions: &Three<Option<Version>>,
        grafters: &mut Three<Grafter>,
    ) -> Result<Option<BString>> {
        let names =
            versions.each_ref().map(|version| version.as_ref().map(|version| &version.path));
        if let Some(home) = super::agreed(names).filter(|_| names.iter().all(Option::is_some)) {
            return Ok(home.cloned());
        }
        let conflict = Conflict::new(path, ConflictKind::Rename, versions.clone());
        let resolution = self.choose(&conflict.paths());
        self.record(conflict, resolution.is_some());
        let Some(resolution) = resolution else { return Ok(None) };
        let winner = match resolution {
            Resolution::Side(side) => side as usize,
            Resolution::Content(_) if names[1].is_none() => Side::Theirs as usize,
            Resolution::Content(_) => Side::Ours as usize,
            Resolution::Base | Resolution::Delete => 0,
        };
        if let (Resolution::Side(side), Some(home)) = (&resolution, names[winner])
            && names[side.other() as usize].is_some()
        {
            self.inherited.insert(home.clone(), resolution);
            return Ok(Some(home.clone()));
        }
        // Nothing is left to combine: every tree gets the one answer.
        for (grafter, name) in grafters.iter_mut().zip(names) {
            name.map_or(Ok(()), |name| grafter.put(name, None, &[]))?;
        }
        if let Some(Version { path, entry }) = &versions[winner] {
            let sides =
                versions.each_ref().map(|version| version.as_ref().map(|version| &version.entry));
            grafters[winner.max(1)].put(
                path,
                self.resolved(resolution, sides, entry)?.as_ref(),
                &[],
            )?;
        }
        Ok(None)
    }

    /// Whether the file can move to `home` in every tree without replacing another.
    fn is_vacant(
        &self,
        home: &[u8],
        versions: &Three<Option<Version>>,
        trees: &Three<Tree>,
    ) -> Result<bool> {
        for (version, tree) in versions.iter().zip(trees) {
            let Some(version) = version.as_ref().filter(|version| version.path != home) else {
                continue;
            };
            let is_blocked =
                graft::obstacle(self.writer, tree, home)?.is_some_and(|file| version.path != file);
            if is_blocked || dir::lookup(self.writer, tree, home)?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn find_contested(
        &self,
        path: &[u8],
        sides: Sides,
        depth: usize,
        found: &mut Contested,
    ) -> Result<()> {
        let [base, ours, theirs] = sides.map(|entry| entry.and_then(Entry::dir));
        if base.is_none() || base == ours || base == theirs {
            return Ok(());
        }
        path::check_depth(depth)?;
        let lists = self.load(sides)?;
        if git::is_repository(&lists[0]) {
            return Ok(());
        }
        for (name, sides) in by_name(&lists) {
            let [base, ours, theirs] =
                sides.map(|entry| entry.filter(|entry| entry.dir().is_none()));
            if base.is_none() {
                self.find_contested(&path::join(path, name), sides, depth + 1, found)?;
            } else if (ours.is_none() || theirs.is_none())
                && base.and_then(content_of).is_some()
                && ours
                    .or(theirs)
                    .is_none_or(|kept| kept.content().is_some() && !alike(base, Some(kept)))
            {
                found.insert(
                    path::join(path, name),
                    [base, ours, theirs].map(|entry| entry.cloned()),
                );
            }
        }
        Ok(())
    }
}

/// What became of the wanted files of `base`, for those that `side` has under another name.
pub(super) fn detect(
    writer: &Writer,
    base: &Tree,
    side: &Tree,
    is_wanted: &dyn Fn(&[u8]) -> bool,
) -> Result<HashMap<BString, Version>> {
    let mut renames = HashMap::<BString, _>::new();
    let (mut gone, mut new) = (Vec::new(), Vec::new());
    let generated = [base, side].map(|tree| Generated::new(writer, tree));
    for change in diff::trees(writer, Some(base), side, &[])? {
        // A build's copy of a source must not draw the edits of that source.
        if is_generated(Some(&generated[0]), &generated[1], &change)? {
            continue;
        }
        let [old, added] =
            [change.old, change.new].map(|entry| entry.filter(|entry| entry.dir().is_none()));
        let (list, entry) = match (old, added) {
            _ if path::names(&change.path).any(|name| name == b".git") => continue,
            (Some(entry), None) => (&mut gone, entry),
            (None, Some(entry)) => (&mut new, entry),
            _ => continue,
        };
        list.extend(
            content_of(&entry).map(|content| Some((content, Version { path: change.path, entry }))),
        );
    }
    // Equal files pair up first, and among them those that keep their last name.
    for by_name in [true, false] {
        let key = |(content, version): &(Content, Version)| {
            (*content, by_name.then(|| version.entry.name.clone()))
        };
        let mut sources: HashMap<_, Vec<usize>> = HashMap::new();
        for (at, file) in gone.iter().enumerate().rev() {
            file.iter().for_each(|file| sources.entry(key(file)).or_default().push(at));
        }
        for target in &mut new {
            let source = target.as_ref().and_then(|target| sources.get_mut(&key(target))?.pop());
            if let Some(((_, source), (_, target))) =
                source.and_then(|at| gone[at].take().zip(target.take()))
            {
                renames.insert(source.path, target);
            }
        }
    }
    renames.retain(|path, _| is_wanted(path));
    let gone: Vec<_> =
        gone.into_iter().flatten().filter(|(_, file)| is_wanted(&file.path)).collect();
    renames.extend(similar(writer, &gone, new.into_iter().flatten().collect())?);
    Ok(renames)
}

/// How many bytes of a file each distinct line, or piece of a long one, accounts for.
fn pieces(writer: &Writer, content: Content) -> Result<HashMap<u64, u64>> {
    writer.task().check()?;
    let bytes = read::to_vec(writer, content, MAX_TEXT_BYTES)?.unwrap_or_default();
    let (mut pieces, hasher) = (HashMap::new(), BuildHasherDefault::<DefaultHasher>::default());
    for piece in bytes.lines_with_terminator().flat_map(|line| line.chunks(MAX_PIECE_BYTES)) {
        *pieces.entry(hasher.hash_one(piece.trim_ascii_end())).or_default() += piece.len() as u64;
    }
    Ok(pieces)
}

fn similar(
    writer: &Writer,
    gone: &[(Content, Version)],
    mut new: Vec<(Content, Version)>,
) -> Result<HashMap<BString, Version>> {
    let mut sizes: Vec<_> = gone.iter().map(|(content, _)| content.size()).collect();
    sizes.sort_unstable();
    new.retain(|(content, _)| {
        let first = sizes.partition_point(|size| *size < content.size() / 2);
        sizes.get(first).is_some_and(|size| size / 2 <= content.size())
    });
    // The likeliest come first, in case the budget runs out.
    let names: HashSet<_> = gone.iter().map(|(_, file)| &file.entry.name).collect();
    new.sort_by_key(|(_, file)| !names.contains(&file.entry.name));
    let cost = |content: &Content| {
        Some(content.size()).filter(|size| *size <= MAX_TEXT_BYTES as u64).unwrap_or(0)
    };

    let (mut spent, mut holders) = (0, HashMap::<u64, Vec<(usize, u64)>>::new());
    for (at, (content, _)) in gone.iter().enumerate().filter(|_| !new.is_empty()) {
        // The index takes several times the size of what it describes.
        spent += 4 * cost(content);
        if spent > SEARCH_BUDGET {
            break;
        }
        for (piece, bytes) in pieces(writer, *content)? {
            holders.entry(piece).or_default().push((at, bytes));
        }
    }
    let mut candidates = Vec::new();
    for (target, (content, file)) in new.iter().enumerate() {
        if spent > SEARCH_BUDGET {
            writer
                .task()
                .warn("too much changed to follow every file that was both renamed and edited");
            break;
        }
        spent += cost(content);
        let mut shared: HashMap<usize, u64> = HashMap::new();
        for (piece, bytes) in pieces(writer, *content)? {
            for (source, held) in holders.get(&piece).into_iter().flatten() {
                *shared.entry(*source).or_default() += bytes.min(*held);
                spent += 1;
            }
        }
        let scored = shared.into_iter().filter_map(|(source, bytes)| {
            let (before, was) = &gone[source];
            let percent = bytes * 100 / before.size().max(content.size());
            (percent >= MIN_PERCENT)
                .then(|| (Reverse(percent), was.entry.name != file.entry.name, source, target))
        });
        let mut scored: Vec<_> = scored.collect();
        scored.sort_unstable();
        candidates.extend(scored.into_iter().take(CANDIDATES_PER_FILE));
    }
    candidates.sort_unstable();
    let (mut renames, mut taken) = (HashMap::new(), HashSet::new());
    for (_, _, source, target) in candidates {
        if !renames.contains_key(&gone[source].1.path) && taken.insert(target) {
            renames.insert(gone[source].1.path.clone(), new[target].1.clone());
        }
    }
    Ok(renames)
}
