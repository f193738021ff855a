//! Talking to the guest of `guest.c`, and knowing what it should answer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::{Deref, Range};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

pub use crate::common::PAGE;
use crate::common::{Dir, noise, read_at};

/// The first page that the guest does not use for itself.
pub const FREE_PAGE: u64 = 0x2000;
/// Few, since a guest whose code is emulated takes milliseconds to checksum one.
pub const DISK_BLOCKS: u64 = 16;

/// What `fill` in `guest.c` writes.
pub fn pattern(index: u64, seed: u64) -> Vec<u8> {
    let word = seed.wrapping_mul(index.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1);
    word.to_le_bytes().repeat(PAGE as usize / 8)
}

pub fn checksum(sum: u64, page: &[u8]) -> u64 {
    let words = page.as_chunks().0.iter().map(|w| u64::from_le_bytes(*w));
    words.fold(sum, |sum, word| sum.wrapping_mul(31).wrapping_add(word))
}

pub fn first_word(page: &[u8]) -> u64 {
    u64::from_le_bytes(*page.first_chunk().unwrap())
}

/// What a guest's memory and disk must hold. It is kept apart from sbx and from the VM.
#[derive(Clone, Default)]
pub struct Model {
    pub pages: BTreeMap<u64, Vec<u8>>,
    pub blocks: BTreeMap<u64, Vec<u8>>,
    pub fills: u64,
}

impl Model {
    /// A block as it is before the guest writes to it.
    pub fn first_content(block: u64) -> Vec<u8> {
        noise(block, PAGE)
    }

    pub fn disk(&self) -> Vec<u8> {
        let block =
            |index| self.blocks.get(&index).cloned().unwrap_or_else(|| Self::first_content(index));
        (0..DISK_BLOCKS).flat_map(block).collect()
    }
}

/// A directory with a `console.in` and a `console.log`, and what the guest behind them has done.
pub struct Guest {
    pub dir: Dir,
    pub model: Model,
}

impl Guest {
    /// Sends one command and returns its reply.
    #[track_caller]
    pub fn ask(&self, command: &str) -> u64 {
        let log = self.join("console.log");
        let start = fs::metadata(&log).unwrap().len();
        let mut options = File::options();
        let input = options.write(true).custom_flags(nix::libc::O_NONBLOCK);
        let input = input.open(self.join("console.in"));
        let mut input = input.expect("no VM reads the console");
        input.write_all(format!("{command}\n").as_bytes()).unwrap();
        let asked = Instant::now();
        loop {
            let new = read_at(&log, start, fs::metadata(&log).unwrap().len() - start);
            let new = String::from_utf8_lossy(&new);
            if let Some(reply) = new.strip_prefix('=').and_then(|r| r.strip_suffix('\n')) {
                return u64::from_str_radix(reply, 16).unwrap();
            }
            let waited = asked.elapsed();
            assert!(waited < Duration::from_secs(60), "{command:?} got {new:?}");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[track_caller]
    pub fn write_memory(&mut self, pages: Range<u64>, seed: u64) {
        self.fill('w', pages.clone(), seed);
        self.model.pages.extend(pages.map(|page| (page, pattern(page, seed))));
    }

    #[track_caller]
    pub fn write_disk(&mut self, blocks: Range<u64>, seed: u64) {
        self.fill('W', blocks.clone(), seed);
        self.model.blocks.extend(blocks.map(|block| (block, pattern(block, seed))));
    }

    /// Changes some memory and some of the disk, differently for each seed.
    #[track_caller]
    pub fn work(&mut self, seed: u64) {
        let (page, block) = (FREE_PAGE + seed % 5 * 3, seed % 7 * 2);
        self.write_memory(page..page + 4, seed);
        self.write_disk(block..block + 3, seed);
    }

    #[track_caller]
    fn fill(&mut self, command: char, range: Range<u64>, seed: u64) {
        self.model.fills += 1;
        let (first, count) = (range.start, range.end - range.start);
        let reply = self.ask(&format!("{command} {first:x} {count:x} {seed:x}"));
        assert_eq!(reply, self.model.fills, "the count of fills");
    }

    #[track_caller]
    pub fn assert_memory(&self, pages: Range<u64>) {
        let zeros = vec![0; PAGE as usize];
        let contents = pages.clone().map(|page| self.model.pages.get(&page).unwrap_or(&zeros));
        let expected = contents.fold(0, |sum, page| checksum(sum, page));
        let command = format!("s {:x} {:x}", pages.start, pages.end - pages.start);
        assert_eq!(self.ask(&command), expected, "memory pages {pages:x?}");
    }

    /// Checks the device state, the whole disk, and the pages that [`Self::work`] uses.
    #[track_caller]
    pub fn assert_intact(&self) {
        assert_eq!(self.ask("n"), self.model.fills, "the count of fills");
        self.assert_memory(FREE_PAGE..FREE_PAGE + 16);
        let on_disk = self.ask(&format!("S 0 {DISK_BLOCKS:x}"));
        assert_eq!(on_disk, checksum(0, &self.model.disk()), "the disk");
    }

    /// Commits the workspace.
    #[track_caller]
    pub fn commit(&self) -> Saved {
        self.saved_as(self.sbx("commit -q").line())
    }

    pub fn saved_as(&self, id: impl ToString) -> Saved {
        let (id, model) = (id.to_string(), self.model.clone());
        Saved { id, model }
    }

    /// Checks that the guest has gone back to `saved`, and goes on from there.
    #[track_caller]
    pub fn assert_back_at(&mut self, saved: &Saved) {
        self.model = saved.model.clone();
        self.assert_intact();
    }
}

impl Deref for Guest {
    type Target = Dir;

    fn deref(&self) -> &Dir {
        &self.dir
    }
}

/// A commit, and what the guest held at the time.
#[derive(Clone)]
pub struct Saved {
    pub id: String,
    pub model: Model,
}
