//! The three-way walk. It enters only the directories that both sides changed.

use std::collections::{BTreeSet, HashMap};

use bstr::{BString, ByteSlice};
use sbx_store::Result;
use sbx_store::content::diff::alike;
use sbx_store::content::patch::{self, MAX_TEXT_BYTES};
use sbx_store::content::{blob, dir, path, read};
use sbx_store::objects::{Body, Content, DirId, Entry, Meta, Timestamp};
use sbx_store::storage::Writer;

use super::choices::Chooser;
use super::databases::{self, Family};
use super::ignored::Ignored;
use super::text::{Markers, TextMerge};
use super::{
    Conflict, ConflictKind, Resolution, Side, Three, Version, agreed, git, graft, try_each,
};

/// For all the marked texts that conflicts carry, together.
const MARKED_BYTES: usize = 1 << 20;
/// Leaves room for a suffix within the 255 bytes of a name.
const MAX_STEM_BYTES: usize = 230;

pub(super) type Sides<'a> = Three<Option<&'a Entry>>;

#[derive(Default)]
pub(super) struct Report {
    pub open: Vec<Conflict>,
    pub settled: Vec<Conflict>,
    pub notes: Vec<String>,
}

pub(super) struct Merger<'a> {
    pub writer: &'a Writer<'a>,
    /// `None` while making a base out of several, where nobody can be asked.
    chooser: Option<&'a Chooser<'a>>,
    markers: Markers<'a>,
    /// The mtime of whatever neither side has as it is.
    pub now: Timestamp,
    pub report: Report,
    /// For a file that follows a rename: where each side had it.
    pub origins: HashMap<BString, Three<BString>>,
    /// For a file whose name was chosen: the same choice settles its content.
    pub inherited: HashMap<BString, Resolution>,
    /// Inside a git directory, where markers would do harm, ours wins.
    pub in_git: bool,
    /// Settles the conflicts in generated files that nobody has chosen a side for.
    pub ignored: Option<Ignored<'a>>,
    marked_bytes: usize,
}

/// Every name in three sorted lists, with its entries.
pub(super) fn by_name(lists: &Three<Vec<Entry>>) -> impl Iterator<Item = (&BString, Sides<'_>)> {
    let mut lists = lists.each_ref().map(|list| list.iter().peekable());
    std::iter::from_fn(move || {
        let name =
            lists.iter_mut().filter_map(|list| list.peek().map(|&entry| &entry.name)).min()?;
        Some((name, lists.each_mut().map(|list| list.next_if(|entry| entry.name == *name))))
    })
}

/// Merges each attribute apart. The flag says that one conflicts, and is as `winner` has it.
fn merge_meta(base: Option<&Meta>, ours: &Meta, theirs: &Meta, winner: Side) -> (Meta, bool) {
    let mut conflicts = false;
    let mut number = |of: fn(&Meta) -> u32| {
        let values = [base.map(of), Some(of(ours)), Some(of(theirs))];
        conflicts |= agreed(values).is_none();
        agreed(values).unwrap_or(values[winner as usize]).unwrap_or_default()
    };
    let (mode, uid, gid) = (number(|m| m.mode), number(|m| m.uid), number(|m| m.gid));
    let names: BTreeSet<_> =
        ours.xattrs.iter().chain(&theirs.xattrs).map(|(name, _)| name).collect();
    let xattrs = names.into_iter().filter_map(|name| {
        let values = [base, Some(ours), Some(theirs)].map(|meta| meta?.xattr(name));
        conflicts |= agreed(values).is_none();
        Some((name.clone(), agreed(values).unwrap_or(values[winner as usize])?.into()))
    });
    let xattrs = xattrs.collect();
    (Meta { mode, uid, gid, xattrs, mtime: ours.mtime.max(theirs.mtime) }, conflicts)
}

impl<'a> Merger<'a> {
    pub fn new(
        writer: &'a Writer<'a>,
        chooser: Option<&'a Chooser<'a>>,
        markers: Markers<'a>,
    ) -> Self {
        Self {
            writer,
            chooser,
            markers,
            now: Timestamp::now(),
            report: Report::default(),
            origins: HashMap::new(),
            inherited: HashMap::new(),
            in_git: false,
            ignored: None,
            marked_bytes: 0,
        }
    }

    /// How to settle a conflict that concerns `paths`, if that is known.
    pub fn choose(&self, paths: &[BString]) -> Option<Resolution> {
        let inherited = || self.inherited.get(paths.first()?).cloned();
        match self.chooser {
            _ if self.in_git => Some(Resolution::Side(Side::Ours)),
            Some(chooser) => inherited().or_else(|| chooser.choose(paths)).or_else(|| {
                self.ignored.as_ref()?.made(paths).map(|_| Resolution::Side(Side::Ours))
            }),
            None => Some(Resolution::Base),
        }
    }

