//! A bundle: one branch's history in one file.
//!
//! ```text
//! "sbx bundle\n"   one pack   its index   the sealed header   the lengths of the last two
//! ```
//! In an encrypted one, all but the first line is one stream, after `sbxE`, the key's id and a salt.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use rayon::prelude::*;
use sbx_store::content::walk::{Levels, Link};
use sbx_store::history::{Context, Held, RefKind, check_ref_name, check_repo_name};
use sbx_store::objects::codec::Malformed;
use sbx_store::objects::{CommitId, ObjectId};
use sbx_store::{Error, IoContext, Result, Store, Task, parallel};
use sbx_work::verbs::undo::push_undo;
use serde::{Deserialize, Serialize};

use super::RemoteError;
use super::catalog::{Catalog, Index, Listing, MAX_INDEX_BYTES};
use super::cipher::{Key, Stream};
use super::graph::beyond;
use super::lazy::prefetch_objects;
use super::names::{Name, Tip, seal, unseal};
use super::notes::{notes_of, take_notes};
use super::packer::PackTables;
use super::pull::{fast_forward, follow_tags};
use super::reader::{PackSource, Reader};
use super::receive::{Depth, Receiver};
use super::send::{Sender, Shipment};

pub(crate) const MAGIC: &[u8] = b"sbx bundle\n";
const ORIGIN: &str = "the bundle";
const TRAILER_BYTES: u64 = 16;
const MAX_HEADER_BYTES: u64 = 64 << 20;
const ENCRYPTED: &[u8] = b"sbxE";
const KEY_ID_BYTES: usize = 16;
const CIPHER_HEAD_BYTES: usize = ENCRYPTED.len() + KEY_ID_BYTES + size_of::<Name>();

#[derive(Serialize, Deserialize)]
struct Header {
    tip: Tip,
    /// The branch that it was exported from.
    branch: Option<String>,
    tags: BTreeMap<String, Tip>,
    /// Its history and its objects are left out.
    base: Option<Tip>,
    index: Name,
}

/// What follows a bundle's first line.
struct BundleFile {
    file: File,
    /// Where in the file that lies.
    stored: Range<u64>,
    stream: Option<Stream>,
    pack_end: u64,
}

impl BundleFile {
    fn read_at(&self, range: Range<u64>) -> Result<Bytes> {
        let stored = if self.stream.is_some() { Stream::cover(&range) } else { range.clone() };
        let [start, end] =
            [stored.start, stored.end].map(|at| self.stored.end.min(self.stored.start + at));
        let mut bytes = vec![0; (end - start) as usize];
        self.file.read_exact_at(&mut bytes, start).context("read", ORIGIN)?;
        let Some(stream) = &self.stream else { return Ok(bytes.into()) };
        let opened = stream
            .open_range(&range, bytes)
            .filter(|it| it.len() as u64 == range.end - range.start);
        opened.ok_or_else(|| RemoteError::forged(ORIGIN, "part of it"))
    }

    /// Returns it with its length.
    fn unlock(file: File, key: Option<&Key>) -> Result<(Self, u64)> {
        let end = file.metadata().context("read", ORIGIN)?.len();
        let mut bundle =
            Self { file, stored: end.min(MAGIC.len() as u64)..end, stream: None, pack_end: 0 };
        let head = bundle.read_at(0..CIPHER_HEAD_BYTES as u64)?;
        let cipher = head.strip_prefix(ENCRYPTED).filter(|_| head.len() == CIPHER_HEAD_BYTES);
        let (id, salt, key) = match (cipher.and_then(|rest| rest.split_last_chunk()), key) {
            (Some((id, salt)), Some(key)) => (id, Name(*salt), key),
            (Some(_), None) => return Err(RemoteError::NeedsKey(ORIGIN.into()).into()),
            (None, Some(_)) => return Err(RemoteError::NotEncrypted(ORIGIN.into()).into()),
            (None, None) => return Ok((bundle, end.saturating_sub(MAGIC.len() as u64))),
        };
        if id != key.id().as_bytes() {
            let (origin, wanted) = (ORIGIN.into(), String::from_utf8_lossy(id).into());
            return Err(RemoteError::WrongKey { origin, given: key.id(), wanted }.into());
        }
        bundle.stream = Some(key.stream(salt, "bundle"));
        bundle.stored.start += CIPHER_HEAD_BYTES as u64;
        let (sealed, len) =
            (end - bundle.stored.start, Stream::plain_len(end - bundle.stored.start));
        if Stream::sealed_len(len) != sealed {
            return Err(RemoteError::damaged(ORIGIN, "it is cut short"));
        }
        // Its last segment may hold no byte, and is checked all the same.
        let last = Stream::cover(&(len..len)).start + bundle.stored.start;
        let mut bytes = vec![0; (end - last) as usize];
        bundle.file.read_exact_at(&mut bytes, last).context("read", ORIGIN)?;
        let opened =
            bundle.stream.as_ref().and_then(|stream| stream.open_range(&(len..len), bytes));
        opened.map(|_| (bundle, len)).ok_or_else(|| RemoteError::forged(ORIGIN, "its end"))
    }

