//! The agent's part in a sandbox that has a kernel of its own.

mod freeze;
mod identity;
mod init;
#[allow(dead_code)]
#[path = "../../../net/src/inside.rs"]
mod network;
mod programs;
mod sys;

use std::io;

use rustix::time::{ClockId, Timespec, clock_settime};

pub(crate) use self::identity::mount as mount_identity;
pub(crate) use self::init::init;
use crate::wire::Bytes;

wire! {
    pub enum Request {
        /// Writes out all that the guest's kernel has cached, and holds back further writes.
        0 => Freeze,
        1 => Thaw,
        /// Sent to a guest that was just restored. `identity` is 32 hex digits, which differ for
        /// each fork.
        2 => Wake { seconds: u64, nanos: u32, seed: Bytes, identity: String },
        /// Stops every program but the agent, until `Release` or `Wake`.
        3 => Hold,
        4 => Release,
        /// All that is needed of `Wake` under gVisor, whose clock and randomness are the host's.
        5 => Assume { identity: String },
    }
}

pub(crate) fn handle(request: Request) -> io::Result<()> {
    match request {
        Request::Assume { identity } => identity::assume(&identity),
        _ if !init::has_run() => Err(io::Error::other("it has no kernel of its own")),
        Request::Freeze => freeze::freeze(),
        Request::Thaw => freeze::thaw(),
        Request::Wake { seconds, nanos, seed, identity } => {
            let now = Timespec { tv_sec: seconds as i64, tv_nsec: nanos.into() };
            clock_settime(ClockId::Realtime, now)?;
            sys::reseed(&seed.0)?;
            identity::assume(&identity)?;
            programs::release();
            freeze::thaw()
        }
        Request::Hold => programs::hold().inspect_err(|_| programs::release()),
        Request::Release => {
            programs::release();
            Ok(())
        }
    }
}
