//! Removing a leaked file from every commit and from the disk.
//!
//! Ids cannot change, so each commit that has the file gets a substitute tree without it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::{fs, io};

use bstr::BString;
use parking_lot::Mutex;

use super::{GcOptions, OPERATION_ITEMS};
use crate::content::walk::{Link, walk};
use crate::content::{TreeEditor, dir, path};
use crate::history::{Cause, Remains, Thinning};
use crate::objects::{Body, CommitId, Content, DirId, Entry};
use crate::storage::frame::{self, ShortId};
use crate::storage::{Intent, Local, Objects, Writer};
use crate::{Error, ErrorKind, IoContext, Result, Store, Task};

/// Lists the chunks of a purge that is not finished, so that any collection finishes it. It is not
/// in the log, where the hash of a short secret would give the secret away for good.
const PENDING: &str = "purging";

#[derive(Clone, Debug, Default)]
pub struct PurgeOptions {
    /// Take only the version in this commit, not every one that the path has had.
    pub commit: Option<CommitId>,
    pub dry_run: bool,
}

/// A path that has the contents, and in how many of a repo's commits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub repo: String,
    pub path: BString,
    pub commits: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Purged {
    /// The distinct contents that go.
    pub versions: u64,
    pub commits: Vec<CommitId>,
    pub found: Vec<Found>,
    /// Where the contents may still be.
    pub out_of_reach: Vec<String>,
}

/// Finds the paths with certain contents, and reads each directory once.
struct Search<'a> {
    objects: &'a dyn Objects,
    task: &'a Task,
    secrets: HashSet<Content>,
    known: HashMap<DirId, Arc<[BString]>>,
    has_images: bool,
}

