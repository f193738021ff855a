//! What a commit keeps beside its tree: a step's output, a conversation, and words that may have to
//! be purged. They are a directory of their own, which goes wherever the commit's contents do.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Held, Store};
use crate::content::{Source, blob, dir, read};
use crate::objects::{Body, Commit, CommitId, Content, DirId, Entry, Meta};
use crate::storage::{Local, Objects, Writer};
use crate::{Error, IoContext, Result, unless_damaged};

const DETAILS: &str = "details";
const OUTPUT: &str = "output";
/// A directory of pieces, each named by its offset, so that a commit stores only what was added.
const TRANSCRIPT: &str = "transcript";
/// Among the details, the one that stands for the commit's message.
pub const MESSAGE_KEY: &str = "message";
pub const MAX_TRANSCRIPT_BYTES: usize = 512 << 20;
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const MAX_DETAILS_BYTES: usize = 1 << 20;
/// How much of a transcript's stored end is compared, to tell that it has only grown since.
const OVERLAP_BYTES: u64 = 4096;

#[derive(Clone, Debug, Default)]
pub struct Attachments {
    /// Shown as metadata, though they are no part of the commit's own bytes.
    pub details: BTreeMap<String, String>,
    pub output: Option<Vec<u8>>,
    pub transcript: Option<Transcript>,
}

/// A file that a program appends to.
#[derive(Clone)]
pub struct Transcript {
    pub file: Arc<File>,
    pub path: PathBuf,
    pub size: u64,
    /// A commit that may have its beginning.
    pub earlier: Option<Held>,
}

impl fmt::Debug for Transcript {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.fmt(out)
    }
}

/// A transcript from an offset on.
struct Tail<'a>(&'a Transcript, u64);

impl Source for Tail<'_> {
    fn size(&self) -> u64 {
        self.0.size - self.1
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(Vec::from_iter(Some(0..self.size())))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.0.file.read_exact_at(buffer, self.1 + offset).context("read", &self.0.path)
    }
}

fn entry(name: &str, body: Body) -> Entry {
    Entry { name: name.into(), meta: Meta { mode: 0o600, ..Meta::default() }, body }
}

fn find(objects: &dyn Objects, commit: &Commit, name: &str) -> Result<Option<Entry>> {
    commit.attachments.map_or(Ok(None), |id| dir::find(objects, id, name.as_bytes()))
}

fn read_file(objects: &dyn Objects, entry: Option<Entry>, limit: usize) -> Result<Option<Vec<u8>>> {
    let Some(content) = entry.and_then(|entry| entry.content()) else { return Ok(None) };
    let bytes = read::to_vec(objects, content, limit)?;
    bytes.map(Some).ok_or_else(|| Error::limit("the size in bytes of an attachment", limit))
}

fn details(objects: &dyn Objects, commit: &Commit) -> Result<BTreeMap<String, String>> {
    let bytes = read_file(objects, find(objects, commit, DETAILS)?, MAX_DETAILS_BYTES)?;
    Ok(rmp_serde::from_slice(&bytes.unwrap_or_default()).unwrap_or_default())
}

fn with_details(mut commit: Commit, mut details: BTreeMap<String, String>) -> Commit {
    commit.message = details.remove(MESSAGE_KEY).unwrap_or(commit.message);
    details.append(&mut commit.metadata);
    Commit { metadata: details, ..commit }
}