    pub fn record(&mut self, conflict: Conflict, is_settled: bool) {
        let paths = conflict.paths();
        if self.chooser.is_some_and(|chooser| chooser.choose(&paths).is_none())
            && let Some(ignored) = self.ignored.as_mut().filter(|_| is_settled)
            && ignored.note(&paths)
        {
            return;
        }
        if is_settled { &mut self.report.settled } else { &mut self.report.open }.push(conflict);
    }

    pub fn conflict(&self, path: &[u8], kind: ConflictKind, sides: Sides) -> Conflict {
        let origins = self.origins.get(path);
        let versions = [0, 1, 2].map(|at| {
            let path = origins.map_or(path.into(), |origins| origins[at].clone());
            Some(Version { path, entry: sides[at]?.clone() })
        });
        Conflict::new(path, kind, versions)
    }

    /// A conflict in which one side's entry has to be taken as it is; `meanwhile` until then.
    pub fn whole(
        &mut self,
        path: &[u8],
        kind: ConflictKind,
        sides: Sides,
        meanwhile: &Entry,
    ) -> Result<Option<Entry>> {
        let conflict = self.conflict(path, kind, sides);
        let resolution = self.choose(&conflict.paths());
        self.record(conflict, resolution.is_some());
        resolution.map_or(Ok(Some(meanwhile.clone())), |resolution| {
            self.resolved(resolution, sides, meanwhile)
        })
    }

    pub fn resolved(
        &self,
        resolution: Resolution,
        sides: Sides,
        like: &Entry,
    ) -> Result<Option<Entry>> {
        Ok(match resolution {
            Resolution::Side(side) => sides[side as usize].cloned(),
            Resolution::Base => sides[0].cloned(),
            Resolution::Delete => None,
            Resolution::Content(bytes) => {
                let mut files = [Some(like), sides[1], sides[2]].into_iter().flatten();
                let file = files.find(|entry| entry.content().is_some());
                let meta = file.map_or(
                    Meta { mode: 0o644, xattrs: Vec::new(), ..like.meta.clone() },
                    |file| file.meta.clone(),
                );
                Some(self.file(&like.name, &meta, &bytes)?)
            }
        })
    }

    /// A regular file written now.
    pub fn file(&self, name: &[u8], meta: &Meta, bytes: &[u8]) -> Result<Entry> {
        let body = Body::File(Content::Blob(blob::write_bytes(self.writer, bytes)?));
        Ok(Entry { name: name.into(), meta: Meta { mtime: self.now, ..meta.clone() }, body })
    }

    /// Merges one name, unless one side has a directory there and the other something else.
    pub fn entry(&mut self, path: &[u8], sides: Sides, depth: usize) -> Result<Option<Entry>> {
        if let Some(entry) = agreed(sides) {
            return Ok(entry.cloned());
        }
        let [base, ours, theirs] = sides;
        let Some(present) = ours.or(theirs) else { return Ok(None) };
        // A base of the other kind was deleted by both.
        let base = base.filter(|base| base.dir().is_some() == present.dir().is_some());
        match (base, ours.zip(theirs), present.dir()) {
            (_, Some((ours, theirs)), Some(_)) => self.both_dirs(path, base, ours, theirs, depth),
            (_, Some((ours, theirs)), None) => self.both_files(path, base, ours, theirs),
            (None, None, _) => Ok(Some(present.clone())),
            (Some(_), None, Some(contents)) => {
                self.deleted_dir(path, sides, present, contents, depth)
            }
            (Some(_), None, None) if alike(base, Some(present)) => Ok(None),
            (Some(_), None, None) => self.whole(path, ConflictKind::ModifyDelete, sides, present),
        }
    }

    pub fn load(&self, sides: Sides) -> Result<Three<Vec<Entry>>> {
        self.writer.task().check()?;
        try_each(sides, |entry| dir::load(self.writer, entry.and_then(Entry::dir)))
    }

    /// Merges the names of a directory for which `wanted` holds. The result is sorted.
    pub fn children(
        &mut self,
        dir: &[u8],
        lists: &Three<Vec<Entry>>,
        depth: usize,
        wanted: impl Fn(&Entry) -> bool,
    ) -> Result<Vec<Entry>> {
        path::check_depth(depth)?;
        let (mut merged, databases) = (Vec::new(), Family::find(self.writer, lists)?);
        for database in &databases {
            merged.extend(self.database(dir, database)?);
        }
        let is_wanted = |entry: &&Entry| {
            wanted(entry) && !databases.iter().any(|database| database.has(&entry.name))
        };
        for (name, sides) in
            by_name(lists).filter(|(_, sides)| sides.iter().flatten().all(is_wanted))
        {
            match (agreed(sides), sides) {
                (Some(entry), _) => merged.extend(entry.cloned()),
                (None, [base, Some(ours), Some(theirs)])
                    if ours.dir().is_some() != theirs.dir().is_some() =>
                {
                    self.file_and_dir(dir, base, [ours, theirs], lists, &mut merged)?
                }
                _ => merged.extend(self.entry(&path::join(dir, name), sides, depth + 1)?),
            }
        }
        merged.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(merged)
    }

