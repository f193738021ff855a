//! A user namespace's view of owners.

use std::str::FromStr;

use sbx_store::objects::Meta;
use sbx_store::{Error, Result};

/// What the kernel shows for an id that a namespace does not map.
const OVERFLOW_ID: u32 = 65534;

/// Ranges of `INSIDE:OUTSIDE:COUNT`, separated by commas. With none, ids stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdMap(Vec<[u32; 3]>);

impl FromStr for IdMap {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = |range: &str| {
            let numbers: Option<Vec<u32>> =
                range.split(':').map(|number| number.trim().parse().ok()).collect();
            let fits = |[inside, outside, count]: &[u32; 3]| {
                *count > 0 && inside.max(outside).checked_add(*count).is_some()
            };
            let parsed = numbers.and_then(|numbers| numbers.try_into().ok()).filter(fits);
            parsed.ok_or_else(|| {
                Error::invalid("id map", range, "give INSIDE:OUTSIDE:COUNT, such as 0:100000:65536")
            })
        };
        text.split(',')
            .filter(|range| !range.trim().is_empty())
            .map(range)
            .collect::<Result<_>>()
            .map(Self)
    }
}

impl IdMap {
    fn inside(&self, id: u32) -> u32 {
        let within = |&[inside, outside, count]: &[u32; 3]| {
            id.checked_sub(outside).filter(|at| *at < count).map(|at| inside + at)
        };
        if self.0.is_empty() { id } else { self.0.iter().find_map(within).unwrap_or(OVERFLOW_ID) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owners {
    pub uids: IdMap,
    pub gids: IdMap,
}

impl Owners {
    pub(super) fn map(&self, meta: &mut Meta) {
        (meta.uid, meta.gid) = (self.uids.inside(meta.uid), self.gids.inside(meta.gid));
    }
}
