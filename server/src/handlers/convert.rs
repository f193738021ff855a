//! The store's values as messages.

use std::mem::discriminant;
use std::os::unix::ffi::OsStrExt;

use sbx_proto::{self as proto, ChangeKind, EntryKind};
use sbx_store::Store;
use sbx_store::content::diff::{self, Change};
use sbx_store::content::walk::Link;
use sbx_store::history::Workspace;
use sbx_store::objects::{Body, CommitId, Content, Entry, Timestamp};
use sbx_store::storage::{Added, Logged};
use sbx_work::verbs::{Described, RemoveOptions, Removed};

use crate::Result;
use crate::call::Call;

/// What a list inside one reply may take of gRPC's usual 4 MiB, unless the caller sets its length.
const MAX_LIST_BYTES: usize = 2 << 20;

/// Empty for none.
pub(crate) fn id(id: impl Into<Option<CommitId>>) -> String {
    id.into().map(|id| id.to_string()).unwrap_or_default()
}

/// Empty for a time outside the years that RFC 3339 can write.
pub(crate) fn time(time: Timestamp) -> String {
    let nanos = i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanos);
    jiff::Timestamp::from_nanosecond(nanos).map(|time| time.to_string()).unwrap_or_default()
}

pub(crate) fn stats(call: &Call, added: Added) -> proto::CommitStats {
    // These would tell a token which of its data other repos hold.
    let added = if call.task.sees_everything() { added } else { Added::default() };
    proto::CommitStats {
        new_objects: added.objects,
        new_bytes: added.bytes,
        stored_bytes: added.stored_bytes,
        read_bytes: call.task.progress().bytes,
    }
}

pub(crate) fn workspace(workspace: &Workspace) -> proto::Workspace {
    proto::Workspace {
        dir: workspace.dir.as_os_str().as_bytes().to_vec(),
        repo: workspace.tie.repo.clone(),
        branch: workspace.head.branch.clone().unwrap_or_default(),
        head: id(workspace.head.commit),
        kind: workspace.kind().to_string(),
        missing: workspace.is_missing(),
        originals: Vec::new(),
    }
}

fn kind(entry: &Entry) -> EntryKind {
    match entry.body {
        Body::File(Content::Blob(_)) => EntryKind::File,
        Body::File(Content::Image(_)) => EntryKind::Image,
        Body::Dir(_) => EntryKind::Directory,
        Body::Symlink(_) => EntryKind::Symlink,
        Body::Fifo => EntryKind::Fifo,
        Body::CharDevice(_) => EntryKind::CharDevice,
        Body::BlockDevice(_) => EntryKind::BlockDevice,
    }
}

pub(crate) fn entry(path: &[u8], entry: &Entry) -> proto::Entry {
    let meta = &entry.meta;
    let xattrs = meta
        .xattrs
        .iter()
        .map(|(name, value)| proto::Xattr { name: name.to_vec(), value: value.to_vec() });
    let mut message = proto::Entry {
        path: path.to_vec(),
        kind: kind(entry).into(),
        mode: meta.mode,
        uid: meta.uid,
        gid: meta.gid,
        size: entry.size(),
        mtime_seconds: meta.mtime.seconds,
        mtime_nanos: meta.mtime.nanos,
        id: Link::of_body(&entry.body)
            .filter(|_| !sbx_work::ext4::is_guest(&entry.body))
            .map(|link| link.object().0.to_string())
            .unwrap_or_default(),
        xattrs: xattrs.collect(),
        ..proto::Entry::default()
    };
    match &entry.body {
        Body::Symlink(target) => message.link_target = target.to_vec(),
        Body::CharDevice(device) | Body::BlockDevice(device) => {
            (message.device_major, message.device_minor) = (device.major, device.minor);
        }
        Body::File(_) | Body::Dir(_) | Body::Fifo => {}
    }
    message
}

