//! The agent's part in a sandbox that has a kernel of its own.

use std::io;

wire! {
    pub enum Request {
        /// Writes out all that the guest's kernel has cached.
        0 => Flush,
    }
}

/// Runs first in a VM's process 1, before any thread exists.
pub(crate) fn init() -> io::Result<()> {
    Ok(())
}

pub(crate) fn handle(request: Request) -> io::Result<()> {
    match request {
        Request::Flush => rustix::fs::sync(),
    }
    Ok(())
}
