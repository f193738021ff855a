//! Looking inside disks, and finding out which commit did what.

#[path = "../common/mod.rs"]
mod common;

mod guest;

mod bisect;
mod blame;
mod corrupt;
mod disk_diff;
mod journal;
mod log;
mod partitions;
mod reading;
mod thinned;
mod timeline;
