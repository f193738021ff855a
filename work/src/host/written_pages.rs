//! A guest's memory holds much of its disk. Reading such a page back from the image that was just
//! written costs a fraction of finding and decompressing it again.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::RwLock;
use sbx_store::Result;
use sbx_store::content::PAGE_BYTES;
use sbx_store::content::read::Piece;
use sbx_store::objects::{Kind, ObjectId, page_ids};
use sbx_store::storage::Objects;

const MAX_FILES: usize = 16;
/// 7 GiB of pages, which fills a table of 34 MiB.
const MAX_PAGES: usize = 7 << 18;

/// `objects`, with a shortcut. A page that is read back is checked like any other.
pub(super) struct WrittenPages<'a> {
    objects: &'a dyn Objects,
    known: RwLock<Known>,
}

#[derive(Default)]
struct Known {
    files: Vec<File>,
    /// By the start of the id.
    places: HashMap<u64, Place>,
}

#[derive(Clone, Copy)]
pub(super) struct FileNumber(u8);

#[derive(Clone, Copy)]
struct Place {
    file: u8,
    page: u32,
}

fn key(id: ObjectId) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|at| id.0[at]))
}

impl<'a> WrittenPages<'a> {
    pub fn new(objects: &'a dyn Objects) -> Self {
        Self { objects, known: RwLock::default() }
    }

    /// `None` when no more files are kept.
    pub fn add_file(&self, file: &File) -> Option<FileNumber> {
        let files = &mut self.known.write().files;
        let number = Some(files.len()).filter(|count| *count < MAX_FILES)?;
        files.push(file.try_clone().ok()?);
        Some(FileNumber(number as u8))
    }

    /// Notes that `pages` are now in the file.
    pub fn add_pages(&self, FileNumber(file): FileNumber, pages: &[Piece]) {
        let places = &mut self.known.write().places;
        for piece in pages.iter().take(MAX_PAGES - places.len()) {
            if let Ok(page) = u32::try_from(piece.offset / PAGE_BYTES as u64) {
                places.entry(key(piece.id.0)).or_insert(Place { file, page });
            }
        }
    }

    fn read_back(&self, ids: &[ObjectId]) -> Vec<Option<Bytes>> {
        let known = self.known.read();
        let placed = |(at, id): (usize, &ObjectId)| Some((at, *known.places.get(&key(*id))?));
        let mut wanted: Vec<_> = ids.iter().enumerate().filter_map(placed).collect();
        // A guest's page cache often holds a file's pages backwards.
        wanted.sort_unstable_by_key(|(_, place)| (place.file, place.page));
        let mut buffer = vec![0; wanted.len() * PAGE_BYTES];
        let mut rest = buffer.as_mut_slice();
        let follows = |a: &Place, b: &Place| a.file == b.file && b.page - a.page == 1;
        for run in wanted.chunk_by(|(_, a), (_, b)| follows(a, b)) {
            let (part, Place { file, page }) =
                (rest.split_off_mut(..run.len() * PAGE_BYTES), run[0].1);
            // What cannot be read fails its hash below.
            let _ = known.files[usize::from(file)]
                .read_exact_at(part.unwrap_or_default(), u64::from(page) * PAGE_BYTES as u64);
        }
        drop(known);
        let buffer = Bytes::from(buffer);
        let pages: Vec<_> = buffer.as_chunks().0.iter().collect();
        let mut found = vec![None; ids.len()];
        for (((at, _), page), id) in wanted.into_iter().zip(&pages).zip(page_ids(&pages)) {
            found[at] = (id == ids[at]).then(|| buffer.slice_ref(*page));
        }
        found
    }
}

impl Objects for WrittenPages<'_> {
    fn get(&self, id: ObjectId, kind: Kind) -> Result<Bytes> {
        self.objects.get(id, kind)
    }

    fn get_chunks(&self, ids: &[ObjectId]) -> Result<Vec<Bytes>> {
        let found = self.read_back(ids);
        let missing = ids.iter().zip(&found).filter(|(_, bytes)| bytes.is_none());
        let missing: Vec<_> = missing.map(|(id, _)| *id).collect();
        let mut stored = self.objects.get_chunks(&missing)?.into_iter();
        Ok(found.into_iter().filter_map(|bytes| bytes.or_else(|| stored.next())).collect())
    }
}

#[cfg(test)]
mod tests {
    use sbx_store::objects::ChunkId;

    use super::*;

    /// Answers every request with the id itself, so that the test sees who answered.
    struct Echo;

    impl Objects for Echo {
        fn get(&self, id: ObjectId, _: Kind) -> Result<Bytes> {
            Ok(Bytes::copy_from_slice(&id.0))
        }
    }

    #[test]
    fn a_page_that_changed_in_the_file_comes_from_the_store() {
        let pages = [1, 2, 3].map(|byte| [byte; PAGE_BYTES]);
        let ids = pages.map(|page| Kind::Chunk.id_of(&page));
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(pages.as_flattened(), 0).unwrap();
        let written = WrittenPages::new(&Echo);
        let len = PAGE_BYTES as u64;
        let pieces =
            [0, 1, 2].map(|at| Piece { offset: at * len, len, id: ChunkId(ids[at as usize]) });
        written.add_pages(written.add_file(&file).unwrap(), &pieces);
        file.write_all_at(b"x", len).unwrap();

        let found = written.get_chunks(&[ids[2], ids[1], ids[0], ids[2]]).unwrap();
        assert_eq!(found, [&pages[2][..], &ids[1].0, &pages[0], &pages[2]]);
    }
}