impl Attachments {
    /// `None` if there is nothing to attach.
    pub fn write(&self, store: &Store, writer: &Writer) -> Result<Option<DirId>> {
        let file = |name, bytes: &[u8], limit| match bytes.len() > limit {
            true => Err(Error::limit(format!("the size in bytes of a step's {name}"), limit)),
            false => Ok(entry(name, Body::File(Content::Blob(blob::write_bytes(writer, bytes)?)))),
        };
        let mut entries = Vec::new();
        if !self.details.is_empty() {
            let bytes = rmp_serde::to_vec(&self.details)
                .map_err(|error| Error::invalid("details", "", error))?;
            entries.push(file(DETAILS, &bytes, MAX_DETAILS_BYTES)?);
        }
        if let Some(output) = &self.output {
            entries.push(file(OUTPUT, output, MAX_OUTPUT_BYTES)?);
        }
        if let Some(transcript) = &self.transcript {
            entries.push(entry(TRANSCRIPT, Body::Dir(transcript.write(store, writer)?)));
        }
        (!entries.is_empty()).then(|| dir::write(writer, &entries, None)).transpose()
    }
}

impl Transcript {
    fn write(&self, store: &Store, writer: &Writer) -> Result<DirId> {
        let (mut like, mut pieces) = (None, Vec::new());
        if let Some(earlier) = &self.earlier
            && store.is_reusable(earlier)?
            && let Some(known) =
                unless_damaged(self.beginning(&Local(store.objects()), earlier))?.flatten()
        {
            (like, pieces) = (Some(known.0), known.1);
        }
        let start = pieces.iter().map(Entry::size).sum();
        if start < self.size {
            let added = blob::write(writer, &Tail(self, start), None)?;
            pieces.push(entry(&format!("{start:012}"), Body::File(Content::Blob(added))));
        }
        dir::write(writer, &pieces, like)
    }

    /// The pieces that `earlier` has, if the file still starts with them.
    fn beginning(
        &self,
        objects: &dyn Objects,
        earlier: &Commit,
    ) -> Result<Option<(DirId, Vec<Entry>)>> {
        let Some(id) = find(objects, earlier, TRANSCRIPT)?.and_then(|it| it.dir()) else {
            return Ok(None);
        };
        let pieces = dir::load(objects, id)?;
        let end = pieces.iter().map(Entry::size).fold(0, u64::saturating_add);
        let last = pieces.last().and_then(Entry::content).filter(|_| end <= self.size);
        let Some(last) = last else { return Ok(None) };
        let overlap = last.size().min(OVERLAP_BYTES);
        let (mut stored, mut present) = (vec![0; overlap as usize], vec![0; overlap as usize]);
        read::read_at(objects, last, last.size() - overlap, &mut stored)?;
        Tail(self, end - overlap).read_at(&mut present, 0)?;
        Ok((stored == present).then_some((id, pieces)))
    }
}

impl Store {
    /// The commit as people are shown it: with the details that it still has in this store.
    pub fn detailed(&self, id: CommitId, commit: Commit) -> Result<Commit> {
        let kept = commit.attachments.map(|_| self.contents(id)).transpose()?.flatten();
        let details = kept.and_then(|kept| details(&Local(self.objects().as_ref()), &kept).ok());
        Ok(with_details(commit, details.unwrap_or_default()))
    }

    /// The same, also with those that lie on a remote.
    pub fn fetch_details(&self, commit: &Held) -> Result<Commit> {
        Ok(with_details(Commit::clone(commit), details(self.objects().as_ref(), commit)?))
    }

    /// `commit` is as [`hold`](Self::hold) gives it, here and below.
    pub fn output_of(&self, commit: &Commit) -> Result<Option<Vec<u8>>> {
        let objects = self.objects().as_ref();
        read_file(objects, find(objects, commit, OUTPUT)?, MAX_OUTPUT_BYTES)
    }

    pub fn transcript_of(&self, commit: &Commit) -> Result<Option<Vec<u8>>> {
        let (objects, mut bytes) = (self.objects().as_ref(), Vec::new());
        let Some(pieces) = find(objects, commit, TRANSCRIPT)? else { return Ok(None) };
        for piece in dir::load(objects, pieces.dir())? {
            let room = MAX_TRANSCRIPT_BYTES - bytes.len();
            bytes.extend(read_file(objects, Some(piece), room)?.unwrap_or_default());
        }
        Ok(Some(bytes))
    }
}