    fn open(file: File, key: Option<&Key>) -> Result<(Header, Reader)> {
        let cut_short = || RemoteError::damaged(ORIGIN, "it is cut short");
        let (bundle, len) = Self::unlock(file, key)?;
        let end = len.checked_sub(TRAILER_BYTES).ok_or_else(cut_short)?;
        let trailer = bundle.read_at(end..end + TRAILER_BYTES)?;
        let [index_len, header_len] =
            [0, 1].map(|at| u64::from_le_bytes(trailer.as_chunks().0[at]));
        if index_len > MAX_INDEX_BYTES
            || header_len > MAX_HEADER_BYTES
            || index_len + header_len > end
        {
            return Err(cut_short());
        }
        let pack_end = end - header_len - index_len;
        let header: Header = unseal(ORIGIN, "header", &bundle.read_at(end - header_len..end)?)?;
        let index = match Index::decode(bundle.read_at(pack_end..pack_end + index_len)?) {
            Ok(index) if index.name == header.index => index,
            Ok(_) => return Err(RemoteError::damaged(ORIGIN, "its index fails its hash")),
            Err(Malformed(reason)) => {
                return Err(RemoteError::damaged(ORIGIN, format!("its index: {reason}")));
            }
        };
        header.branch.iter().chain(header.tags.keys()).try_for_each(|name| check_ref_name(name))?;
        Ok((
            header,
            Reader::new(
                ORIGIN,
                Arc::new(Self { pack_end, ..bundle }),
                Catalog::of(vec![Arc::new(index)]),
                None,
            ),
        ))
    }
}

impl PackSource for BundleFile {
    fn read(&self, task: &Task, _: Name, range: Range<u64>) -> Result<Bytes> {
        if range.end > self.pack_end {
            return Err(RemoteError::damaged(ORIGIN, "it is cut short"));
        }
        task.check().and_then(|()| self.read_at(range))
    }
}

/// Writes `tip` with its history, less what `base` has. Returns the number of commits.
pub(crate) fn write_bundle(
    store: &Store,
    task: &Task,
    repo: &str,
    (tip, branch): (&Held, Option<String>),
    base: Option<&Held>,
    key: Option<&Key>,
    mut write_stored: impl FnMut(&[u8]) -> Result<()> + Send,
) -> Result<u64> {
    parallel::run(|| {
        let commits =
            beyond(store.objects().as_ref(), tip.id, &Vec::from_iter(base.map(|base| base.id)))?;
        if commits.is_empty() {
            return Err(Error::invalid(
                "base",
                tip.id.short(),
                "it contains the commit, so the bundle would be empty",
            ));
        }
        // A thinned base is not the same tree in every store.
        let whole_base =
            base.filter(|base| store.is_thinned(base.id).is_ok_and(|thinned| !thinned));
        let theirs = objects_of(store, task, whole_base)?;
        let shipment = Shipment::gather(store, task, &commits, |id| theirs.contains(&id))?;
        let sender = Sender::new(store, task, shipment.objects.values().copied())?;
        write_stored(MAGIC)?;
        let salt = Name::random()?;
        let (stream, mut offset, mut rest) =
            (key.map(|key| key.stream(salt, "bundle")), 0, Vec::new());
        key.map_or(Ok(()), |key| {
            write_stored(&[ENCRYPTED, key.id().as_bytes(), &salt.0].concat())
        })?;
        let mut write = |bytes: &[u8]| {
            let Some(stream) = &stream else { return write_stored(bytes) };
            rest.extend_from_slice(bytes);
            let mut sealed = Vec::new();
            let taken = rest.len() - stream.seal_full(offset, &rest, &mut sealed).len();
            rest.drain(..taken);
            offset += taken as u64;
            write_stored(&sealed)
        };
        task.begin("writing", sender.stored_bytes());
        let mut tables = PackTables::new(Name::default());
        for parcels in sender.parcels.chunks(parallel::threads()) {
            let built: Vec<_> = parcels
                .par_iter()
                .map(|parcel| sender.build(parcel, &|_| false))
                .collect::<Result<_>>()?;
            built.into_iter().try_for_each(|frames| write(&tables.append(frames)))?;
            task.advance(parcels.iter().map(|parcel| parcel.stored_bytes).sum(), 0)?;
        }
        let mut listing = Listing { thinned: shipment.thinned.clone(), ..Listing::default() };
        tables.list(&mut listing);
        let inside = HashSet::<_>::from_iter(&commits);
        listing.notes = notes_of(store, repo)?;
        listing.notes.retain(|id, _| inside.contains(id));
        let index = listing.encode()?;
        let tags = store.refs(repo, RefKind::Tag, "", "", usize::MAX)?.into_iter();
        let tags =
            tags.filter(|(_, id)| inside.contains(id)).map(|(name, id)| (name, Tip(id))).collect();
        let header = Header {
            tip: Tip(tip.id),
            branch,
            tags,
            base: base.map(|base| Tip(base.id)),
            index: index.name,
        };
        let header = seal("header", &header)?;
        let trailer =
            [index.bytes.len(), header.len()].map(|len| (len as u64).to_le_bytes()).concat();
        [&index.bytes[..], &header, &trailer].into_iter().try_for_each(&mut write)?;
        if let Some(stream) = stream {
            let mut sealed = Vec::new();
            stream.seal_last(offset, &rest, &mut sealed);
            write_stored(&sealed)?;
        }
        Ok(commits.len() as u64)
    })
}

