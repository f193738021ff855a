//! Ids are the format. If one of these changes, existing stores no longer deduplicate.

use sbx_store::content::{blob, dir, image, links, read};
use sbx_store::objects::{Body, Commit, Content, Device, Kind, Timestamp, Tree};

use crate::{Fixture, dense, entry, noise};

#[test]
fn a_chunk_id_is_keyed_blake3() {
    let expected = blake3::keyed_hash(b"sbx object id: chunk............", b"hello");
    assert_eq!(Kind::Chunk.id_of(b"hello").0, *expected.as_bytes());
}

#[test]
fn cut_points_are_pinned() {
    let fixture = Fixture::new();
    let writer = fixture.writer();
    let bytes = [noise("cut", 200_000), vec![0; 100_000], vec![7; 200_000]].concat();
    let content = Content::Blob(blob::write(&writer, &dense(&bytes), None).unwrap());
    let mut pieces = Vec::new();
    read::for_each(&writer, content, 0..u64::MAX, |piece| {
        pieces.push((piece.offset, piece.len));
        Ok(())
    })
    .unwrap();
    assert_eq!(
        pieces,
        [
            (0, 19066),
            (19066, 32750),
            (51816, 41803),
            (93619, 107085),
            (299008, 131072),
            (430080, 69920)
        ]
    );
}

#[test]
fn the_id_of_a_commit_with_every_kind_of_entry_is_pinned() {
    let fixture = Fixture::new();
    let writer = fixture.writer();
    let bytes = [noise("a", 3 << 20), vec![0; 1 << 20], noise("b", 5000)].concat();
    let file =
        |bytes| Body::File(Content::Blob(blob::write(&writer, &dense(bytes), None).unwrap()));
    let wide: Vec<_> = (0..9000).map(|at| entry(&format!("{at:04}"), Body::Fifo)).collect();
    let mut entries = vec![
        entry("block", Body::BlockDevice(Device { major: 8, minor: 300 })),
        entry("char", Body::CharDevice(Device { major: 1, minor: 3 })),
        entry("empty", file(b"")),
        entry(
            "image",
            Body::File(Content::Image(image::write(&writer, &dense(&bytes), None).unwrap())),
        ),
        entry("large", file(&bytes)),
        entry("small", file(b"hello\n")),
        entry("symlink", Body::Symlink("small".into())),
        entry("twin", file(b"hello\n")),
        entry("wide", Body::Dir(dir::write(&writer, &wide, None).unwrap())),
    ];
    entries[2].meta.xattrs.push(("user.key".into(), "value".into()));
    let tree = Tree {
        meta: entries[0].meta.clone(),
        root: dir::write(&writer, &entries, None).unwrap(),
        links: links::write(&writer, vec![vec!["twin".into(), "small".into()]]).unwrap(),
    };
    let commit = Commit {
        tree,
        parents: vec!["ab".repeat(32).parse().unwrap()],
        generation: 2,
        time: Timestamp { seconds: 1_800_000_000, nanos: 1 },
        author: "agent".into(),
        message: "golden".into(),
        metadata: [("step".into(), "1".into())].into(),
        machine: Some("{}".into()),
        unsettled: vec!["large".into()],
        attachments: None,
    };
    let id = Kind::Commit.id_of(&commit.encode());
    assert_eq!(id.to_string(), "a0683681239ca776af73e00ee28482ab869857c1bf639b2cfc678d9b8868de8a");
    assert_eq!(Commit::decode(sbx_store::objects::CommitId(id), &commit.encode()).unwrap(), commit);
}
