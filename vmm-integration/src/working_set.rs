//! The pages that a guest touches right after a restore, kept so that the next restore can fetch
//! them in bulk. They are only a hint: losing or garbling them costs time and nothing else.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::Pid;

use crate::PAGE_SIZE;

/// More than this is a scan of all memory, which prefetching would only repeat.
const MAX_PREFETCH_BYTES: u64 = 256 << 20;

/// A set of pages, addressed by their offsets in the memory file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageSet {
    bits: Vec<u64>,
}

impl PageSet {
    pub fn insert(&mut self, bytes: Range<u64>) {
        for page in bytes.start / PAGE_SIZE..bytes.end.div_ceil(PAGE_SIZE) {
            let word = (page / 64) as usize;
            if word >= self.bits.len() {
                self.bits.resize(word + 1, 0);
            }
            self.bits[word] |= 1 << (page % 64);
        }
    }

    pub fn contains(&self, offset: u64) -> bool {
        let page = offset / PAGE_SIZE;
        let word = self.bits.get((page / 64) as usize);
        word.is_some_and(|word| word >> (page % 64) & 1 == 1)
    }

    pub fn bytes(&self) -> u64 {
        let pages = self.bits.iter().map(|word| u64::from(word.count_ones()));
        pages.sum::<u64>() * PAGE_SIZE
    }

    /// The set as runs of bytes, in order, or nothing if it is too large to be worth fetching.
    pub fn ranges(&self) -> Vec<Range<u64>> {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        if self.bytes() > MAX_PREFETCH_BYTES {
            return ranges;
        }
        for (index, word) in (0..).zip(&self.bits).filter(|(_, word)| **word != 0) {
            for bit in (0..64).filter(|bit| word >> bit & 1 == 1) {
                let start = (index * 64 + bit) * PAGE_SIZE;
                match ranges.last_mut() {
                    Some(last) if last.end == start => last.end += PAGE_SIZE,
                    _ => ranges.push(start..start + PAGE_SIZE),
                }
            }
        }
        ranges
    }

    /// What was saved at `path`, cut to a memory of `memory_bytes`.
    pub fn load(path: &Path, memory_bytes: u64) -> Self {
        let json = fs::read(path).unwrap_or_default();
        let ranges: Vec<(u64, u64)> = serde_json::from_slice(&json).unwrap_or_default();
        let (mut set, mut total) = (Self::default(), 0);
        for (start, end) in ranges {
            let end = end.min(memory_bytes);
            // A hint may come from a remote, and must not cost more than it could save.
            total = end.saturating_sub(start).saturating_add(total);
            if total > MAX_PREFETCH_BYTES {
                return Self::default();
            }
            set.insert(start..end);
        }
        set
    }

    /// Keeps an earlier hint where this set gives none.
    pub fn save(&self, path: &Path) {
        let ranges: Vec<_> = self.ranges().iter().map(|r| (r.start, r.end)).collect();
        if !ranges.is_empty()
            && let Err(error) = fs::write(path, serde_json::json!(ranges).to_string())
        {
            tracing::debug!(?path, %error, "cannot save a working set");
        }
    }

    /// The pages of a memory file that a process has mapped in. Its page tables know this even of
    /// pages that were in the page cache already, for which no read reached us.
    pub fn mapped_by(pid: Pid, is_memory_file: impl Fn(&str) -> bool) -> io::Result<Self> {
        const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        let maps = fs::read(format!("/proc/{pid}/maps"))?;
        let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
        let mut set = Self::default();
        let mut entries = vec![0; 8 << 13];
        let maps = String::from_utf8_lossy(&maps);
        let mappings = maps.lines().filter(|line| is_memory_file(line));
        for (addresses, offset) in mappings.filter_map(parse_mapping) {
            let pages = (addresses.end - addresses.start) / PAGE_SIZE;
            for first in (0..pages).step_by(entries.len() / 8) {
                let count = (entries.len() / 8).min((pages - first) as usize);
                let entries = &mut entries[..count * 8];
                pagemap.read_exact_at(entries, (addresses.start / PAGE_SIZE + first) * 8)?;
                for (page, entry) in (first..).zip(entries.as_chunks().0) {
                    if u64::from_ne_bytes(*entry) & PRESENT_OR_SWAPPED != 0 {
                        let start = offset + page * PAGE_SIZE;
                        set.insert(start..start + PAGE_SIZE);
                    }
                }
            }
        }
        Ok(set)
    }
}

/// The addresses and file offset in a line of `/proc/PID/maps`.
fn parse_mapping(line: &str) -> Option<(Range<u64>, u64)> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    Some((hex(start)?..hex(end)?, hex(fields.nth(1)?)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_set_comes_back_and_matches_a_plain_model() {
        let mut rng = fastrand::Rng::with_seed(5);
        let (mut set, mut model) = (PageSet::default(), [false; 600]);
        for _ in 0..60 {
            let (first, count) = (rng.u64(..590), rng.u64(..10));
            set.insert(first * PAGE_SIZE..(first + count) * PAGE_SIZE);
            model[first as usize..][..count as usize].fill(true);
        }
        let dir = tempfile::tempdir().unwrap();
        set.save(&dir.path().join("hint"));
        let loaded = PageSet::load(&dir.path().join("hint"), 500 * PAGE_SIZE);
        for (page, expected) in (0..).zip(model) {
            assert_eq!(set.contains(page * PAGE_SIZE + 7), expected);
            assert_eq!(loaded.contains(page * PAGE_SIZE), expected && page < 500);
        }
    }

    #[test]
    fn a_garbled_hint_is_no_hint() {
        let dir = tempfile::tempdir().unwrap();
        let endless = serde_json::json!(vec![(0, 1 << 20); 1000]).to_string();
        for garbage in ["[[0, 40", "[[18446744073709551615, 3]]", &endless] {
            fs::write(dir.path().join("hint"), garbage).unwrap();
            assert_eq!(PageSet::load(&dir.path().join("hint"), 1 << 20).bytes(), 0);
        }
    }
}
