//! Leaving a disk's free blocks out of a commit. Firecracker's disks have no discard request.

use std::ops::Range;

use sbx_store::Result;
use sbx_store::content::{PAGE_BYTES, Source, image, read};
use sbx_store::objects::{Content, Image};
use sbx_store::storage::Writer;

use super::DiskError;
use super::device::Device;
use super::filesystem::Filesystem;

const PAGE: u64 = PAGE_BYTES as u64;
/// A freeze rewrites the superblocks of the filesystem and of its journal. A deletion writes more.
const IDLE_BYTES: u64 = 2 * PAGE;

/// `disk` with zeros in the free blocks of the groups that have changed since `previous`.
///
/// Only a frozen or unmounted filesystem is changed: any other may have written to blocks that
/// its bitmaps on the disk still show as free.
pub fn discard_free_blocks(writer: &Writer, previous: Image, disk: Image) -> Result<Image> {
    let changed = image::changed_ranges(writer, previous, disk)?;
    if changed.iter().map(|range| range.end - range.start).sum::<u64>() <= IDLE_BYTES {
        return Ok(disk);
    }
    writer.flush()?;
    match stored_but_free(writer, disk, &changed) {
        Ok(ranges) => image::write_over(writer, &Zeros { size: disk.len, ranges }, disk),
        Err(error) if error.fault::<DiskError>().is_some() => Ok(disk),
        Err(error) => Err(error),
    }
}

fn stored_but_free(
    writer: &Writer,
    disk: Image,
    changed: &[Range<u64>],
) -> Result<Vec<Range<u64>>> {
    let filesystem = Filesystem::open(Device::new(writer, writer.task(), disk))?;
    let (layout, mut ranges) = (&filesystem.superblock, Vec::new());
    let is_in_pages =
        (layout.block_bytes, layout.blocks_per_cluster, layout.first_block) == (PAGE, 1, 0);
    if layout.was_mounted() || !is_in_pages || filesystem.device.window.start != 0 {
        return Ok(ranges);
    }
    let has_changed = |blocks: &Range<u64>| {
        let next = changed.get(changed.partition_point(|range| range.end <= blocks.start * PAGE));
        next.is_some_and(|range| range.start < blocks.end * PAGE)
    };
    for number in 0..layout.groups {
        let Some(place) = filesystem.group(number)?.block_bitmap else { continue };
        filesystem.check_blocks(place, 1)?;
        let first = u64::from(number) * layout.blocks_per_group;
        let blocks = first..layout.blocks.min(first + layout.blocks_per_group);
        if has_changed(&blocks) || has_changed(&(place..place + 1)) {
            let used = filesystem.bitmap(Some(place))?;
            read::for_each(
                writer,
                Content::Image(disk),
                first * PAGE..blocks.end * PAGE,
                |page| {
                    let is_free = !used.has(page.offset / PAGE - first);
                    ranges.extend(is_free.then_some(page.offset..page.offset + PAGE));
                    Ok(())
                },
            )?;
        }
    }
    Ok(ranges)
}

struct Zeros {
    size: u64,
    ranges: Vec<Range<u64>>,
}

impl Source for Zeros {
    fn size(&self) -> u64 {
        self.size
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(self.ranges.clone())
    }

    fn read_at(&self, buffer: &mut [u8], _: u64) -> Result<()> {
        buffer.fill(0);
        Ok(())
    }
}
