//! The index's newest changes: a sorted map that is quick to fill and to drop, as every start does.

use std::collections::BTreeMap;

use smallvec::SmallVec;

/// An object's key and its place each fit without an allocation.
type Inline = SmallVec<[u8; 24]>;

/// Sorts as its bytes do. Their first eight, as a number, settle most comparisons.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key(u64, Inline);

impl Key {
    fn new(bytes: &[u8]) -> Self {
        let head = std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0));
        Self(u64::from_be_bytes(head), Inline::from_slice(bytes))
    }
}

/// A value of `None` is a deletion.
#[derive(Default)]
pub(super) struct Tail(BTreeMap<Key, Option<Inline>>);

impl Tail {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.0.insert(Key::new(key), value.map(Inline::from_slice));
    }

    pub fn get(&self, key: &[u8]) -> Option<Option<&[u8]>> {
        self.0.get(&Key::new(key)).map(Option::as_deref)
    }

    /// The changes from the key `start` on, in order.
    pub fn since(&self, start: &[u8]) -> impl Iterator<Item = (&[u8], Option<&[u8]>)> {
        self.0.range(Key::new(start)..).map(|(key, value)| (key.1.as_slice(), value.as_deref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_their_bytes_do() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut bytes = || -> Vec<u8> {
            let byte = |random: &mut fastrand::Rng| if random.u8(..8) > 0 { 0 } else { 255 };
            (0..random.usize(..30)).map(|_| byte(&mut random)).collect()
        };
        for _ in 0..5000 {
            let (a, b) = (bytes(), bytes());
            assert_eq!(Key::new(&a).cmp(&Key::new(&b)), a.cmp(&b), "{a:?} and {b:?}");
        }
    }
}
