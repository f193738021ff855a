//! Directories on this host: reading one into a tree, and making one match a tree.

mod apply;
mod attributes;
pub(crate) mod beneath;
mod fill;
mod id_map;
mod ignore_rules;
mod image_cache;
mod lazy_dir;
mod listing;
mod logs;
pub mod mounts;
mod privileges;
mod read_file;
mod rescue;
mod scan;
mod stat;
mod stat_cache;
mod way;
mod written_pages;

pub(crate) use apply::{Applied, ApplyOptions, apply};
pub use id_map::{IdMap, Owners};
pub(crate) use ignore_rules::newly_ignored;
pub(crate) use image_cache::ImageCache;
pub(crate) use mounts::{Mounted, check_readable, overlay_at};
pub(crate) use rescue::secure;
pub(crate) use scan::{Flush, ScanOptions, coming_ignore_files, scan};
pub(crate) use stat::Settling;
pub(crate) use stat_cache::StatCache;
pub(crate) use way::{Rewrite, Way};
