//! A queue whose writer waits for a slow reader only briefly, and then spills to a nameless file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustix::fs::{MemfdFlags, Mode, OFlags};

use crate::{Error, ErrorKind, Result};

const MAX_BYTES_IN_MEMORY: usize = 8 << 20;
/// How long, in all, the writer waits for the reader.
const PATIENCE: Duration = Duration::from_millis(200);

enum Item {
    Held(Bytes),
    Spilled { file: Arc<File>, offset: u64, length: usize },
}

pub(super) struct Writer {
    items: Sender<Item>,
    /// The sizes of the held items that the reader has taken.
    taken: Receiver<usize>,
    held_bytes: usize,
    patience: Duration,
    spill: Option<(Arc<File>, u64)>,
}

pub(super) struct Reader {
    items: Receiver<Item>,
    taken: Sender<usize>,
}

pub(super) fn new() -> (Writer, Reader) {
    let (items, taken) = (mpsc::channel(), mpsc::channel());
    let writer =
        Writer { items: items.0, taken: taken.1, held_bytes: 0, patience: PATIENCE, spill: None };
    (writer, Reader { items: items.1, taken: taken.0 })
}

impl Writer {
    pub fn push(&mut self, bytes: Bytes) -> Result<()> {
        let item = if self.wait_for_room() {
            self.held_bytes += bytes.len();
            Item::Held(bytes)
        } else {
            self.spill(&bytes).map_err(spool_error)?
        };
        self.items
            .send(item)
            .map_err(|_| Error::new(ErrorKind::Cancelled, "nobody reads the output"))
    }

    fn wait_for_room(&mut self) -> bool {
        self.held_bytes -= self.taken.try_iter().sum::<usize>();
        while self.held_bytes > MAX_BYTES_IN_MEMORY {
            let started = Instant::now();
            let taken = self.taken.recv_timeout(self.patience);
            self.patience = self.patience.saturating_sub(started.elapsed());
            match taken {
                Ok(bytes) => self.held_bytes -= bytes,
                Err(_) => return false,
            }
        }
        true
    }

    fn spill(&mut self, bytes: &[u8]) -> io::Result<Item> {
        let (file, offset) = match self.spill.take() {
            Some(spill) => spill,
            None => (Arc::new(nameless_file()?), 0),
        };
        file.write_all_at(bytes, offset)?;
        self.spill = Some((Arc::clone(&file), offset + bytes.len() as u64));
        Ok(Item::Spilled { file, offset, length: bytes.len() })
    }
}

impl Iterator for Reader {
    type Item = Result<Bytes>;

    fn next(&mut self) -> Option<Result<Bytes>> {
        Some(match self.items.recv().ok()? {
            Item::Held(bytes) => {
                // The writer may have finished already.
                let _ = self.taken.send(bytes.len());
                Ok(bytes)
            }
            Item::Spilled { file, offset, length } => {
                let mut bytes = vec![0; length];
                file.read_exact_at(&mut bytes, offset).map(|()| bytes.into()).map_err(spool_error)
            }
        })
    }
}

fn nameless_file() -> io::Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = rustix::fs::open(std::env::temp_dir(), flags, Mode::RUSR | Mode::WUSR)
        .or_else(|_| rustix::fs::memfd_create("sbx-output", MemfdFlags::CLOEXEC))?;
    Ok(file.into())
}

fn spool_error(error: io::Error) -> Error {
    Error::failed(format!("cannot put output aside for a slow reader: {error}"))
        .with_hint("point TMPDIR at a directory with room")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_writer_finishes_before_anything_is_read() {
        let (mut writer, reader) = new();
        let items: Vec<Bytes> = (0..20).map(|fill| vec![fill; 1 << 20].into()).collect();
        items.iter().for_each(|item| writer.push(item.clone()).unwrap());
        assert!(writer.held_bytes <= MAX_BYTES_IN_MEMORY + (1 << 20));
        drop(writer);
        assert!(reader.map(Result::unwrap).eq(items));
    }
}
