//! A set of numbers, kept as runs.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each run's end by its start. No two touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Runs(BTreeMap<u64, u64>);

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(start, end)| *start..*end)
    }

    /// The first run that ends after `number`.
    pub fn next_from(&self, number: u64) -> Option<Range<u64>> {
        let around = self.0.range(..=number).next_back().filter(|(_, end)| **end > number);
        around.or_else(|| self.0.range(number..).next()).map(|(start, end)| *start..*end)
    }

    pub fn covers(&self, range: &Range<u64>) -> bool {
        self.next_from(range.start)
            .is_some_and(|run| run.start <= range.start && range.end <= run.end)
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        while let Some((&start, &end)) = self.0.range(..=range.end).next_back()
            && end >= range.start
        {
            self.0.remove(&start);
            range = start.min(range.start)..end.max(range.end);
        }
        self.0.insert(range.start, range.end);
    }
}
