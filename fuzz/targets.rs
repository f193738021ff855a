//! Each target takes any bytes, and returns whether they were valid.

use std::fs;
use std::sync::Arc;

use bytes::Bytes;

use crate::content::walk::Link;
use crate::content::{dir, image, links, read};
use crate::objects::{
    Blob, Body, ChunkId, Commit, CommitId, Content, Data, DirId, Image, Kind, Meta, NodeId,
    ObjectId, Tree,
};
use crate::storage::frame::{self, Frame, Prefix};
use crate::storage::index::Index;
use crate::storage::layout::Layout;
use crate::storage::log::{self, Position};
use crate::storage::packs::{PackId, Packs};
use crate::storage::{HostDisk, Objects, OperationHash, delta, log_salvage, sealed, segment};
use crate::{Error, Result};

const ID: ObjectId = ObjectId([7; 32]);
const BASE: [u8; 300] = [3; 300];

/// Has one object, under [`ID`]. Hashes rule out a cycle, so it is given only once.
struct Only<'a>(parking_lot::Mutex<Option<&'a [u8]>>);

fn only(bytes: &[u8]) -> Only<'_> {
    Only(Some(bytes).into())
}

impl Objects for Only<'_> {
    fn get(&self, id: ObjectId, _: Kind) -> Result<Bytes> {
        self.0
            .lock()
            .take()
            .filter(|_| id == ID)
            .map(Bytes::copy_from_slice)
            .ok_or(Error::MissingObject(id))
    }
}

pub fn commit(bytes: &[u8]) -> bool {
    // One commit has one encoding, or it could have two ids.
    Commit::decode(CommitId(ID), bytes).inspect(|commit| assert_eq!(commit.encode(), bytes)).is_ok()
}

pub fn directory(bytes: &[u8]) -> bool {
    let _ = dir::find(&only(bytes), DirId(ID), b"b");
    if let Ok(entries) = dir::load(&only(bytes), DirId(ID)) {
        assert!(entries.iter().all(|entry| !entry.name.contains(&b'/') && entry.name != ".."));
        assert_eq!(samples::listing(&entries), bytes);
    }
    Link::Dir(DirId(ID)).children(&only(bytes)).is_ok()
}

fn read_some(bytes: &[u8], content: Content) {
    for offset in [0, 5000, content.size() - 1] {
        let _ = read::read_at(&only(bytes), content, offset, &mut [0; 64]);
        let _ = read::next_data(&only(bytes), content, offset);
        let _ = read::next_hole(&only(bytes), content, offset);
    }
}

pub fn file_node(bytes: &[u8]) -> bool {
    let (id, len) = (NodeId(ID), samples::FILE_BYTES);
    read_some(bytes, Content::Blob(Blob { len, data: Data::Node(id) }));
    Link::FileNode { id, len }.children(&only(bytes)).is_ok()
}

pub fn image_node(bytes: &[u8]) -> bool {
    for len in [1, 1 << 30, i64::MAX as u64] {
        read_some(bytes, Content::Image(Image { len, root: Some(NodeId(ID)) }));
    }
    image::load_node(&only(bytes), Some(ID)).is_ok()
}

pub fn hard_links(bytes: &[u8]) -> bool {
    let links = Blob { len: bytes.len() as u64, data: Data::Chunk(ChunkId(ID)) };
    let groups = links::load(&only(bytes), &Tree { meta: Meta::default(), root: DirId(ID), links });
    let stays_inside = |path: &bstr::BString| {
        !path.starts_with(b"/") && path.split(|byte| *byte == b'/').all(|name| name != b"..")
    };
    groups.inspect(|groups| assert!(groups.iter().flatten().all(stays_inside))).is_ok()
}

pub fn delta(bytes: &[u8]) -> bool {
    assert_eq!(
        delta::apply(&BASE, &delta::encode(&BASE, bytes, usize::MAX).unwrap()).unwrap(),
        bytes
    );
    delta::apply(&BASE, bytes).is_ok()
}

