//! What a disk holds: layers of written pages over a stored image.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use sbx_store::Result;
use sbx_store::content::{Source, image, read};
use sbx_store::objects::{Content, Image};
use sbx_store::storage::Writer;

use super::folder::Folder;
use super::layer::Layer;
use super::runs::Runs;
use super::{Bottom, PAGE};
use crate::reader::Reader;

#[derive(Clone)]
pub(crate) struct Stack {
    pub(super) reader: Reader,
    pub(super) base: Bottom,
    /// Oldest first.
    pub(super) layers: Vec<Arc<Layer>>,
}

impl Stack {
    /// Opens these layers of the folder `dir`, whose disk may be open in another process.
    pub fn open(reader: &Reader, dir: &Path, base: Bottom, layers: &[u64]) -> Result<Self> {
        let (folder, data_bytes) = (Folder(dir.into()), base.image.len.next_multiple_of(PAGE));
        let open =
            |&number| Layer::open(folder.layer_path(number), number, data_bytes).map(Arc::new);
        let layers = layers.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { reader: reader.clone(), base, layers })
    }

    /// Stores it, reading only its dirty blocks.
    pub fn store(&self, writer: &Writer) -> Result<Image> {
        if self.layers.iter().all(|layer| layer.with_dirty(Runs::is_empty)) {
            return Ok(self.base.image);
        }
        image::write_over(writer, self, self.base.image)
    }

    pub fn len(&self) -> u64 {
        self.base.image.len
    }

    fn content(&self) -> Content {
        Content::Image(self.base.image)
    }

    /// In whole pages.
    fn dirty(&self) -> Runs {
        let mut all = Runs::default();
        for layer in &self.layers {
            layer.with_dirty(|dirty| dirty.iter().for_each(|run| all.insert(run)));
        }
        all
    }

    pub fn dirty_bytes(&self) -> u64 {
        self.dirty().iter().map(|run| run.end.min(self.len()) - run.start).sum()
    }

    /// The layer that has the byte at `offset`, if any does, and where that answer ends.
    fn owner(&self, offset: u64) -> (Option<&Layer>, u64) {
        let mut end = self.len();
        for layer in self.layers.iter().rev() {
            match layer.with_dirty(|dirty| dirty.next_from(offset)) {
                Some(run) if run.start <= offset => return (Some(layer), end.min(run.end)),
                Some(run) => end = end.min(run.start),
                None => {}
            }
        }
        (None, end)
    }

    /// Fills as much of `buffer` as lies within the disk.
    pub fn read(&self, buffer: &mut [u8], start: u64) -> Result<()> {
        let (mut offset, end) = (start, self.len().min(start + buffer.len() as u64));
        while offset < end {
            let (layer, until) = self.owner(offset);
            let part = &mut buffer[(offset - start) as usize..(until.min(end) - start) as usize];
            match layer {
                Some(layer) => layer.read(part, offset)?,
                None => self.reader.fill(self.content(), offset, part)?,
            }
            offset = until;
        }
        Ok(())
    }

    /// Some of the first bytes within `range` that may be other than zero.
    pub fn next_data(&self, range: Range<u64>) -> Result<Option<Range<u64>>> {
        let (mut offset, end) = (range.start, range.end.min(self.len()));
        while offset < end {
            let (layer, until) = self.owner(offset);
            let until = until.min(end);
            if layer.is_some() {
                return Ok(Some(offset..until));
            }
            let mut found: Option<Range<u64>> = None;
            let objects = self.reader.objects();
            let _ = read::visit(objects, self.content(), offset..until, &mut |piece| {
                let run = found.get_or_insert(piece.offset.max(offset)..piece.offset);
                if run.end != piece.offset {
                    return Ok(std::ops::ControlFlow::Break(()));
                }
                run.end = until.min(piece.offset + piece.len);
                Ok(std::ops::ControlFlow::Continue(()))
            })?;
            if found.is_some() {
                return Ok(found);
            }
            offset = until;
        }
        Ok(None)
    }

    /// As `SEEK_HOLE`.
    pub fn next_hole(&self, mut offset: u64) -> Result<u64> {
        while let Some(data) = self.next_data(offset..u64::MAX)?
            && data.start == offset
        {
            offset = data.end;
        }
        Ok(offset)
    }
}

/// The dirty blocks are the extents.
impl Source for Stack {
    fn size(&self) -> u64 {
        self.len()
    }

    fn extents(&self) -> Result<Vec<Range<u64>>> {
        Ok(self.dirty().iter().collect())
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        self.read(buffer, offset)
    }
}
