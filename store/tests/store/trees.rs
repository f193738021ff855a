//! Directories, split ones above all.

use sbx_store::content::dir;
use sbx_store::objects::{Body, Entry};

use crate::{Fixture, entry};

fn many(count: usize) -> Vec<Entry> {
    (0..count)
        .map(|at| entry(&format!("file-{at:06}"), Body::Symlink(at.to_string().into())))
        .collect()
}

#[test]
fn directories_of_every_size_read_back() {
    let fixture = Fixture::new();
    for count in [0, 1, 128, 129, 700, 20_000] {
        let (writer, entries) = (fixture.writer(), many(count));
        let id = dir::write(&writer, &entries, None).unwrap();
        assert_eq!(dir::load(&writer, id).unwrap(), entries);
        for entry in entries.iter().step_by(97) {
            assert_eq!(dir::find(&writer, id, &entry.name).unwrap().as_ref(), Some(entry));
        }
        for absent in ["a", "file-000000x", "z"] {
            assert_eq!(dir::find(&writer, id, absent.as_bytes()).unwrap(), None);
        }
    }
}

#[test]
fn one_entry_of_a_huge_directory_rewrites_little() {
    let (fixture, mut entries) = (Fixture::new(), many(20_000));
    let first = fixture.writer();
    let id = dir::write(&first, &entries, None).unwrap();
    first.flush().unwrap();
    entries.remove(12_345);
    let second = fixture.writer();
    dir::write(&second, &entries, Some(id)).unwrap();
    assert!(second.flush().unwrap().objects <= 4);
}

#[test]
fn names_that_could_leave_the_tree_are_refused() {
    let fixture = Fixture::new();
    for name in ["", ".", "..", "a/b", "a\0"] {
        assert!(
            dir::write(&fixture.writer(), &[entry(name, Body::Fifo)], None).is_err(),
            "{name:?}"
        );
    }
}
