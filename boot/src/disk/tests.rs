//! Disks are checked by e2fsck, and read back by the reader that `diff` and `cat` use.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use sbx_store::content::{FileSource, TreeEditor, blob, dir, links, read};
use sbx_store::objects::{Body, Content, Device, DirId, Meta, Timestamp};
use sbx_store::storage::Objects;
use sbx_store::{Store, Task};
use sbx_work::capture::VmParts;
use sbx_work::ext4;
use tempfile::NamedTempFile;

use super::*;

fn with_writer(test: impl FnOnce(&Store, &Writer)) {
    let (dir, task) = (tempfile::tempdir().unwrap(), Task::new("test"));
    let store = Store::try_open(dir.path()).unwrap();
    test(&store, &Writer::new(store.objects(), &task));
}

fn file(writer: &Writer, bytes: &[u8]) -> Body {
    Body::File(Content::Blob(blob::write_bytes(writer, bytes).unwrap()))
}

/// More runs than one block of extents holds.
fn sparse_file(writer: &Writer) -> Body {
    let file = tempfile::tempfile().unwrap();
    (0..350).for_each(|run| file.write_all_at(b"data", run * 3 * BLOCK as u64).unwrap());
    let source = FileSource { file: &file, path: Path::new("sparse"), size: 4_400_001 };
    file.set_len(source.size).unwrap();
    Body::File(Content::Image(image::write(writer, &source, None).unwrap()))
}

fn random_meta(rng: &mut Rng) -> Meta {
    let acl = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\x07\0\0\0\
        \x04\0\x04\0\xff\xff\xff\xff\x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";
    let xattrs: [(&str, &[u8]); 4] = [
        ("security.capability", b"12345"),
        ("system.posix_acl_access", acl),
        ("user.empty", b""),
        ("user.z", &[7; 900]),
    ];
    let xattrs = xattrs.into_iter().map(|(name, value)| (name.into(), value.into()));
    Meta {
        mode: rng.u32(..0o10000),
        uid: rng.u32(..),
        gid: rng.u32(..),
        mtime: Timestamp { seconds: rng.i64(-(1 << 31)..1 << 32), nanos: rng.u32(..1_000_000_000) },
        xattrs: xattrs.filter(|_| rng.u8(..8) == 0).collect(),
    }
}

fn random_tree(writer: &Writer, rng: &mut Rng) -> Tree {
    let mut editor = TreeEditor::new(writer, None).unwrap();
    for index in 0..300 {
        let mut bytes = vec![0; rng.choice([0, 1, BLOCK, BLOCK + 1, 30_000]).unwrap()];
        rng.fill(&mut bytes);
        let device = Device { major: rng.u32(..500), minor: rng.u32(..500) };
        let body = match rng.u8(..9) {
            0 => Body::Symlink("t".repeat(rng.choice([1, 59, 60, 4095]).unwrap()).into()),
            1 => Body::CharDevice(device),
            2 => Body::BlockDevice(device),
            3 => Body::Fifo,
            _ => file(writer, &bytes),
        };
        let dir = rng.choice(["", "a/", "a/b/c/", "many/", "many/"]).unwrap();
        let path = format!("{dir}{index:03}{}", "n".repeat(rng.usize(..=252)));
        let meta = random_meta(rng);
        editor.set(path.as_bytes(), meta.clone(), body.clone()).unwrap();
        if rng.u8(..10) == 0 {
            let twin = format!("links/{index}");
            editor.set(twin.as_bytes(), meta, body).unwrap();
            editor.link(vec![path.into(), twin.into()]);
        }
    }
    editor.set(b"sparse", random_meta(rng), sparse_file(writer)).unwrap();
    editor.set_dir(b"lost+found", random_meta(rng)).unwrap();
    editor.finish().unwrap()
}

fn assert_same(objects: &dyn Objects, ours: DirId, theirs: DirId) {
    let [ours, theirs] = [ours, theirs].map(|id| dir::load(objects, id).unwrap());
    assert_eq!(ours.len(), theirs.len());
    let bytes = |content| read::to_vec(objects, content, usize::MAX).unwrap();
    for (ours, theirs) in ours.into_iter().zip(theirs) {
        assert_eq!((&ours.name, &ours.meta), (&theirs.name, &theirs.meta));
        match (ours.body, theirs.body) {
            (Body::Dir(ours), Body::Dir(theirs)) => assert_same(objects, ours, theirs),
            (Body::File(ours), Body::File(theirs)) => assert!(bytes(ours) == bytes(theirs)),
            (ours, theirs) => assert_eq!(ours, theirs),
        }
    }
}

