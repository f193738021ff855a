//! Version numbers, and what each Firecracker release can and cannot do.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A Firecracker release or a snapshot format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// The first release whose snapshot API has all that sbx sends.
    pub const OLDEST_SUPPORTED: Self = Self(1, 12, 0);

    /// The format that this release writes, for a process whose binary we cannot ask.
    pub fn snapshot_format(self) -> Option<Self> {
        match (self.0, self.1) {
            (1, 12) => Some(Self(6, 0, 0)),
            (1, 13 | 14) => Some(Self(8, 0, 0)),
            (1, 15) => Some(Self(9, 0, 0)),
            (1, 16) => Some(Self(10, 0, 0)),
            _ => None,
        }
    }

    /// Whether a binary with this snapshot format loads one written in `format`.
    pub fn loads(self, format: Self) -> bool {
        self.0 == format.0 && self.1 >= format.1
    }

    /// The name of the load field that turns dirty-page tracking on.
    pub fn tracking_field(self) -> &'static str {
        if self < Self(1, 13, 0) { "enable_diff_snapshots" } else { "track_dirty_pages" }
    }

    pub fn overrides_vsock(self) -> bool {
        self >= Self(1, 16, 0)
    }

    pub fn sets_clock(self) -> bool {
        self >= Self(1, 15, 1) || (Self(1, 14, 4)..Self(1, 15, 0)).contains(&self)
    }

    /// These releases write corrupt Diffs of a guest with more than one memory region.
    pub fn corrupts_split_diffs(self) -> bool {
        matches!(self, Self(1, 14, 0 | 1))
    }

    /// A Diff of these releases can lack packets that arrived since the previous snapshot.
    pub fn misses_packets_in_diffs(self) -> bool {
        self < Self(1, 13, 0)
    }

    /// A snapshot of these releases can lose the interrupt of a finished `Async` disk request.
    pub fn loses_async_interrupts(self) -> bool {
        self < Self(1, 15, 0)
    }

    /// 1.13 and 1.14 gave one number to two layouts.
    pub fn is_ambiguous_format(self) -> bool {
        self == Self(8, 0, 0)
    }

    /// In these releases, resuming with no snapshot since the pause hangs new vsock connections.
    pub fn bare_pause_hangs_vsock(self) -> bool {
        matches!(self, Self(1, 16, 0 | 1))
    }
}

impl FromStr for Version {
    type Err = Error;

    /// Reads `1.16.1`, `v10.0.0` or `1.17.0-dev`.
    fn from_str(text: &str) -> Result<Self, Error> {
        let bare = text.trim().trim_start_matches(['v', 'V']);
        let numbers = bare.split(['-', '+']).next().unwrap_or_default();
        let parts: Result<Vec<u32>, _> = numbers.split('.').map(str::parse).collect();
        match parts.as_deref() {
            Ok(&[major, minor, patch]) => Ok(Self(major, minor, patch)),
            _ => Err(Error::invalid("version", format!("{text:?} is not X.Y.Z"))),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_spellings_that_firecracker_prints() {
        assert_eq!("v10.0.0\n".parse::<Version>().unwrap(), Version(10, 0, 0));
        assert_eq!("1.17.0-dev".parse::<Version>().unwrap(), Version(1, 17, 0));
        for bad in ["", "1.2", "1.2.3.4", "one.2.3"] {
            assert!(bad.parse::<Version>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_format_loads_under_the_same_major_and_no_older_minor() {
        assert!(Version(10, 1, 0).loads(Version(10, 0, 3)));
        assert!(!Version(10, 0, 0).loads(Version(10, 1, 0)));
        assert!(!Version(10, 0, 0).loads(Version(9, 0, 0)));
    }
}
