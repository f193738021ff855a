//! Which directory a path leads to.

use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use serde::{Deserialize, Serialize};

use crate::objects::Timestamp;
use crate::{IoContext, Result};

/// Tells a directory from another that later takes its path, or its inode number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    born: Option<Timestamp>,
}

impl Identity {
    pub fn of(path: &Path) -> Result<Self> {
        let stat = statx(CWD, path, AtFlags::empty(), StatxFlags::INO | StatxFlags::BTIME)
            .context("open", path)?;
        let has_birth = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        Ok(Self { inode: stat.stx_ino, born: has_birth.then(|| stat.stx_btime.into()) })
    }

    pub fn key(&self) -> String {
        let born = self.born.unwrap_or_default();
        format!("{}-{}.{}", self.inode, born.seconds, born.nanos)
    }
}
