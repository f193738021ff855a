//! Fills one VM's memory, a fault at a time.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use nix::errno::Errno;

use super::PageSource;
use super::handshake::Region;
use super::ioctl::{Event, Uffd};
use crate::PAGE_SIZE;
use crate::error::{Context, Error, Result};
use crate::working_set::PageSet;

/// A fault fills its aligned neighbourhood, which is about what the store decodes for it anyway.
const CLUSTER_BYTES: u64 = 64 << 10;

/// Whether a fill got to its end.
#[derive(PartialEq, Eq)]
enum Filled {
    All,
    /// The kernel wants a removal to be read first.
    Interrupted,
}

pub(super) struct Pager {
    pub uffd: Uffd,
    regions: Vec<Region>,
    source: Arc<dyn PageSource>,
    /// File offsets that the guest waits for.
    faults: VecDeque<u64>,
    /// File ranges to fill while it waits for none.
    ahead: VecDeque<Range<u64>>,
    /// Pages that must read as zeros from now on, whatever the snapshot holds.
    removed: PageSet,
    /// The same, for the pager that takes over from this one.
    journal: Option<File>,
    /// What is filled ahead will get no second chance.
    is_leaving: bool,
    buffer: Vec<u8>,
}

impl Pager {
    pub fn new(uffd: Uffd, regions: Vec<Region>, source: Arc<dyn PageSource>) -> Self {
        Self {
            uffd,
            regions,
            source,
            faults: VecDeque::new(),
            ahead: VecDeque::new(),
            removed: PageSet::default(),
            journal: None,
            is_leaving: false,
            buffer: Vec::new(),
        }
    }

    /// Goes on from where an earlier pager with this journal, if there was one, left off.
    pub fn take_over(&mut self, journal: &Path) -> Result<()> {
        let opened = File::options().read(true).append(true).create(true).open(journal);
        let (mut file, mut bytes) = (opened.at("open", journal)?, Vec::new());
        file.read_to_end(&mut bytes).at("read", journal)?;
        for [start, end] in bytes.as_chunks().0.as_chunks().0 {
            self.removed.insert(u64::from_le_bytes(*start)..u64::from_le_bytes(*end));
        }
        self.journal = Some(file);
        // It may have read faults that it never served.
        let wake = |region: &Region| self.uffd.wake(region.address, region.size);
        self.regions.iter().try_for_each(wake).doing("wake a VM")
    }

    pub fn fill_ahead(&mut self, ranges: impl IntoIterator<Item = Range<u64>>) {
        self.ahead.extend(ranges);
    }

    pub fn is_idle(&self) -> bool {
        self.faults.is_empty() && self.ahead.is_empty()
    }

    /// Serves the waiting faults, telling `touched` of each, and then one cluster ahead.
    pub fn step(&mut self, mut touched: impl FnMut(Range<u64>)) -> Result<()> {
        // Every removal is applied before any fault is served, since their order is not kept.
        for event in self.uffd.events().doing("read the userfaultfd")? {
            match event {
                Event::Fault(address) => self.faults.push_back(self.offset_of(address)?),
                Event::Removed(range) => self.remove(range)?,
            }
        }
        while let Some(&offset) = self.faults.front() {
            let cluster = self.cluster_at(offset);
            if self.fill(cluster.clone())? == Filled::Interrupted {
                return Ok(());
            }
            touched(cluster);
            self.faults.pop_front();
        }
        if let Some(range) = self.ahead.pop_front() {
            let cluster = self.cluster_at(range.start);
            let rest = match self.fill(cluster.clone()) {
                Ok(Filled::All) if cluster.is_empty() => cluster,
                Ok(Filled::All) => cluster.end..range.end,
                Ok(Filled::Interrupted) => range,
                // The guest may never ask for these pages.
                Err(Error::Store(_)) if !self.is_leaving => 0..0,
                Err(error) => return Err(error),
            };
            if !rest.is_empty() {
                self.ahead.push_front(rest);
            }
        }
        Ok(())
    }

