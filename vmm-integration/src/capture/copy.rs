//! A copy of a plain disk file as it is during a pause.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::staging::{data_ranges, scratch_file};
use crate::error::{Context, Result};

/// Reflinks `disk` into the first of `near` that can share its blocks. Failing that, copies its
/// data into `spill`, and the pause lasts as long as the copy.
pub(crate) fn freeze(disk: &File, near: &[&Path], spill: &Path) -> Result<File> {
    for dir in near {
        if let Ok(clone) = scratch_file(dir)
            && rustix::fs::ioctl_ficlone(&clone, disk).is_ok()
        {
            return Ok(clone);
        }
    }
    let copy = scratch_file(spill)?;
    copy_sparse(disk, &copy).at("copy a drive into", spill)?;
    Ok(copy)
}

fn copy_sparse(mut from: &File, to: &File) -> io::Result<()> {
    // A block device has no length in its metadata, and no holes to ask about.
    let length = from.seek(SeekFrom::End(0))?;
    to.set_len(length)?;
    let mut buffer = vec![0; 1 << 20];
    for range in data_ranges(from).unwrap_or_else(|_| std::iter::once(0..length).collect()) {
        for offset in range.clone().step_by(buffer.len()) {
            let size = (range.end - offset).min(buffer.len() as u64) as usize;
            from.read_exact_at(&mut buffer[..size], offset)?;
            to.write_all_at(&buffer[..size], offset)?;
        }
    }
    Ok(())
}

/// Whether files in `dir` can share blocks.
pub(crate) fn can_reflink(dir: &Path) -> Result<bool> {
    let (original, clone) = (scratch_file(dir)?, scratch_file(dir)?);
    original.write_all_at(&[1; 4096], 0).at("write in", dir)?;
    Ok(rustix::fs::ioctl_ficlone(&clone, &original).is_ok())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_frozen_disk_keeps_its_holes_and_ignores_later_writes() {
        let dir = tempfile::tempdir().unwrap();
        let disk = scratch_file(dir.path()).unwrap();
        disk.set_len(1 << 30).unwrap();
        disk.write_all_at(b"before", 5 << 20).unwrap();
        let frozen = freeze(&disk, &[dir.path()], dir.path()).unwrap();
        disk.write_all_at(b"after!", 5 << 20).unwrap();

        let mut bytes = [0; 6];
        frozen.read_exact_at(&mut bytes, 5 << 20).unwrap();
        assert_eq!(&bytes, b"before");
        let found = frozen.metadata().unwrap();
        assert!(found.len() == 1 << 30 && found.blocks() < 8192);
    }
}
