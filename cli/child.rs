//! Running a command as if it had been started in our place.

pub mod stand_in;
pub mod tee;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};

use nix::errno::Errno;
use nix::libc::SI_KERNEL;
use nix::sys::signal::{self, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid, getsid};
use rustix::process::{Resource, Rlimit, WaitId, WaitIdOptions, getrlimit, setrlimit, waitid};

use self::stand_in::StandIn;
use self::tee::Tee;

const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];

enum Stage {
    /// A signal ends this process.
    Alone,
    Running(Pid),
    Diverted(Sender<Signal>),
    /// The signal that ended the command may reach us late, and must not cost its commit.
    JustEnded,
}

/// Takes this process's signals, to pass them on.
pub struct Supervisor {
    stage: Arc<Mutex<Stage>>,
    original_mask: SigSet,
    original_file_limit: Rlimit,
    pub stand_in: StandIn,
}

impl Supervisor {
    /// Call it before any thread exists, since each inherits the mask.
    pub fn start() -> nix::Result<Self> {
        let signals = SigSet::from_iter(PASSED_ON);
        let original_mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let (incoming, stage) = (
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?,
            Arc::new(Mutex::new(Stage::Alone)),
        );
        let shared = Arc::clone(&stage);
        std::thread::spawn(move || {
            while let Ok(Some(info)) = incoming.read_signal() {
                let Ok(signal) = Signal::try_from(info.ssi_signo as i32) else {
                    continue;
                };
                let mut stage = shared.lock().unwrap_or_else(PoisonError::into_inner);
                match *stage {
                    Stage::Alone => std::process::exit(128 + signal as i32),
                    Stage::Diverted(ref to) => drop(to.send(signal)),
                    Stage::JustEnded => *stage = Stage::Alone,
                    Stage::Running(_) if info.ssi_code == SI_KERNEL && reached_group(signal) => {}
                    Stage::Running(child) => drop(signal::kill(child, signal)),
                }
            }
        });
        // A commit wants all the descriptors that it can get, and the command what it was given.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        Ok(Self { stage, original_mask, original_file_limit: limit, stand_in: StandIn::default() })
    }

    /// Hands the signals that come during `work` to `to`, for a command that runs elsewhere.
    pub fn divert<T>(&self, to: Sender<Signal>, work: impl FnOnce() -> T) -> T {
        let stage = || self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        *stage() = Stage::Diverted(to);
        let result = work();
        *stage() = Stage::JustEnded;
        result
    }

    /// Returns the exit code as a shell gives it: 128 + N for signal N.
    pub fn run(&self, command: &[OsString], tee: Option<&Tee>) -> nix::Result<u8> {
        let stage = || self.stage.lock().unwrap_or_else(PoisonError::into_inner);
        let mut starting = stage();
        let (program, arguments) = command.split_first().ok_or(Errno::ENOENT)?;
        let (mask, file_limit) = (self.original_mask, self.original_file_limit);
        let prepared = || {
            let mut command = Command::new(program);
            command.args(arguments);
            tee.iter().for_each(|tee| tee.attach(&mut command));
            let inherit = move || {
                setrlimit(Resource::Nofile, file_limit)?;
                Ok(mask.thread_set_mask()?)
            };
            // SAFETY: the closure makes two system calls, and neither allocates nor locks.
            #[allow(unsafe_code)]
            unsafe {
                command.pre_exec(inherit)
            };
            command
        };
        let child = self
            .stand_in
            .spawn(prepared, |mut command| command.spawn())
            .map_err(|error| Errno::try_from(error).unwrap_or(Errno::EINVAL))?;
        let child = Pid::from_raw(child.id() as i32);
        *starting = Stage::Running(child);
        drop(starting);

        // It is never reaped here, so its id cannot pass to another process while signals go to it.
        let pid = rustix::process::Pid::from_raw(child.as_raw()).ok_or(Errno::ECHILD)?;
        let status = rustix::io::retry_on_intr(|| {
            waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)
        });
        *stage() = Stage::JustEnded;
        let status = status.ok().flatten().ok_or(Errno::ECHILD)?;
        let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
        Ok(code.ok_or(Errno::ECHILD)? as u8)
    }
}

/// A terminal signals its whole foreground group, but hangs up on a session's leader alone.
fn reached_group(signal: Signal) -> bool {
    match signal {
        Signal::SIGHUP => getsid(None) != Ok(getpid()),
        other => other != Signal::SIGALRM,
    }
}