impl Search<'_> {
    /// Takes the contents of `entry`, or of every file beneath it, for secret.
    fn add(&mut self, entry: Entry, seen: &mut HashSet<DirId>) -> Result<()> {
        let mut next = vec![entry.body];
        while let Some(body) = next.pop() {
            match body {
                Body::File(content) if Link::of_body(&body).is_some() => {
                    self.secrets.insert(content);
                }
                Body::Dir(id) if seen.insert(id) => {
                    next.extend(dir::load(self.objects, id)?.into_iter().map(|entry| entry.body));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn paths(&mut self, id: DirId, depth: usize) -> Result<Arc<[BString]>> {
        if let Some(known) = self.known.get(&id) {
            return Ok(Arc::clone(known));
        }
        path::check_depth(depth)?;
        self.task.advance(0, 1)?;
        let mut paths = Vec::new();
        for entry in dir::load(self.objects, id)? {
            match entry.body {
                Body::File(content) if self.secrets.contains(&content) => paths.push(entry.name),
                Body::File(Content::Image(_)) => self.has_images = true,
                Body::Dir(inner) => {
                    paths.extend(
                        self.paths(inner, depth + 1)?
                            .iter()
                            .map(|below| path::join(&entry.name, below)),
                    );
                }
                _ => {}
            }
        }
        Ok(Arc::clone(self.known.entry(id).or_insert(paths.into())))
    }
}

impl Store {
    /// Removes whatever `path` has held in `repo`, under any name and from every repo.
    pub fn purge(
        &self,
        task: &Task,
        repo: &str,
        path: &[u8],
        options: &PurgeOptions,
    ) -> Result<Purged> {
        self.repo(task, repo)?;
        let path = path::normalize(path)?;
        if path.is_empty() {
            return Err(Error::invalid(
                "path",
                "/",
                "name a file or a directory, not the whole tree",
            ));
        }
        self.maintain(task, || {
            task.begin("searching", 0);
            let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
            self.for_each_member(|id, repo, _| {
                members.entry(id).or_default().push(repo.to_owned());
                Ok(())
            })?;
            let own = members.iter().filter(|(id, repos)| match options.commit {
                Some(only) => only == **id,
                None => repos.iter().any(|of| of == repo),
            });
            let mut search = self.find_secrets(task, own.map(|(id, _)| *id), &path)?;
            let (mut touched, mut found) = (Vec::new(), BTreeMap::<_, u64>::new());
            for (id, repos) in &members {
                let Some(commit) = self.contents(*id)? else { continue };
                let paths = search.paths(commit.tree.root, 0)?;
                for repo in repos {
                    paths.iter().for_each(|path| *found.entry((repo.clone(), path.clone())).or_default() += 1);
                }
                touched.extend((!paths.is_empty()).then_some((*id, paths)));
            }
            let mut purged = Purged {
                versions: search.secrets.len() as u64,
                commits: touched.iter().map(|(id, _)| *id).collect(),
                found: found.into_iter().map(|((repo, path), commits)| Found { repo, path, commits }).collect(),
                out_of_reach: Vec::new(),
            };
            self.note_copies(task, &mut purged, search.has_images)?;
            if !options.dry_run {
                let intent = Intent::new("purge", Some(repo), path.to_string());
                let left = self.with_reserve(|| self.erase(task, intent, &search.secrets, &touched))?;
                if left > 0 {
                    purged.out_of_reach.push(format!(
                        "{left} piece(s) stay in the store: other files hold the same bytes, or a commit has just added them again"
                    ));
                }
            }
            Ok(purged)
        })
    }

    fn find_secrets<'a>(
        &'a self,
        task: &'a Task,
        ids: impl Iterator<Item = CommitId>,
        path: &[u8],
    ) -> Result<Search<'a>> {
        let objects = self.objects().as_ref();
        let (secrets, known) = Default::default();
        let mut search = Search { objects, task, secrets, known, has_images: false };
        let mut seen = HashSet::new();
        for id in ids {
            task.check()?;
            let mut add = |objects: &dyn Objects, tree| {
                dir::lookup(objects, &tree, path)?
                    .map_or(Ok(()), |entry| search.add(entry, &mut seen))
            };
            self.contents(id)?.map_or(Ok(()), |commit| add(objects, commit.tree))?;
            // What a commit has lost may be on disk until the next collection.
            if self.is_thinned(id)? {
                match add(&Local(objects), self.read_commit(id)?.tree) {
                    Err(error) if error.kind() == ErrorKind::Damaged => {}
                    added => added?,
                }
            }
        }
        if search.secrets.is_empty() {
            return Err(Error::not_found("file with contents at", path));
        }
        Ok(search)
    }

    fn note_copies(&self, task: &Task, purged: &mut Purged, has_images: bool) -> Result<()> {
        let notes = &mut purged.out_of_reach;
        for workspace in self.workspaces(task, None)? {
            let paths = purged.found.iter().filter(|found| found.repo == workspace.tie.repo);
            let mut files = paths.map(|found| workspace.dir.join(path::as_host(&found.path)));
            if let Some(file) = files.find(|file| file.symlink_metadata().is_ok()) {
                notes.push(format!(
                    "{} is in a workspace, and the next commit there stores it again",
                    file.display()
                ));
            }
        }
        if has_images {
            notes.push("VM images in this store: a guest's memory or disk may hold a copy".into());
        }
        notes.push(
            "remotes, exports and backups made so far, and blocks that the filesystem has freed"
                .into(),
        );
        Ok(())
    }

    /// Returns how many of the chunks are still stored.
    fn erase(
        &self,
        task: &Task,
        intent: Intent,
        secrets: &HashSet<Content>,
        touched: &[(CommitId, Arc<[BString]>)],
    ) -> Result<u64> {
        let objects = self.objects();
        let chunks = Mutex::new(self.pending_purge()?.unwrap_or_default());
        let roots = secrets.iter().filter_map(|content| Link::of_body(&Body::File(*content)));
        walk(&Local(objects), roots, &|link| match link {
            Link::Chunk(id) => Ok(chunks.lock().insert(frame::short(id))),
            _ => objects.contains(link.object().0),
        })?;
        let chunks = Vec::from_iter(chunks.into_inner());
        self.layout().replace(&self.path().join(PENDING), chunks.as_flattened())?;
        for batch in touched.chunks(OPERATION_ITEMS) {
            let (writer, mut thinnings) = (Writer::new(objects, task), Vec::new());
            for (id, paths) in batch {
                let Some(commit) = self.contents(*id)? else { continue };
                let mut editor = TreeEditor::new(&writer, Some(&commit.tree))?;
                paths.iter().try_for_each(|path| editor.remove(path))?;
                let remains = Some(Remains::new(&editor.finish()?, commit.machine.is_some()));
                thinnings.push((*id, Thinning { cause: Cause::Purged, remains }));
            }
            writer.flush()?;
            self.records().transact(task, intent.clone(), |transaction| {
                Self::advance(transaction, |validity| &mut validity.epoch)?;
                thinnings.iter().try_for_each(|(id, thinning)| {
                    Self::set_thinning(transaction, *id, Some(thinning))
                })
            })?;
        }
        self.sweep(task, "purge", GcOptions::default(), &HashSet::new(), None)?;
        self.features.iter().for_each(|feature| (feature.forget_copies)(self));
        chunks
            .into_iter()
            .try_fold(0, |left, id| Ok(left + u64::from(objects.packs.locate(id)?.is_some())))
    }

    pub(super) fn pending_purge(&self) -> Result<Option<HashSet<ShortId>>> {
        let path = self.path().join(PENDING);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => {
                Ok(Some(bytes.context("read", &path)?.as_chunks().0.iter().copied().collect()))
            }
        }
    }

    pub(super) fn finish_purge(&self) -> Result<()> {
        let path = self.path().join(PENDING);
        if path.exists() {
            self.layout().disk.remove(&path).context("remove", &path)
        } else {
            Ok(())
        }
    }
}