/// Creates or fast-forwards `branch`, else the branch that the bundle names, else the context's.
/// Returns its name, where it is now, and the number of new commits.
pub(crate) fn read_bundle(
    store: &Store,
    task: &Task,
    context: &Context,
    branch: Option<&str>,
    file: File,
    key: Option<&Key>,
) -> Result<(String, CommitId, u64)> {
    let repo = context.repo()?;
    check_repo_name(repo)?;
    let (header, reader) = BundleFile::open(file, key)?;
    let branch = branch.or(header.branch.as_deref()).unwrap_or(&context.branch);
    let base = match header.base {
        Some(Tip(id)) if Store::member(store.records(), repo, id)?.is_none() => {
            return Err(RemoteError::NeedsBase { repo: repo.into(), id }.into());
        }
        base => base.map(|base| store.hold(base.0)).transpose()?,
    };
    if let Some(base) = &base
        && !store.is_reusable(base)?
    {
        return Err(Error::DamagedObject {
            id: base.id.0,
            reason: "it lacks data, so no bundle can build on it",
        });
    }
    parallel::run(|| {
        let reachable = objects_of(store, task, base.as_ref())?;
        let receiver = Receiver {
            store,
            task,
            repo,
            reader: &reader,
            depth: Depth::Contents,
            trusts_store: false,
            reachable,
        };
        let received = receiver.receive(&[header.tip.0])?;
        let _room = received.check_quota(store, task, repo)?;
        let at =
            store.records().transact(task, context.intent("import", "bundle"), |transaction| {
                received.enrol(store, transaction, repo)?;
                let moved = fast_forward(store, transaction, repo, branch, header.tip.0)?;
                let at = moved
                    .and_then(|moved| moved.new)
                    .ok_or_else(|| RemoteError::BundleDiverged(branch.into()))?;
                follow_tags(
                    store,
                    task,
                    transaction,
                    repo,
                    header.tags.iter().map(|(name, tip)| (name, tip.0)),
                )?;
                take_notes(task, transaction, (repo, None), &reader.catalog, &HashSet::new())?;
                push_undo(transaction).map(|()| at)
            })?;
        Ok((branch.to_owned(), at, received.commits()))
    })
}

fn objects_of(store: &Store, task: &Task, commit: Option<&Held>) -> Result<HashSet<ObjectId>> {
    let (mut found, roots) =
        (HashSet::new(), commit.iter().flat_map(|commit| Link::of_commit(commit)).collect());
    let levels = Levels {
        prefetch: &|ids| prefetch_objects(store, task, ids),
        ..Levels::new(task, store.objects().as_ref())
    };
    levels.walk(roots, |link| {
        found.insert(link.object().0);
        Ok(true)
    })?;
    Ok(found)
}
