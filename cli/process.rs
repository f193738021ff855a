//! Setting this process up, and ending it. Most commands last a few milliseconds, so both count.
#![allow(unsafe_code)]

use std::io::{self, Write};

use nix::libc;
use rustix::process::{Resource, getrlimit, setrlimit};

/// A walk holds a descriptor for each level of a tree, and a server one for each client.
pub fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // The old limit is still enough for all but extreme trees, which then get a clear error.
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Once there are threads, each doubling of the kernel's table of descriptors stalls for milliseconds.
pub fn grow_descriptor_table() {
    let _ = rustix::io::fcntl_dupfd_cloexec(io::stdin(), 1000);
}

/// glibc grows a thread's heap page by page, and each step holds up the others' page faults.
pub fn grow_heaps_in_large_steps() {
    // Setting one stops glibc from adapting the others, so those are set as it would have.
    #[cfg(target_env = "gnu")]
    for (option, bytes) in [
        (libc::M_TOP_PAD, 4 << 20),
        (libc::M_MMAP_THRESHOLD, 8 << 20),
        (libc::M_TRIM_THRESHOLD, 16 << 20),
    ] {
        // SAFETY: the call takes no pointer, and no other thread is running yet.
        unsafe { libc::mallopt(option, bytes) };
    }
}

/// Skips the destructors of RocksDB's globals, which only free memory and join idle threads.
pub fn exit(code: u8) -> ! {
    let _ = io::stdout().flush();
    // SAFETY: the call takes no pointer, and does not return.
    unsafe { libc::_exit(code.into()) }
}