    fn both_dirs(
        &mut self,
        path: &[u8],
        base: Option<&Entry>,
        ours: &Entry,
        theirs: &Entry,
        depth: usize,
    ) -> Result<Option<Entry>> {
        let sides = [base, Some(ours), Some(theirs)];
        let meta_for =
            |winner| merge_meta(base.map(|base| &base.meta), &ours.meta, &theirs.meta, winner);
        let (mut meta, conflicts) = meta_for(Side::Ours);
        if conflicts {
            let conflict = self.conflict(path, ConflictKind::Metadata, sides);
            let resolution = self.choose(&conflict.paths());
            self.record(conflict, resolution.is_some());
            match resolution {
                None => {}
                Some(Resolution::Side(side)) => meta = meta_for(side).0,
                Some(Resolution::Base) => meta = base.map_or(meta, |base| base.meta.clone()),
                Some(other) => return self.resolved(other, sides, ours),
            }
        }
        let contents = match agreed(sides.map(|entry| entry.and_then(Entry::dir))).flatten() {
            Some(contents) => contents,
            None => {
                let lists = self.load(sides)?;
                if git::is_repository(&lists[1]) && git::is_repository(&lists[2]) {
                    return self.repository(
                        path,
                        Entry { meta, ..ours.clone() },
                        sides,
                        &lists,
                        depth,
                    );
                }
                if databases::is_cluster(&lists) || self.is_cache(path, &lists) {
                    return self.as_one(path, sides, &Entry { meta, ..ours.clone() });
                }
                dir::write(self.writer, &self.children(path, &lists, depth, |_| true)?, ours.dir())?
            }
        };
        Ok(Some(Entry { name: ours.name.clone(), meta, body: Body::Dir(contents) }))
    }

    /// One side deleted the directory. It stays if something in it does.
    fn deleted_dir(
        &mut self,
        path: &[u8],
        sides: Sides,
        present: &Entry,
        contents: DirId,
        depth: usize,
    ) -> Result<Option<Entry>> {
        let Some(before) = sides[0].and_then(Entry::dir).filter(|before| *before != contents)
        else {
            return Ok(None);
        };
        let lists = self.load(sides)?;
        if lists.iter().skip(1).any(|list| git::is_repository(list)) {
            // The changed files of a repository are no use without the rest.
            return match graft::dir_changes(self.writer, before, contents)?.is_empty() {
                true => Ok(None),
                false => self.whole(path, ConflictKind::ModifyDelete, sides, present),
            };
        }
        let left = self.children(path, &lists, depth, |_| true)?;
        if left.is_empty() {
            return Ok(None);
        }
        Ok(Some(Entry {
            body: Body::Dir(dir::write(self.writer, &left, None)?),
            ..present.clone()
        }))
    }

    /// Until it is settled, the directory keeps the name and the file gets a suffix.
    fn file_and_dir(
        &mut self,
        dir: &[u8],
        base: Option<&Entry>,
        [ours, theirs]: [&Entry; 2],
        lists: &Three<Vec<Entry>>,
        merged: &mut Vec<Entry>,
    ) -> Result<()> {
        let (file, folder, suffix) = match ours.dir() {
            None => (ours, theirs, "~ours"),
            Some(_) => (theirs, ours, "~theirs"),
        };
        if let (Some(before), Some(after)) = (base.and_then(Entry::dir), folder.dir())
            && graft::dir_changes(self.writer, before, after)?
                .iter()
                .all(|change| change.new.is_none())
        {
            merged.push(file.clone());
            return Ok(());
        } else if alike(base, Some(file)) {
            merged.push(folder.clone());
            return Ok(());
        }
        let sides = [base, Some(ours), Some(theirs)];
        let mut conflict =
            self.conflict(&path::join(dir, &ours.name), ConflictKind::FileDirectory, sides);
        if let Some(resolution) = self.choose(&conflict.paths()) {
            merged.extend(self.resolved(resolution, sides, file)?);
            self.record(conflict, true);
            return Ok(());
        }
        let stem = [&file.name[..file.name.len().min(MAX_STEM_BYTES)], suffix.as_bytes()].concat();
        let is_free = |name: &Vec<u8>| {
            lists.iter().all(|list| dir::named(list, name).is_none())
                && merged.iter().all(|entry| entry.name != *name)
        };
        let numbered = (2..).map(|number| [&stem, format!("_{number}").as_bytes()].concat());
        let name = std::iter::once(stem.clone()).chain(numbered).find(is_free).unwrap_or_default();
        conflict.displaced = Some(path::join(dir, &name));
        merged.extend([folder.clone(), Entry { name: name.into(), ..file.clone() }]);
        self.record(conflict, false);
        Ok(())
    }

