//! All that the server and the holder say to each other, in MessagePack.
//!
//! A holder may run for months, under servers newer than itself. A new variant needs no new
//! [`VERSION`] as long as the server copes with an old holder's refusal; any other change does.

use std::ffi::OsString;

use sbx_store::objects::{Blob, ChunkId, CommitId, Content, Data, Image, NodeId, ObjectId};
use sbx_store::storage::frame::ShortId;
use serde::{Deserialize, Serialize};

pub const VERSION: u16 = 1;

/// What the holder keeps something under, as `KIND/REST`.
pub type Name = bstr::BString;
/// What has a name that starts so is released as soon as its server is gone.
pub(crate) const PASSING: &str = "passing/";

/// From the server to the holder. Each variant names its reply.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// `Vec<(u64, CommitId)>`: the leases by number. `program` is what starts the next server.
    Hello {
        program: OsString,
    },
    /// `(u64, Vec<Name>)`: a session that lasts as long as this connection, and all that is kept.
    /// It waits for the requests of the session before, which may wait for queries.
    TakeOver,
    About {
        session: u64,
        name: Name,
        action: Action,
    },
    /// Data was purged, so cached frames must go.
    ForgetCopies,
    /// Everything has been shut down.
    Leave,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Action {
    /// Keeps the message's descriptors, one for each label.
    Keep(Vec<String>),
    /// The descriptor with this label, if there is one.
    Kept(String),
    Release,
    File(FileAction),
}

/// What concerns a filesystem. Unless it says otherwise, each is about its request's name.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileAction {
    /// Mounts a read-only view.
    View {
        dir: OsString,
        shows: Shown,
        allow_other: bool,
    },
    /// `Vec<Name>`: all views that something else has unmounted.
    LostViews,
    /// `OsString`: a directory that shows the commit, for a kernel overlay to stand on.
    Lower(CommitId),
    /// Mounts a writable overlay on the commit.
    Overlay(CommitId, Layers),
    /// `Vec<OsString>`: the overlay's files that are open for writing.
    BeingWritten,
    /// `bool`: makes the overlay read-only, unless a file is open for writing.
    StopWrites,
    AllowWrites,
    /// `OsString`: a read-only file, which is one inode for all who ask for this content.
    ReadOnly(CommitId, #[serde(with = "ContentForm")] Content),
    /// A byte is written to the message's descriptor before any read of the file fails.
    Guard,
    /// `Option<OsString>`: the file of the copy-on-write disk that keeps its blocks in `dir`.
    Disk {
        dir: OsString,
        start: DiskStart,
    },
    /// `DiskState`, which later writes may change.
    Look,
    /// `Vec<DiskState>`: these disks at one instant, fixed for as long as the name is kept.
    Seal(Vec<Name>),
    /// The seal's disk number `disk` is durable as `image`, which becomes its base.
    Committed {
        disk: usize,
        commit: CommitId,
        image: Image,
    },
    /// `fsync` on this disk returns at once for as long as the name is kept.
    DeferSync(Name),
    /// `bool`: closes the disk, unless its count of writes has moved on from this one.
    Close(Option<u64>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Layers {
    pub dir: OsString,
    pub upper: OsString,
    pub work: OsString,
    /// Everything shows as the holder's own, and what is new is stored as root's.
    pub has_one_user: bool,
    pub allow_other: bool,
    pub allow_set_id: bool,
    pub allow_devices: bool,
    pub forbid_programs: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Shown {
    Commit(CommitId),
    Repo(Repo),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repo {
    pub name: String,
    /// Tells it from a later one of the same name.
    pub born: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum DiskStart {
    /// Clean, in place of any other.
    Clean(CommitId, Image),
    /// The one that is open, or else the one that was left in the folder, if any.
    Earlier,
    /// The one that is open, if any.
    Open,
}

/// A stored image, and the layer files of a disk's folder that lie over it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskState {
    pub commit: CommitId,
    pub image: Image,
    /// Oldest first.
    pub layers: Vec<u64>,
    /// Grows with each write.
    pub writes: u64,
}

/// From the holder to the server. Each can be repeated, and names its reply.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Query {
    /// `Option<Place>`.
    Locate(ShortId),
    /// `Vec<BString>`: objects of one kind, checked, and fetched if need be.
    Get {
        kind: u8,
        ids: Vec<ObjectId>,
    },
    /// `BString`: the encoded commit, which is pinned until this lease is returned.
    Lease(u64, CommitId),
    Return(u64),
    /// `Option<RepoEntry>`.
    Find(Repo, RepoFolder, String),
    /// `Vec<(String, Option<CommitId>)>`: names in order, with no commit for a folder.
    List(Repo, RepoFolder),
    /// Never answered: the server suspends and unmounts everything, and sends `Leave`.
    ShutDown,
}

/// Where a frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Place {
    pub pack: u64,
    pub offset: u64,
    pub len: usize,
}

/// One of the directories that lead to a repo's commits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RepoFolder {
    Root,
    /// Those whose names start with `prefix`, which is empty or ends in a slash.
    Refs {
        are_tags: bool,
        prefix: String,
    },
    Commits,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum RepoEntry {
    Folder(RepoFolder),
    Commit(CommitId),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Content")]
enum ContentForm {
    Blob(#[serde(with = "BlobForm")] Blob),
    Image(Image),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Blob")]
struct BlobForm {
    len: u64,
    #[serde(with = "DataForm")]
    data: Data,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Data")]
enum DataForm {
    Zeros,
    Chunk(ChunkId),
    Node(NodeId),
}
