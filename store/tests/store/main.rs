//! The store through its own interface.

mod content;
mod golden;
mod trees;

use std::ops::Range;

use sbx_store::content::Source;
use sbx_store::objects::{Body, Entry, Meta, Timestamp};
use sbx_store::{Result, Store, Task};

struct Fixture {
    store: Store,
    task: Task,
    _dir: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { store: Store::try_open(dir.path()).unwrap(), task: Task::new("test"), _dir: dir }
    }

    fn writer(&self) -> sbx_store::storage::Writer<'_> {
        sbx_store::storage::Writer::new(self.store.objects(), &self.task)
    }
}

/// Bytes in memory, of which only `extents` count as data.
struct Sparse<'a> {
    bytes: &'a [u8],
    extents: Vec<Range<u64>>,
}

fn dense(bytes: &[u8]) -> Sparse<'_> {
    Sparse { bytes, extents: Vec::from_iter(Some(0..bytes.len() as u64)) }
}

impl Source for Sparse<'_> {
    fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(self.extents.clone())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        buffer.copy_from_slice(&self.bytes[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

/// Incompressible, and the same on every machine and release.
fn noise(seed: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn entry(name: &str, body: Body) -> Entry {
    let mtime = Timestamp { seconds: 1_700_000_000, nanos: 5 };
    Entry {
        name: name.into(),
        meta: Meta { mode: 0o644, uid: 1000, gid: 100, mtime, xattrs: Vec::new() },
        body,
    }
}
