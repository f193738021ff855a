//! What the host asks, and what the agent answers.
//!
//! The agent listens and the host dials. Each request has one reply and is safe to repeat, so a
//! connection that a snapshot has closed is simply dialled again.

use crate::machine;
use crate::wire::Bytes;

/// Where the agent of a VM listens.
pub const VSOCK_PORT: u32 = 1024;
/// The most data in one `Write`, or in one reply to `Read`.
pub const MAX_CHUNK_BYTES: usize = 256 << 10;
/// Unread output past which a process waits. A detached one never does, and keeps its last chunk.
pub const MAX_KEPT_BYTES: usize = 1 << 20;
/// Processes that the agent knows at once.
pub const MAX_PROCESSES: usize = 1024;

wire! {
    pub enum Request {
        0 => Ping,
        /// The host picks `id`, at random. Repeating it starts nothing.
        1 => Start { id: u64, job: Job, detach: bool },
        /// Output from byte number `from`, which also gives up all before it. Waits a moment for some.
        2 => Read { id: u64, from: u64 },
        /// Input from byte number `at`. The reply is `Written`; `close` counts once all is taken.
        3 => Write { id: u64, at: u64, data: Bytes, close: bool },
        /// For the process's group. One with the same `nonce` as the last is a repeat.
        4 => Signal { id: u64, signal: i32, nonce: u64 },
        5 => Resize { id: u64, size: Size },
        /// Its reader is done with it.
        6 => Forget { id: u64 },
        /// Sent after every restore: the readers that the snapshot knew are gone, so every process
        /// is forgotten, unless it is detached.
        7 => Restored,
        /// After `Done`, the connection carries the bytes of this TCP port on the guest's loopback.
        8 => Connect { port: u16 },
        9 => Machine { request: machine::Request },
    }
}

wire! {
    pub enum Reply {
        0 => Done,
        /// `errno` is 0 if the cause has none.
        1 => Failed { errno: i32, message: String },
        /// `from` is the number of the first byte. `exit` comes only with the last of the output.
        2 => Output { from: u64, chunks: Vec<Chunk>, exit: Option<Exit>, is_detached: bool },
        /// How much input it has taken in all; `u64::MAX` once it takes no more.
        3 => Written { total: u64 },
    }
}

wire! {
    /// Everything with streams is a job, so that copies go on across commits as commands do.
    pub enum Job {
        0 => Run { command: Command },
        /// Writes a tar archive of `path`: `.` and a directory's contents, or one file.
        1 => Pack { path: Bytes },
        /// Reads a tar archive into the directory `path`. If `path` is no directory, the archive's
        /// top entry becomes `path`. All then belongs to the user `owner`.
        2 => Unpack { path: Bytes, owner: String },
        /// Reads an OCI layer, and lays it over `path`. What it writes gets the present time.
        3 => Apply { path: Bytes },
    }
}

wire! {
    #[derive(Default)]
    pub struct Command {
        pub words: Vec<Bytes>,
        /// `K=V`; later ones win. `HOME` and `PATH` have defaults.
        pub env: Vec<Bytes>,
        pub dir: Bytes,
        /// `USER[:GROUP]`, by name or number; empty for the agent's own.
        pub user: String,
        /// Without it, its input is empty.
        pub stdin: bool,
        /// All three streams are then one terminal.
        pub terminal: Option<Size>,
        /// Its group is killed after this long; 0 for never.
        pub timeout_ms: u64,
    }
}

wire! {
    #[derive(Copy)]
    pub struct Size {
        pub rows: u16,
        pub columns: u16,
    }
}

wire! {
    /// Both streams share one numbering, which keeps their order.
    pub struct Chunk {
        pub is_stderr: bool,
        pub data: Bytes,
    }
}

wire! {
    #[derive(Copy)]
    pub struct Exit {
        /// As a shell gives it: 128 + N for signal N.
        pub code: u8,
        pub timed_out: bool,
    }
}
