//! Directories on this host: reading one into a tree, and making one match a tree.

mod apply;
mod attributes;
pub(crate) mod beneath;
mod fill;
mod id_map;
mod ignore_rules;
mod lazy_dir;
mod mounts;
mod read_file;
mod scan;
mod stat;
mod stat_cache;

pub(crate) use apply::{ApplyOptions, apply};
pub use id_map::{IdMap, Owners};
pub(crate) use mounts::{Mounted, check_readable, overlay_at};
pub(crate) use scan::{ScanOptions, scan};
pub use stat::Identity;
pub(crate) use stat_cache::{StatCache, Validity};
