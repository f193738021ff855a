//! `sync_file_range`, which neither std nor rustix wraps. Both uses are hints: durability never
//! rests on them.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

/// Starts writing `file`'s dirty pages, without waiting.
pub(crate) fn start(file: &File) {
    sync_file_range(file, libc::SYNC_FILE_RANGE_WRITE);
}

/// Marks every page clean, so that the next store through a shared mapping moves the ctime.
pub fn rearm_timestamps(file: &File) {
    sync_file_range(file, libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE);
}

fn sync_file_range(file: &File, flags: libc::c_uint) {
    // SAFETY: the call takes no pointer, and `file` keeps the descriptor open.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) };
}
