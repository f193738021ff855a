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
use crate::history::{Cause, Kind, Remains, Thinning};
use crate::objects::{Body, Commit, CommitId, Content, DirId, Entry, FILES, MEMORY};
use crate::storage::frame::ShortId;
use crate::storage::{Intent, Local, Objects, Writer};
use crate::{Error, IoContext, Result, Store, Task, unless_damaged};

/// Lists the chunks of a purge that is not finished, so that any collection finishes it. It is not
/// in the log, where the hash of a short secret would give the secret away for good.
const PENDING: &str = "purging";
const QUOTED_IN_STEPS: &str =
    "recorded output and conversations may quote it; `sbx purge --steps` removes those";
const BEYOND_STEPS: [&str; 2] = [
    "an agent's own transcripts; the next step of such a conversation stores it again",
    "messages and metadata, which are part of a commit's id and have the command line of `sbx exec`",
];

#[derive(Clone, Debug, Default)]
pub struct PurgeOptions {
    /// Take only the version in this commit, not every one that the path has had.
    pub commit: Option<CommitId>,
    /// In place of a path, take the attachments of the repo's commits. With `commit`, those that
    /// share a part with that one's go too, as the steps of one conversation do.
    pub steps: bool,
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

/// What one commit loses.
pub struct Loss {
    pub paths: Arc<[BString]>,
    attachments: bool,
}

/// Finds the paths with certain contents, and reads each directory once.
pub struct Secrets<'a> {
    objects: &'a dyn Objects,
    task: &'a Task,
    secrets: HashSet<Content>,
    added: HashSet<DirId>,
    known: HashMap<DirId, Arc<[BString]>>,
    has_images: bool,
    /// They come from attachments, so a file that happens to be the same stays.
    of_steps: bool,
    /// Attachments that stay, and may quote them.
    has_steps: bool,
}

impl<'a> Secrets<'a> {
    pub fn new(objects: &'a dyn Objects, task: &'a Task, options: &PurgeOptions) -> Self {
        let (secrets, added, known) = Default::default();
        Self {
            objects,
            task,
            secrets,
            added,
            known,
            has_images: false,
            of_steps: options.steps,
            has_steps: false,
        }
    }

    pub fn check_path(path: &[u8], options: &PurgeOptions) -> Result<BString> {
        if options.steps {
            return Ok("--steps".into());
        }
        let whole =
            || Error::invalid("path", "/", "name a file or a directory, not the whole tree");
        Some(path::normalize(path)?).filter(|path| !path.is_empty()).ok_or_else(whole)
    }