    /// Fills everything and lets go, so that the VM runs on with no page server.
    pub fn release(&mut self) -> Result<()> {
        let whole = self.regions.iter().map(|r| r.offset..r.offset + r.size);
        (self.ahead, self.is_leaving) = (whole.collect(), true);
        while !self.is_idle() {
            self.step(drop)?;
        }
        for region in &self.regions {
            let unregistered = self.uffd.unregister(region.address, region.size);
            unregistered.doing("release a VM's memory")?;
        }
        self.uffd.events().doing("read the userfaultfd").map(drop)
    }

    fn offset_of(&self, address: u64) -> Result<u64> {
        let holds = |r: &&Region| (r.address..r.address + r.size).contains(&address);
        let region = self.regions.iter().find(holds).ok_or_else(|| {
            Error::invalid("page fault", format!("{address:#x} is not guest memory"))
        })?;
        Ok(region.offset + (address - region.address))
    }

    fn region_at(&self, offset: u64) -> Option<Region> {
        let mut regions = self.regions.iter().copied();
        regions.find(|region| (region.offset..region.offset + region.size).contains(&offset))
    }

    /// Empty for an offset that is in no region.
    fn cluster_at(&self, offset: u64) -> Range<u64> {
        let Some(region) = self.region_at(offset) else {
            return 0..0;
        };
        let size = CLUSTER_BYTES.max(region.page_size);
        let start = offset - (offset - region.offset) % size;
        start..(start + size).min(region.offset + region.size)
    }

    fn remove(&mut self, addresses: Range<u64>) -> Result<()> {
        for region in &self.regions {
            let start = addresses.start.max(region.address);
            let end = addresses.end.min(region.address + region.size);
            if start < end {
                let offset = region.offset + (start - region.address);
                let range = offset..offset + (end - start);
                let is_new = range
                    .clone()
                    .step_by(PAGE_SIZE as usize)
                    .any(|page| !self.removed.contains(page));
                if let Some(journal) = self.journal.as_mut().filter(|_| is_new) {
                    let record = [range.start, range.end].map(u64::to_le_bytes);
                    journal.write_all(record.as_flattened()).doing("note a guest's freed pages")?;
                }
                self.removed.insert(range);
            }
        }
        Ok(())
    }

    fn fill(&mut self, cluster: Range<u64>) -> Result<Filled> {
        let region = self.region_at(cluster.start);
        let Some(region) = region.filter(|_| !cluster.is_empty()) else {
            return Ok(Filled::All);
        };
        self.buffer.resize((cluster.end - cluster.start) as usize, 0);
        self.source.read(cluster.start, &mut self.buffer)?;
        let offsets = cluster.clone().step_by(PAGE_SIZE as usize);
        for (offset, page) in offsets.zip(self.buffer.chunks_mut(PAGE_SIZE as usize)) {
            if self.removed.contains(offset) {
                page.fill(0);
            }
        }

        let page_size = region.page_size as usize;
        // A huge page never equals this, so it is always copied.
        let is_zero = |page: &[u8]| page == [0; PAGE_SIZE as usize];
        let mut address = region.address + (cluster.start - region.offset);
        let mut rest = &self.buffer[..];
        while !rest.is_empty() {
            let zeros = is_zero(&rest[..page_size]);
            let alike = rest.chunks(page_size).take_while(|p| is_zero(p) == zeros);
            let run = &rest[..alike.count() * page_size];
            let result = if zeros {
                self.uffd.zero(address, run.len() as u64)
            } else {
                self.uffd.copy(address, run)
            };
            let done = match result {
                Ok(done) => done,
                Err(Errno::EEXIST) => region.page_size,
                Err(Errno::EAGAIN) => return Ok(Filled::Interrupted),
                // The process is ending, and nobody waits for these pages.
                Err(Errno::ESRCH) => break,
                // The run spans two mappings, or this page is no longer ours to fill.
                Err(Errno::ENOENT) => match self.uffd.copy(address, &run[..page_size]) {
                    Err(Errno::EAGAIN) => return Ok(Filled::Interrupted),
                    Ok(_) | Err(Errno::ENOENT | Errno::EEXIST | Errno::ESRCH) => region.page_size,
                    Err(errno) => return Err(errno).doing("fill a guest page"),
                },
                Err(errno) => return Err(errno).doing("fill a guest page"),
            };
            address += done;
            rest = &rest[done as usize..];
        }
        Ok(Filled::All)
    }
}
