//! Maps and sets with an entry for each object in the store, in as little memory as will do.

use parking_lot::Mutex;

/// Goes by the first six bytes of an id, of which two pick a bucket and four are kept. So it is for
/// uses where a rare false match does no harm, such as keeping an object that could have gone.
pub(super) struct IdMap<V>(Box<[Bucket<V>]>);

pub(super) type IdSet = IdMap<()>;

/// Sorted.
type Bucket<V> = Mutex<Vec<(u32, V)>>;

impl<V> Default for IdMap<V> {
    fn default() -> Self {
        Self((0..=u16::MAX).map(|_| Mutex::default()).collect())
    }
}

impl<V: Copy> IdMap<V> {
    fn split(&self, id: &[u8]) -> (&Bucket<V>, u32) {
        let bucket = usize::from(u16::from_le_bytes([id[0], id[1]]));
        (&self.0[bucket], u32::from_le_bytes([id[2], id[3], id[4], id[5]]))
    }

    pub fn get(&self, id: &[u8]) -> Option<V> {
        let (bucket, key) = self.split(id);
        let bucket = bucket.lock();
        bucket.binary_search_by_key(&key, |entry| entry.0).ok().map(|at| bucket[at].1)
    }

    /// Leaves an entry that is there as it is.
    pub fn put(&self, id: &[u8], value: V) {
        let (bucket, key) = self.split(id);
        let mut bucket = bucket.lock();
        if let Err(at) = bucket.binary_search_by_key(&key, |entry| entry.0) {
            let len = bucket.len();
            if len == bucket.capacity() {
                bucket.reserve_exact(len / 8 + 4);
            }
            bucket.insert(at, (key, value));
        }
    }
}

impl IdSet {
    pub fn insert(&self, id: &[u8]) {
        self.put(id, ());
    }

    pub fn contains(&self, id: &[u8]) -> bool {
        self.get(id).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_keeps_every_id_in_under_five_bytes() {
        let (set, mut random) = (IdSet::default(), fastrand::Rng::with_seed(3));
        // In few buckets, which then fill as all do in a large store.
        let ids = Vec::from_iter((0..40_000).map(|_| (random.u64(..) & !0xfff0).to_le_bytes()));
        let (inside, outside) = ids.split_at(20_000);
        inside.iter().chain(inside).for_each(|id| set.insert(id));
        assert!(inside.iter().all(|id| set.contains(id)));
        assert!(!outside.iter().any(|id| set.contains(id)));
        let room: usize = set.0.iter().map(|bucket| bucket.lock().capacity()).sum();
        assert!(room * size_of::<(u32, ())>() < 5 * inside.len());
    }
}