/// Puts a frame's checksums right, so that the damage reaches what lies behind them.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if let Some(prefix) =
        Prefix::parse(&bytes).ok().filter(|prefix| prefix.frame_len() <= bytes.len())
    {
        let payload = crc32c::crc32c(&bytes[prefix.head_len()..prefix.frame_len()]);
        bytes[16..20].copy_from_slice(&payload.to_le_bytes());
        let head = crc32c::crc32c(&bytes[8..prefix.head_len()]);
        bytes[4..8].copy_from_slice(&head.to_le_bytes());
    }
    bytes
}

pub fn frame(bytes: &[u8]) -> bool {
    let decoded = Frame::decode(&with_checksums(bytes)).ok();
    for frame in decoded.iter().chain(&Frame::salvage(bytes)) {
        frame.slots.iter().for_each(|slot| assert_eq!(frame.stored(slot).len(), slot.span.len()));
    }
    decoded.is_some()
}

fn with_layout<T>(work: impl FnOnce(&Arc<Layout>) -> T) -> T {
    thread_local! {
        static STORE: (Arc<Layout>, tempfile::TempDir) = {
            let dir = tempfile::tempdir().unwrap();
            (Arc::new(Layout::open(dir.path(), Arc::new(HostDisk)).unwrap()), dir)
        };
    }
    STORE.with(|(layout, _)| work(layout))
}

/// Removing first spares the flush that ext4 starts when a file is rewritten.
fn replace(path: &std::path::Path, bytes: &[u8]) {
    let _ = fs::remove_file(path);
    fs::write(path, bytes).unwrap();
}

pub fn pack(bytes: &[u8]) -> bool {
    with_layout(|layout| {
        let index = Index::open(&layout.root.join("index"), || Ok(())).unwrap();
        let packs = Packs::new(Arc::clone(layout), Arc::new(index));
        replace(&packs.path(PackId(1)), bytes);
        let (listing, damage) = packs.scan(PackId(1)).unwrap();
        let mut end = 0;
        for (at, slots) in &listing {
            assert!(at.offset >= end);
            end = at.offset + at.len as u64;
            assert_eq!(frame::parse_table(&packs.read(*at).unwrap()).as_ref(), Ok(slots));
            let _ = packs.read_frame(*at);
        }
        assert!(damage.is_some() || end == bytes.len() as u64);
        damage.is_none()
    })
}

/// The payload of a record whose hash is right.
pub fn operation(bytes: &[u8]) -> bool {
    let previous = OperationHash::default();
    let parsed = log::parse(&log::record(previous, bytes).0, Some(previous));
    parsed
        .inspect(|(logged, _)| drop((logged.operation.ref_updates(), logged.operation.saved())))
        .is_ok()
}

pub fn log(bytes: &[u8]) -> bool {
    let _ = log_salvage::next_record(bytes, OperationHash::default(), 1);
    with_layout(|layout| {
        replace(&segment::path(layout, 1), bytes);
        let replayed = log::replay(layout, Position::START, |_, _, _| Ok(()));
        // Whatever is accepted is a beginning of what was written.
        replayed
            .inspect(|end| {
                assert!(samples::log()[0].starts_with(&bytes[..end.next.offset as usize]))
            })
            .is_ok()
    })
}

pub fn sealed_segment(bytes: &[u8]) -> bool {
    // Blocks fail their checksums, so what is mutated reaches the decompressor through the parity.
    sealed::unseal(bytes).is_some_and(|unsealed| unsealed.records == samples::log()[0])
}

/// Valid inputs for each target.
pub mod samples {
    use super::*;
    use crate::objects::codec::Encode;
    use crate::objects::{Device, Entry, Timestamp};
    use crate::storage::frame::FrameBuilder;
    use crate::storage::{Intent, Operation, RecordChange};

    pub const FILE_BYTES: u64 = 60_000;
    const CHUNK: Blob = Blob { len: 20_000, data: Data::Chunk(ChunkId(ID)) };
    const NODE: Blob = Blob { len: 20_000, data: Data::Node(NodeId(ID)) };

    fn meta() -> Meta {
        Meta {
            mode: 0o644,
            uid: 1000,
            xattrs: vec![("user.a".into(), "b".into())],
            ..Meta::default()
        }
    }

