//! Publishing a remote's next state, with its indexes kept few, and the hot ones small.
//!
//! The *hot* indexes list every commit, and the contents of the branches' tips. The rest of history
//! is moved to *cold* ones now and then, so that resuming costs the same at any age.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sbx_store::content::walk::Levels;
use sbx_store::storage::frame::{self, ShortId};
use sbx_store::{Result, Store, Task, unless_damaged};

use super::catalog::{Catalog, Entry, Index, Listing};
use super::graph::{read_commit, roots_as};
use super::manifest::check_conditions;
use super::peer::{Peer, View};
use super::reader::{Reader, Reading};

/// With more of either kind than this, the newest are merged.
const INDEXES: usize = 12;
/// The hot ones are split when they have grown by a quarter, and by this.
const SLACK_BYTES: u64 = 128 << 10;

impl View {
    /// The state to follow this one, as yet the same.
    pub fn successor(&self) -> Result<Self> {
        Ok(Self { manifest: self.manifest.successor()?, catalog: self.catalog.clone() })
    }

    /// Puts `index` in the place of all the repo's own.
    pub fn replace_indexes(&mut self, index: Arc<Index>) {
        self.catalog = Catalog { base: self.catalog.base.take(), ..Catalog::of(vec![index]) };
        (self.manifest.cold, self.manifest.hot_bytes) = (0, 0);
    }

    pub fn drop_reference(&mut self) {
        (self.manifest.base, self.catalog.base) = (None, None);
    }

    /// Makes the manifest name the catalog's hot indexes.
    pub fn name_indexes(&mut self) {
        self.manifest.indexes.truncate(self.manifest.cold);
        self.manifest.indexes.extend(self.catalog.hot.iter().map(|index| index.name));
    }
}

impl Peer {
    pub(super) fn upload_index(&self, task: &Task, listing: &Listing) -> Result<Arc<Index>> {
        let index = listing.encode()?;
        self.bucket.put(task, &index.name.index_file(), index.bytes.clone())?;
        Ok(Arc::new(index))
    }

    /// False when another has taken its place.
    pub(super) fn publish(&self, store: &Store, task: &Task, next: &mut View) -> Result<bool> {
        let checked = check_conditions(&self.bucket, task, self.folder.read("probed").is_some());
        checked.inspect_err(|_| self.folder.remove("probed"))?;
        self.folder.write("probed", b"")?;
        if !self.split(store, task, next)? && next.catalog.hot.len() > INDEXES {
            let hot = &mut next.catalog.hot;
            let (count, merged) = self.merge(task, hot.iter().rev().cloned().map(Ok))?;
            hot.truncate(hot.len() - count);
            hot.push(merged);
        }
        next.name_indexes();
        self.file_jumps(task, &mut next.manifest)?;
        next.manifest.repo.clone_from(&self.address.repo);
        if !next.manifest.publish(&self.bucket, task)? {
            return Ok(false);
        }
        self.folder.keep(next).map(|()| true)
    }

