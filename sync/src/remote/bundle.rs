//! A bundle: one branch's history in one file.
//!
//! ```text
//! "sbx bundle\n"   one pack   its index   the sealed header   the lengths of the last two
//! ```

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

struct BundleFile {
    file: File,
    pack_end: u64,
}

impl BundleFile {
    fn read_at(file: &File, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).context("read", ORIGIN).map(|()| bytes.into())
    }

    fn open(file: File) -> Result<(Header, Reader)> {
        let cut_short = || RemoteError::damaged(ORIGIN, "it is cut short");
        let end = file
            .metadata()
            .context("read", ORIGIN)?
            .len()
            .checked_sub(TRAILER_BYTES)
            .ok_or_else(cut_short)?;
        let trailer = Self::read_at(&file, end..end + TRAILER_BYTES)?;
        let [index_len, header_len] =
            [0, 1].map(|at| u64::from_le_bytes(trailer.as_chunks().0[at]));
        if index_len > MAX_INDEX_BYTES
            || header_len > MAX_HEADER_BYTES
            || index_len + header_len > end
        {
            return Err(cut_short());
        }
        let pack_end = end - header_len - index_len;
        let header: Header =
            unseal(ORIGIN, "header", &Self::read_at(&file, end - header_len..end)?)?;
        let index = match Index::decode(Self::read_at(&file, pack_end..pack_end + index_len)?) {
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
                Arc::new(Self { file, pack_end }),
                Catalog(vec![Arc::new(index)]),
                None,
            ),
        ))
    }
}

impl PackSource for BundleFile {
    fn read(&self, task: &Task, _: Name, range: Range<u64>) -> Result<Bytes> {
        let [start, end] = [range.start, range.end].map(|offset| offset + MAGIC.len() as u64);
        if end > self.pack_end {
            return Err(RemoteError::damaged(ORIGIN, "it is cut short"));
        }
        task.check().and_then(|()| Self::read_at(&self.file, start..end))
    }
}

/// Writes `tip` with its history, less what `base` has. Returns the number of commits.
pub(crate) fn write_bundle(
    store: &Store,
    task: &Task,
    repo: &str,
    (tip, branch): (&Held, Option<String>),
    base: Option<&Held>,
    mut write: impl FnMut(&[u8]) -> Result<()> + Send,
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
        write(MAGIC)?;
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
) -> Result<(String, CommitId, u64)> {
    let repo = context.repo()?;
    check_repo_name(repo)?;
    let (header, reader) = BundleFile::open(file)?;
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
        (HashSet::new(), commit.iter().flat_map(|commit| Link::roots(&commit.tree)).collect());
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