    fn both_files(
        &mut self,
        path: &[u8],
        base: Option<&Entry>,
        ours: &Entry,
        theirs: &Entry,
    ) -> Result<Option<Entry>> {
        let sides = [base, Some(ours), Some(theirs)];
        let kind = |otherwise| if base.is_none() { ConflictKind::AddAdd } else { otherwise };
        let type_of = |entry: &Entry| std::mem::discriminant(&entry.body);
        if type_of(ours) != type_of(theirs) {
            return match (alike(base, Some(ours)), alike(base, Some(theirs))) {
                (true, _) => Ok(Some(theirs.clone())),
                (_, true) => Ok(Some(ours.clone())),
                _ => self.whole(path, kind(ConflictKind::Content), sides, ours),
            };
        }
        let body = agreed(sides.map(|entry| entry.map(|entry| &entry.body))).flatten();
        let texts = if body.is_none() { self.texts(sides)? } else { None };
        let text = texts.as_ref().map(|texts| TextMerge::new(texts.each_ref().map(Vec::as_slice)));
        let meta_for =
            |winner| merge_meta(base.map(|base| &base.meta), &ours.meta, &theirs.meta, winner);
        let favouring = |this: &Self, side: Side| {
            let (meta, winner) = (meta_for(side).0, if side == Side::Ours { ours } else { theirs });
            if let Some(text) = &text {
                return this.file(&ours.name, &meta, &text.favouring(side));
            }
            // An mtime belongs to the bytes that it came with.
            let body = body.unwrap_or(&winner.body);
            let mtimes = [ours, theirs]
                .into_iter()
                .filter(|entry| entry.body == *body)
                .map(|entry| entry.meta.mtime);
            let meta = Meta { mtime: mtimes.max().unwrap_or(meta.mtime), ..meta };
            Ok(Entry { name: ours.name.clone(), meta, body: body.clone() })
        };

        let hunks = text.as_ref().map_or(0, TextMerge::conflicts);
        let kind = kind(match (body, &text) {
            (None, None) if ours.content().is_some() => ConflictKind::Binary,
            (None, None) => ConflictKind::Content,
            _ if hunks > 0 => ConflictKind::Content,
            _ if meta_for(Side::Ours).1 => ConflictKind::Metadata,
            _ => return favouring(self, Side::Ours).map(Some),
        });
        let mut conflict = self.conflict(path, kind, sides);
        // A base made of several keeps the markers, so that the sides' answers are compared.
        let resolution = self
            .choose(&conflict.paths())
            .filter(|_| hunks == 0 || self.chooser.is_some() || self.in_git);
        let is_settled = resolution.is_some();
        let entry = match (resolution, text.as_ref().filter(|_| hunks > 0)) {
            (Some(Resolution::Side(side)), _) => Some(favouring(self, side)?),
            (Some(other), _) => self.resolved(
                other,
                sides,
                &Entry { meta: meta_for(Side::Ours).0, ..ours.clone() },
            )?,
            (None, None) => Some(favouring(self, Side::Ours)?),
            (None, Some(text)) => {
                let marked = text.marked(self.markers);
                let entry = self.file(&ours.name, &meta_for(Side::Ours).0, &marked)?;
                conflict.lookalikes =
                    Some(self.markers.count_in(&marked).saturating_sub(2 * hunks));
                if self.marked_bytes + marked.len() <= MARKED_BYTES {
                    self.marked_bytes += marked.len();
                    conflict.marked = marked;
                }
                Some(entry)
            }
        };
        self.record(conflict, is_settled);
        Ok(entry)
    }

    /// `None` unless ours and theirs are text, and so is the base if it is a file.
    fn texts(&self, sides: Sides) -> Result<Option<Three<Vec<u8>>>> {
        let contents = sides.map(|entry| entry.and_then(Entry::content));
        let fits = |content: &Content| matches!(content, Content::Blob(blob) if blob.len <= MAX_TEXT_BYTES as u64);
        if contents[1].is_none() || !contents.iter().flatten().all(fits) {
            return Ok(None);
        }
        let texts = try_each(contents, |content| {
            let bytes = content.map(|content| read::to_vec(self.writer, content, MAX_TEXT_BYTES));
            Ok(bytes.transpose()?.flatten().unwrap_or_default())
        })?;
        Ok(texts.iter().all(|text| patch::is_text(text.as_bytes())).then_some(texts))
    }
}