    pub fn commit() -> Vec<Vec<u8>> {
        let commit = Commit {
            tree: Tree { meta: meta(), root: DirId(ID), links: CHUNK },
            parents: vec![CommitId(ID); 2],
            generation: 300,
            time: Timestamp::default(),
            author: "é".into(),
            message: "message".into(),
            metadata: [("a".into(), "1".into()), ("b".into(), "2".into())].into(),
            machine: Some("{}".into()),
            unsettled: vec!["a/b".into()],
            attachments: Some(DirId(ID)),
        };
        vec![commit.encode()]
    }

    pub fn listing(entries: &[Entry]) -> Vec<u8> {
        let mut bytes = vec![0];
        bytes.put_number(entries.len() as u64);
        entries.iter().for_each(|entry| entry.encode(&mut bytes));
        bytes
    }

    pub fn directory() -> Vec<Vec<u8>> {
        let bodies = [
            Body::File(Content::Blob(NODE)),
            Body::File(Content::Image(Image { len: 1 << 30, root: Some(NodeId(ID)) })),
            Body::Dir(DirId(ID)),
            Body::Symlink("..".into()),
            Body::Fifo,
            Body::CharDevice(Device { major: 1, minor: 3 }),
        ];
        let entry = |(name, body)| Entry { name: [b'.', name].into(), meta: meta(), body };
        let parts = [&[1, 2, 1, b'a'][..], &ID.0, &[1, b'm'], &ID.0].concat();
        vec![listing(&Vec::from_iter((b'0'..).zip(bodies).map(entry))), parts]
    }

    pub fn file_node() -> Vec<Vec<u8>> {
        let mut bytes = vec![3];
        [CHUNK, Blob { data: Data::Zeros, ..CHUNK }, NODE]
            .iter()
            .for_each(|span| span.encode(&mut bytes));
        vec![bytes]
    }

    pub fn image_node() -> Vec<Vec<u8>> {
        vec![[ID.0, [0; 32]].concat().repeat(image::FANOUT / 2)]
    }

    pub fn hard_links() -> Vec<Vec<u8>> {
        vec![b"\x02\x01a\x06b/.,/c\x02\x04d/.e\x01f".into()]
    }

    pub fn delta() -> Vec<Vec<u8>> {
        let edited = [&BASE[..50], b"new", &BASE[60..200], b"more", &BASE[200..]].concat();
        Vec::from_iter(delta::encode(&BASE, &edited, usize::MAX))
    }

    pub fn frame() -> Vec<Vec<u8>> {
        let mut builder = FrameBuilder::default();
        builder.push(Kind::Chunk.id_of(&BASE), Kind::Chunk, None, &BASE);
        builder.push(ID, Kind::Dir, Some([1; 16]), &delta()[0]);
        builder.push(ID, Kind::Commit, None, &commit()[0]);
        vec![builder.seal().unwrap().0]
    }

    pub fn pack() -> Vec<Vec<u8>> {
        vec![frame()[0].repeat(3)]
    }

    fn payload(number: u64) -> Vec<u8> {
        let id = rmp_serde::to_vec(&CommitId(ID)).unwrap();
        let change = RecordChange {
            table: "ref".into(),
            key: "r\0b\0main".into(),
            old: None,
            new: Some(id.into()),
        };
        let intent = Intent::new("commit", Some("r"), "");
        let time = Timestamp::default();
        let operation =
            Operation { number, time, actor: "a".into(), intent, pack: 1, changes: vec![change] };
        rmp_serde::to_vec_named(&operation).unwrap()
    }

    pub fn operation() -> Vec<Vec<u8>> {
        vec![payload(1)]
    }

    pub fn log() -> Vec<Vec<u8>> {
        let (mut bytes, mut hash) = (Vec::new(), OperationHash::default());
        for number in 1..=5 {
            let record;
            (record, hash) = log::record(hash, &payload(number));
            bytes.extend(record);
        }
        vec![bytes]
    }

    pub fn sealed_segment() -> Vec<Vec<u8>> {
        vec![sealed::seal(&log()[0]).unwrap()]
    }
}
