//! From a capture to a tree. By now the VM is running again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use sbx_store::content::{FileSource, Source, blob, image};
use sbx_store::history::Held;
use sbx_store::objects::{Content, Image, MEMORY};
use sbx_store::storage::Writer;
use sbx_store::{IoContext, Result};
use sbx_work::capture::{Captured, Goal, VmParts};

use super::Snapshot;
use crate::firecracker::api::SnapshotKind;
use crate::machine::Machine;

impl Snapshot {
    /// `previous` holds the process's previous snapshot: the parent of a Diff, whatever commit the
    /// new one follows. With no memory in it, the VM was booted and the parent is all zeros.
    pub fn store(
        &self,
        writer: &Writer,
        previous: &VmParts,
        disks: BTreeMap<String, Image>,
    ) -> Result<VmParts> {
        let source = whole(&self.memory, Path::new(MEMORY))?;
        let written = self.memory.metadata().map_or(0, |file| file.blocks() * 512);
        writer.task().begin("reading", written);
        let memory = match self.kind {
            SnapshotKind::Full => image::write(writer, &source, previous.memory)?,
            SnapshotKind::Diff => {
                let zeros = Image { len: source.size, root: None };
                image::write_over(writer, &source, previous.memory.unwrap_or(zeros))?
            }
        };
        let vmstate = blob::write(writer, &InMemory(&self.vmstate), previous.vmstate)?;
        Ok(VmParts {
            memory: Some(memory),
            vmstate: Some(Content::Blob(vmstate)),
            disks,
            files: None,
        })
    }
}

/// Stores all of a file or a block device. `like` is an earlier version that is whole in the store.
pub(crate) fn store_file(
    writer: &Writer,
    file: &File,
    name: &Path,
    like: Option<Image>,
) -> Result<Image> {
    image::write(writer, &whole(file, name)?, like)
}

/// The parts of `commit`, or none if its objects cannot be taken by id.
pub(crate) fn reusable_parts(store: &sbx_store::Store, commit: &Held) -> Result<Option<VmParts>> {
    let parts = || VmParts::of(store.objects().as_ref(), &commit.tree);
    store.is_reusable(commit)?.then(parts).transpose()
}

pub(crate) fn captured(
    writer: &Writer,
    goal: &Goal,
    parts: &VmParts,
    machine: Option<&Machine>,
) -> Result<Captured> {
    let tree = parts.write(writer, goal.parent.as_ref().map(|parent| &parent.tree))?;
    Ok(Captured { machine: machine.map(Machine::to_json), ..tree.into() })
}

fn whole<'a>(mut file: &'a File, path: &'a Path) -> Result<FileSource<'a>> {
    let size = file.seek(SeekFrom::End(0)).context("read", path)?;
    Ok(FileSource { file, path, size })
}

struct InMemory<'a>(&'a [u8]);

impl Source for InMemory<'_> {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(std::iter::once(0..self.size()).collect())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }
}
