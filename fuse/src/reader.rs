//! Reading stored files for every mount of a store, and reading ahead of sequential readers.
//!
//! The kernel's own read-ahead keeps only one or two requests in flight, which leaves decoding and
//! hashing on one core. Nothing is fetched from a remote for this: fetches have a read-ahead of
//! their own, which would take these guesses for demand and double them.

use std::collections::VecDeque;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use sbx_store::Result;
use sbx_store::content::read;
use sbx_store::objects::Content;
use sbx_store::storage::Objects;

const BLOCK: u64 = 256 << 10;
const MAX_BLOCKS: usize = 128;
const BLOCKS_AHEAD: u64 = 8;
const MAX_STREAMS: usize = 64;
const MAX_THREADS: usize = 8;
/// A reader counts as sequential after this many bytes; page faults seldom get there.
const SEQUENTIAL_BYTES: u64 = 512 << 10;

type Source = Arc<dyn Objects + Send>;

#[derive(Clone)]
pub(crate) struct Reader {
    objects: Source,
    /// The same objects, but for those that would have to be fetched.
    local: Source,
    ahead: Arc<ReadAhead>,
}

#[derive(Default)]
struct ReadAhead {
    recent: Mutex<Recent>,
    queue: OnceLock<SyncSender<Weak<Block>>>,
}

/// Both oldest first.
#[derive(Default)]
struct Recent {
    streams: VecDeque<Stream>,
    blocks: VecDeque<Arc<Block>>,
}

struct Stream {
    content: Content,
    end: u64,
    bytes_read: u64,
    /// The first block that has not been asked for.
    next_block: u64,
}

struct Block {
    content: Content,
    number: u64,
    /// `None` when the packs lack some. The read that needs those very bytes fetches them, or fails.
    bytes: OnceLock<Option<Vec<u8>>>,
}

impl Block {
    /// Whoever comes first does the work.
    fn load(&self, local: &dyn Objects) -> Option<&[u8]> {
        let load = || {
            let mut bytes = vec![0; BLOCK as usize];
            read::read_at(local, self.content, self.number * BLOCK, &mut bytes).ok()?;
            Some(bytes)
        };
        self.bytes.get_or_init(load).as_deref()
    }
}

impl Reader {
    pub fn new(objects: Source, local: Source) -> Self {
        Self { objects, local, ahead: Arc::default() }
    }

    pub fn objects(&self) -> &dyn Objects {
        &*self.objects
    }

    /// Drops what was read ahead.
    pub fn forget(&self) {
        *self.ahead.recent.lock() = Recent::default();
    }

    /// Up to `len` bytes: fewer only at the end of the content.
    pub fn read(&self, content: Content, offset: u64, len: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; content.size().saturating_sub(offset).min(len.into()) as usize];
        self.fill(content, offset, &mut bytes).map(|()| bytes)
    }

    /// Fills `buffer`, which lies within the content.
    pub fn fill(&self, content: Content, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        for block in self.follow(content, offset, offset + buffer.len() as u64) {
            let Some(bytes) = block.load(&*self.local) else {
                break;
            };
            let bytes = &bytes[(offset % BLOCK) as usize..];
            let (part, rest) = buffer.split_at_mut(bytes.len().min(buffer.len()));
            part.copy_from_slice(&bytes[..part.len()]);
            (offset, buffer) = (offset + part.len() as u64, rest);
        }
        read::read_at(self.objects(), content, offset, buffer).map(drop)
    }

    /// Notes a read, and returns the blocks at its start that were read ahead.
    fn follow(&self, content: Content, start: u64, end: u64) -> Vec<Arc<Block>> {
        if content.size() <= SEQUENTIAL_BYTES || start == end {
            return Vec::new();
        }
        let mut recent = self.ahead.recent.lock();
        // Several threads take requests, so they arrive only roughly in order.
        let continues = |old: &Stream| old.content == content && old.end.abs_diff(start) <= BLOCK;
        let known = recent.streams.iter().rposition(continues);
        let new = Stream { content, end, bytes_read: 0, next_block: 0 };
        let mut stream = known.and_then(|at| recent.streams.remove(at)).unwrap_or(new);
        stream.end = stream.end.max(end);
        if stream.bytes_read >= SEQUENTIAL_BYTES {
            let first = end.div_ceil(BLOCK);
            let last = content.size().div_ceil(BLOCK).min(first + BLOCKS_AHEAD);
            for number in first.max(stream.next_block)..last {
                let block = Arc::new(Block { content, number, bytes: OnceLock::new() });
                let queue = self.ahead.queue.get_or_init(|| start_threads(&self.local));
                // With the queue full, the reader loads the block when it gets there.
                let _ = queue.try_send(Arc::downgrade(&block));
                push_bounded(&mut recent.blocks, block, MAX_BLOCKS);
            }
            stream.next_block = stream.next_block.max(last);
        }
        stream.bytes_read += end - start;
        push_bounded(&mut recent.streams, stream, MAX_STREAMS);
        let find = |number| {
            let is_it = |block: &&Arc<Block>| block.number == number && block.content == content;
            recent.blocks.iter().rfind(is_it).cloned()
        };
        (start / BLOCK..end.div_ceil(BLOCK)).map_while(find).collect()
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}

/// They end with the reader.
fn start_threads(local: &Source) -> SyncSender<Weak<Block>> {
    let (queue, jobs) = mpsc::sync_channel::<Weak<Block>>(MAX_BLOCKS);
    let jobs = Arc::new(Mutex::new(jobs));
    for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
        let (jobs, local) = (Arc::clone(&jobs), Arc::clone(local));
        let _ = std::thread::Builder::new().name("read-ahead".into()).spawn(move || {
            for block in std::iter::from_fn(|| jobs.lock().recv().ok()) {
                block.upgrade().inspect(|block| _ = block.load(&*local));
            }
        });
    }
    queue
}