pub(crate) fn change(change: &Change) -> proto::Change {
    let kind = match (&change.old, &change.new) {
        (None, _) => ChangeKind::Added,
        (_, None) => ChangeKind::Deleted,
        (Some(old), Some(new)) if discriminant(&old.body) != discriminant(&new.body) => {
            ChangeKind::TypeChanged
        }
        (Some(old), Some(new)) if old.body != new.body && old.dir().is_none() => {
            ChangeKind::Modified
        }
        (old, new) if change.relinked || !diff::alike(old.as_ref(), new.as_ref()) => {
            ChangeKind::Metadata
        }
        _ => ChangeKind::Touched,
    };
    let side = |side: &Option<Entry>| side.as_ref().map(|side| entry(&change.path, side));
    proto::Change {
        path: change.path.to_vec(),
        kind: kind.into(),
        old: side(&change.old),
        new: side(&change.new),
        ..proto::Change::default()
    }
}

/// A change, with or without a description.
pub(crate) trait Listed {
    fn parts(&self) -> (&Change, bool);
}

impl Listed for Change {
    fn parts(&self) -> (&Change, bool) {
        (self, false)
    }
}

impl Listed for Described {
    fn parts(&self) -> (&Change, bool) {
        (&self.change, self.generated)
    }
}

/// `limit` changes, or with 0 as many as fit in a message, and whether there are more.
pub(crate) fn changes(all: &[impl Listed], limit: u32) -> (Vec<proto::Change>, bool) {
    changes_within(all, limit, MAX_LIST_BYTES)
}

/// Generated paths are the first to be left out.
pub(crate) fn changes_within(
    all: &[impl Listed],
    limit: u32,
    max_bytes: usize,
) -> (Vec<proto::Change>, bool) {
    let of_kind = |generated| all.iter().map(Listed::parts).filter(move |it| it.1 == generated);
    let message = |(it, generated)| proto::Change { generated, ..change(it) };
    let mut bytes = 0;
    let mut listed: Vec<_> = (of_kind(false).chain(of_kind(true)).map(message).enumerate())
        .take_while(|(index, change)| {
            bytes += prost::Message::encoded_len(change) + 4;
            if limit == 0 { bytes <= max_bytes } else { *index < limit as usize }
        })
        .map(|(_, change)| change)
        .collect();
    listed.sort_by(|a, b| a.path.cmp(&b.path));
    let truncated = listed.len() < all.len();
    (listed, truncated)
}

pub(crate) fn generated_count(all: &[Described]) -> u64 {
    all.iter().filter(|change| change.generated).count() as u64
}

/// What it took to make these changes.
pub(crate) fn restore_stats(changes: &[Change]) -> proto::RestoreStats {
    let mut stats = proto::RestoreStats::default();
    for change in changes {
        let Some(new) = &change.new else {
            stats.removed_paths += 1;
            continue;
        };
        stats.written_paths += 1;
        if change.old.as_ref().is_none_or(|old| old.body != new.body) {
            stats.written_bytes = stats.written_bytes.saturating_add(new.size());
        }
    }
    stats
}

pub(crate) fn operation(store: &Store, logged: &Logged) -> Result<proto::Operation> {
    let (operation, intent) = (&logged.operation, &logged.operation.intent);
    let dir = intent.workspace.map(|id| store.workspace_dir(id)).transpose()?.flatten();
    let updates = operation.ref_updates()?.into_iter().map(|update| proto::RefUpdate {
        kind: update.kind.to_owned(),
        name: update.name,
        old: id(update.old),
        new: id(update.new),
    });
    Ok(proto::Operation {
        sequence: operation.number,
        hash: logged.hash.to_string(),
        time: time(operation.time),
        actor: operation.actor.clone(),
        kind: intent.command.clone(),
        description: intent.description.clone(),
        repo: intent.repo.clone().unwrap_or_default(),
        workspace: dir.unwrap_or_default().as_os_str().as_bytes().to_vec(),
        updates: updates.collect(),
        saved: id(operation.saved()),
    })
}

pub(crate) fn remove_options(request: &proto::RemoveWorkspaceRequest) -> RemoveOptions {
    let proto::RemoveWorkspaceRequest { delete, with_branch, discard, .. } = *request;
    RemoveOptions { delete, with_branch, discard }
}

pub(crate) fn removed(removed: &Removed) -> proto::RemoveWorkspaceReply {
    proto::RemoveWorkspaceReply {
        workspace: Some(workspace(&removed.workspace)),
        saved: id(removed.saved),
        warnings: Vec::new(),
    }
}