    /// Merges the newest indexes for as long as the one before them is not much larger, so that an
    /// entry is uploaded again only a logarithmic number of times. Returns how many it took.
    fn merge(
        &self,
        task: &Task,
        newest_first: impl Iterator<Item = Result<Arc<Index>>>,
    ) -> Result<(usize, Arc<Index>)> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        for index in newest_first {
            let index = index?;
            if taken.len() >= 2 && index.bytes.len() > 2 * bytes {
                break;
            }
            bytes += index.bytes.len();
            taken.insert(0, index);
        }
        Ok((taken.len(), self.upload_index(task, &Catalog::of(taken).listing())?))
    }

    /// If it is due, uploads new hot and cold indexes in the place of the hot ones, and says so.
    pub(super) fn split(&self, store: &Store, task: &Task, next: &mut View) -> Result<bool> {
        let (bytes, before) = (next.catalog.hot_bytes(), next.manifest.hot_bytes);
        if bytes <= before.saturating_add(before / 4).saturating_add(SLACK_BYTES) {
            return Ok(false);
        }
        next.manifest.hot_bytes = bytes;
        if next.catalog.commits().nth(1).is_none() {
            return Ok(false);
        }
        let Some(mut entries) = unless_damaged(self.of_tips(store, task, next))? else {
            return Ok(false);
        };
        let kept_base = next.catalog.base.clone().filter(|base| base.is_worth_keeping(&entries));
        let base = next.catalog.base.clone().filter(|_| kept_base.is_none());
        let mut cold = Catalog { base, ..Catalog::of(next.catalog.hot.clone()) }.listing();
        let total = cold.entries.len();
        entries.extend(cold.entries.iter().filter(|(_, entry)| entry.is_commit));
        cold.entries.retain(|id, it| entries.get(id).is_none_or(|hot| hot.is_bare && !it.is_bare));
        if cold.entries.len() <= total / 16 {
            return Ok(false);
        }
        kept_base.iter().for_each(|base| base.take_from(&mut entries));
        let (thinned, notes) = (std::mem::take(&mut cold.thinned), std::mem::take(&mut cold.notes));
        let hot = Listing { packs: next.catalog.packs(), entries, thinned, notes };
        next.catalog.hot = vec![self.upload_index(task, &hot)?];
        if kept_base.is_none() {
            next.drop_reference();
        }
        next.manifest.hot_bytes = next.catalog.hot_bytes();
        self.add_cold(task, next, Arc::new(cold.encode()?)).map(|()| true)
    }

    fn add_cold(&self, task: &Task, next: &mut View, mut index: Arc<Index>) -> Result<()> {
        let View { manifest, catalog } = next;
        if manifest.cold < INDEXES {
            self.bucket.put(task, &index.name.index_file(), index.bytes.clone())?;
        } else {
            let older = manifest.indexes[..manifest.cold].iter().rev();
            let older = older.map(|name| self.index(task, *name, catalog));
            let count;
            (count, index) = self.merge(task, std::iter::once(Ok(index)).chain(older))?;
            manifest.cold -= count - 1;
        }
        manifest.indexes.truncate(manifest.cold);
        manifest.indexes.push(index.name);
        catalog.cold.truncate(manifest.cold);
        manifest.cold += 1;
        if catalog.is_partial {
            return self.folder.write(&index.name.index_file(), &index.bytes);
        }
        catalog.cold.push(index);
        Ok(())
    }

    /// The entries that it takes to read the branches' tips, as far as the catalog has them.
    fn of_tips(&self, store: &Store, task: &Task, view: &View) -> Result<BTreeMap<ShortId, Entry>> {
        let (catalog, reader) = (&view.catalog, &self.reader(&view.catalog));
        let reading = Reading { reader, task, local: Some(store.objects()) };
        let (mut roots, mut entries) = (Vec::new(), BTreeMap::new());
        for tip in view.manifest.branches.values() {
            roots.extend(roots_as(tip.0, &read_commit(&reading, tip.0)?, catalog.thinning(tip.0))?);
        }
        let levels =
            Levels { prefetch: &|ids| reading.prefetch(ids), ..Levels::new(task, &reading) };
        levels.walk(roots, |link| {
            let entry = catalog.find(link.short_id());
            entries.extend(entry.map(|entry| (link.short_id(), entry)));
            Ok(entry.is_some())
        })?;
        for base in bases_of(store, task, reader, &entries)? {
            if let Some(entry) = catalog.find(base) {
                entries.entry(base).or_insert(Entry { is_bare: true, ..entry });
            }
        }
        Ok(entries)
    }
}

/// What the deltas stand on. The store's own copies mostly say, and where one says wrong, a reader
/// only has to fetch the cold indexes.
fn bases_of(
    store: &Store,
    task: &Task,
    reader: &Reader,
    entries: &BTreeMap<ShortId, Entry>,
) -> Result<Vec<ShortId>> {
    let packs = &store.objects().packs;
    let mut unknown = BTreeMap::from_iter(entries.iter().map(|(id, entry)| (*id, *entry)));
    unknown.retain(|_, entry| entry.is_delta);
    let (mut frames, mut bases) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for id in unknown.keys() {
        if let Some(placement) = packs.locate(*id)?.filter(|placement| placement.is_delta) {
            frames.entry(placement.frame).or_default().push(*id);
        }
    }
    for (at, ids) in frames {
        for slot in packs.read_table(at).unwrap_or_default() {
            let is_whole_there =
                |base: &_| reader.catalog.find(*base).is_some_and(|it| !it.is_delta);
            if let Some(base) = slot.base.filter(is_whole_there)
                && ids.binary_search(&frame::short(slot.id)).is_ok()
            {
                unknown.remove(&frame::short(slot.id));
                bases.push(base);
            }
        }
    }
    bases.extend(reader.deltas(task, &unknown)?.into_iter().map(|(_, base)| base));
    Ok(bases)
}