    /// Takes the contents at `path`, or of every file beneath it, for secret.
    pub fn add(&mut self, objects: &dyn Objects, commit: &Commit, path: &[u8]) -> Result<()> {
        self.task.check()?;
        let mut next = Vec::from_iter(match self.of_steps {
            true => commit.attachments.map(Body::Dir),
            false => dir::lookup(objects, &commit.tree, path)?.map(|entry| entry.body),
        });
        // A gVisor sandbox's files are at the top of its workspace, and a level down in its commits.
        if !self.of_steps && commit.machine.is_some() {
            let is_part = |entry: &Entry| entry.name == FILES || entry.name == MEMORY;
            if dir::load(objects, commit.tree.root)?.iter().all(is_part) {
                let inside =
                    dir::lookup(objects, &commit.tree, &path::join(FILES.as_bytes(), path))?;
                next.extend(inside.map(|entry| entry.body));
            }
        }
        while let Some(body) = next.pop() {
            match body {
                Body::File(content) if Link::of_body(&body).is_some() => {
                    self.secrets.insert(content);
                }
                Body::Dir(id) if self.added.insert(id) => {
                    next.extend(dir::load(self.objects, id)?.into_iter().map(|entry| entry.body));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// How many distinct contents were found at `path`. None is an error.
    pub fn versions(&self, path: &[u8]) -> Result<u64> {
        match self.secrets.len() {
            0 if self.of_steps => {
                Err(Error::not_found("recorded output or conversation for", path))
            }
            0 => Err(Error::not_found("file with contents at", path)),
            count => Ok(count as u64),
        }
    }

    /// Whether a tree that was searched has a VM's image, which is not looked into.
    pub fn has_images(&self) -> bool {
        self.has_images
    }

    /// Their chunks, below the nodes that `objects` has.
    pub fn chunks(
        &self,
        objects: &dyn Objects,
        has: impl Fn(Link) -> Result<bool> + Sync,
    ) -> Result<HashSet<ShortId>> {
        let chunks = Mutex::new(HashSet::new());
        let roots = self.secrets.iter().filter_map(|content| Link::of_body(&Body::File(*content)));
        walk(objects, roots, &|link| match link {
            Link::Chunk(_) => Ok(chunks.lock().insert(link.short_id())),
            _ => has(link),
        })?;
        Ok(chunks.into_inner())
    }

    /// `None` if the commit has none of them.
    pub fn loss(&mut self, commit: &Commit) -> Result<Option<Loss>> {
        let paths = if self.of_steps { Arc::default() } else { self.search(commit.tree.root, 0)? };
        let attached = commit.attachments.map(|id| self.search(id, 0)).transpose()?;
        let attachments = attached.as_ref().is_some_and(|found| !found.is_empty());
        self.has_steps |= attached.is_some() && !attachments;
        Ok((attachments || !paths.is_empty()).then_some(Loss { paths, attachments }))
    }

    /// Where what steps recorded may still have them.
    pub fn notes_on_steps(&self) -> Vec<String> {
        match self.of_steps {
            true => BEYOND_STEPS.map(String::from).into(),
            false => Vec::from_iter(self.has_steps.then(|| QUOTED_IN_STEPS.into())),
        }
    }

    fn search(&mut self, id: DirId, depth: usize) -> Result<Arc<[BString]>> {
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
                        self.search(inner, depth + 1)?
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

impl Thinning {
    /// `commit` is what an `earlier` thinning has left.
    pub fn after(
        writer: &Writer,
        commit: &Commit,
        loss: &Loss,
        earlier: Option<&Self>,
    ) -> Result<Self> {
        let mut editor = TreeEditor::new(writer, Some(&commit.tree))?;
        loss.paths.iter().try_for_each(|path| editor.remove(path))?;
        let tree = if loss.paths.is_empty() { commit.tree.clone() } else { editor.finish()? };
        let attachments = commit.attachments.filter(|_| !loss.attachments);
        let mut remains = Remains::new(&tree, commit.machine.is_some(), attachments);
        remains.has_all_files = loss.paths.is_empty() && earlier.is_none_or(Self::has_all_files);
        Ok(Self { cause: Cause::Purged, remains: Some(remains) })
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
        let path = Secrets::check_path(path, options)?;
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
            let mut search = self.find_secrets(task, own.map(|(id, _)| *id), &path, options)?;
            let (mut touched, mut found) = (Vec::new(), BTreeMap::<_, u64>::new());
            // The steps of other repos may well have printed the same.
            members.retain(|_, repos| !options.steps || repos.iter().any(|of| of == repo));
            for (id, repos) in &members {
                let Some(commit) = self.contents(*id)? else { continue };
                let Some(loss) = search.loss(&commit)? else { continue };
                for repo in repos {
                    loss.paths.iter().for_each(|path| *found.entry((repo.clone(), path.clone())).or_default() += 1);
                }
                touched.push((*id, loss));
            }
            let mut purged = Purged {
                versions: search.versions(&path)?,
                commits: touched.iter().map(|(id, _)| *id).collect(),
                found: found.into_iter().map(|((repo, path), commits)| Found { repo, path, commits }).collect(),
                out_of_reach: search.notes_on_steps(),
            };
            self.note_copies(task, &mut purged, search.has_images)?;
            if !options.dry_run {
                let intent = Intent::new("purge", Some(repo), path.to_string());
                let left = self.with_reserve(|| self.erase(task, intent, &search, &touched))?;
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
        options: &PurgeOptions,
    ) -> Result<Secrets<'a>> {
        let objects = self.objects().as_ref();
        let mut secrets = Secrets::new(objects, task, options);
        for id in ids {
            self.contents(id)?.map_or(Ok(()), |commit| secrets.add(objects, &commit, path))?;
            // What a commit has lost may be on disk until the next collection.
            if self.thinning(id)?.is_some() {
                unless_damaged(secrets.add(&Local(objects), &self.read_commit(id)?, path))?;
            }
        }
        secrets.versions(path).map(|_| secrets)
    }

    fn note_copies(&self, task: &Task, purged: &mut Purged, has_images: bool) -> Result<()> {
        let notes = &mut purged.out_of_reach;
        for workspace in self.workspaces(task, None)? {
            let paths = purged.found.iter().filter(|found| found.repo == workspace.tie.repo);
            let top = if workspace.kind() == Kind::Gvisor { FILES } else { "" };
            let inside = paths.filter_map(|found| path::below(top.as_bytes(), &found.path));
            let mut files = inside.map(|path| workspace.dir.join(path::as_host(path)));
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
            "remotes (see --remote), exports and backups made so far, and blocks that the filesystem has freed"
                .into(),
        );
        Ok(())
    }

    /// Returns how many of the chunks are still stored.
    fn erase(
        &self,
        task: &Task,
        intent: Intent,
        secrets: &Secrets,
        touched: &[(CommitId, Loss)],
    ) -> Result<u64> {
        let objects = self.objects();
        let mut chunks =
            secrets.chunks(&Local(objects), |link| objects.contains(link.object().0))?;
        chunks.extend(self.pending_purge()?.unwrap_or_default());
        let chunks = Vec::from_iter(chunks);
        self.layout().replace(&self.path().join(PENDING), chunks.as_flattened())?;
        for batch in touched.chunks(OPERATION_ITEMS) {
            let (writer, mut thinnings) = (Writer::new(objects, task), Vec::new());
            for (id, loss) in batch {
                let Some(commit) = self.contents(*id)? else { continue };
                thinnings.push((
                    *id,
                    Thinning::after(&writer, &commit, loss, self.thinning(*id)?.as_ref())?,
                ));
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