fn as_file(objects: &dyn Objects, image: Image) -> NamedTempFile {
    let disk = NamedTempFile::new().unwrap();
    disk.as_file().set_len(image.len).unwrap();
    read::for_each_part(objects, Content::Image(image), 0..image.len, |offset, bytes| {
        disk.as_file().write_all_at(bytes, offset).unwrap();
        Ok(())
    })
    .unwrap();
    disk
}

fn run(program: &str, arguments: &[&str], disk: &NamedTempFile) -> String {
    let mut command = Command::new(program);
    command.env("PATH", "/usr/sbin:/sbin:/usr/bin").args(arguments).arg(disk.path());
    let output = command.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{report}");
    report
}

fn assert_sound(objects: &dyn Objects, image: Image) {
    let report = run("e2fsck", &["-fn"], &as_file(objects, image));
    assert!(!report.contains("? no"), "{report}");
}

#[test]
fn a_disk_is_sound_and_holds_its_tree() {
    for (seed, bytes) in [(1, 0), (2, DEFAULT_DISK_BYTES + 1)] {
        with_writer(|store, writer| {
            let tree = random_tree(writer, &mut Rng::with_seed(seed));
            writer.flush().unwrap();
            let image = write_disk(writer, &tree, bytes).unwrap();
            assert_eq!(write_disk(writer, &tree, bytes).unwrap(), image);
            let parts = VmParts { disks: [("d".into(), image)].into(), ..VmParts::default() };
            let machine = parts.write(writer, None).unwrap();
            writer.flush().unwrap();
            assert_sound(writer, image);

            let view = ext4::view(store, writer.task());
            let found = view.extract(&machine, b"disks/d/").unwrap();
            assert_same(&view, tree.root, found.root);
            assert_eq!(links::load(&view, &found).unwrap(), links::load(&view, &tree).unwrap());
        });
    }
}

#[test]
fn what_does_not_fit_is_named() {
    with_writer(|_, writer| {
        let disk_of = |path: &str, xattr: usize, count: usize| {
            let mut editor = TreeEditor::new(writer, None).unwrap();
            let xattrs = vec![("user.a".into(), vec![1; xattr].into())];
            for index in 0..count {
                let meta = Meta { xattrs: xattrs.clone(), ..Meta::default() };
                editor.set(format!("{path}{index}").as_bytes(), meta, Body::Fifo).unwrap();
            }
            write_disk(writer, &editor.finish().unwrap(), 0)
        };
        let failure = |outcome: Result<Image>| outcome.unwrap_err().to_string();
        assert!(failure(disk_of(&"n".repeat(255), 1, 1)).contains("name is too long"));
        assert!(failure(disk_of("big", BLOCK, 1)).contains("\"big0\": its xattrs"));
        assert!(failure(disk_of("f", 1, 8192)).contains("128 MiB"));
        let empty = disk_of("", 0, 0).unwrap();
        writer.flush().unwrap();
        assert_sound(writer, empty);
    });
}

#[test]
fn a_deleted_file_leaves_the_disk_unless_that_is_mounted() {
    with_writer(|_, writer| {
        let mut editor = TreeEditor::new(writer, None).unwrap();
        for (name, byte) in [("gone", 1), ("kept", 2)] {
            editor.set(name.as_bytes(), Meta::default(), file(writer, &[byte; 9 * BLOCK])).unwrap();
        }
        let tree = editor.finish().unwrap();
        writer.flush().unwrap();
        let before = write_disk(writer, &tree, 0).unwrap();
        writer.flush().unwrap();

        let disk = as_file(writer, before);
        for (request, pages_gone) in [("rm gone", 0), ("feature needs_recovery", 9)] {
            run("debugfs", &["-w", "-R", request], &disk);
            let source = FileSource { file: disk.as_file(), path: disk.path(), size: before.len };
            let stored = image::write(writer, &source, None).unwrap();
            let after = ext4::discard_free_blocks(writer, before, stored).unwrap();
            writer.flush().unwrap();
            let mut pages = [0; 2];
            read::for_each_part(writer, Content::Image(after), 0..after.len, |_, page| {
                (0..2).for_each(|at| pages[at] += u32::from(page == [at as u8 + 1; BLOCK]));
                Ok(())
            })
            .unwrap();
            assert_eq!(pages, [pages_gone, 9], "after {request}");
        }
    });
}
