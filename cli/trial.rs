//! Running a command on one commit after another, in a workspace that is removed afterwards.

use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fmt, io};

use rustix::process::{Pid, Signal, kill_process_group};
use sbx_proto::{
    BisectReply, CheckoutRequest, ForkRequest, Program, RemoveWorkspaceRequest, RollbackRequest,
    Scope, StatusRequest,
};
use sbx_server::Error;
use tokio::runtime::Runtime;
use tokio::signal::unix::{self, SignalKind};

use crate::child::stand_in::StandIn;
use crate::context::{Context, bytes};
use crate::failure::{Failure, Result};
use crate::inside::Process;
use crate::text::short;

const SKIP_CODE: i32 = 125;
const STOP_SIGNALS: [Signal; 3] = [Signal::INT, Signal::TERM, Signal::HUP];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Good,
    Bad,
    Skipped,
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Good => "good",
            Self::Bad => "bad",
            Self::Skipped => "skipped",
        })
    }
}

pub struct Scratch<'a> {
    cx: &'a Context,
    command: &'a [OsString],
    repo: String,
    /// Private, and around the workspace, whose own mode comes from the commit.
    holder: PathBuf,
    subdir: PathBuf,
    /// Whether it is a fork of the caller's sandbox, on a branch of its own.
    is_sandbox: bool,
    is_checked_out: bool,
    runtime: Runtime,
    /// Caught from the start, so that an interruption still removes the workspace.
    stops: [unix::Signal; 3],
}

impl<'a> Scratch<'a> {
    pub fn new(cx: &'a Context, start: &BisectReply, command: &'a [OsString]) -> Result<Self> {
        let (kind, status) =
            (&start.sandbox_kind, StatusRequest { scope: cx.scope(), max_changes: 1 });
        let is_in_one =
            || cx.call(status).is_ok_and(|it| it.workspace.unwrap_or_default().kind == *kind);
        if !kind.is_empty() && !is_in_one() {
            let error = Error::refused("a sandbox's commits are tested inside a fork of it");
            let hint = format!(
                "do this in its workspace, or make one with `sbx run REV --kind {kind} --to DIR`"
            );
            return Err(error.with_hint(hint).into());
        }
        let listen = || -> io::Result<_> {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let entered = runtime.enter();
            let [int, term, hup] =
                STOP_SIGNALS.map(|signal| unix::signal(SignalKind::from_raw(signal.as_raw())));
            drop(entered);
            Ok((runtime, [int?, term?, hup?]))
        };
        let (runtime, stops) =
            listen().map_err(|error| Error::failed(format!("cannot catch signals: {error}")))?;
        let nanos = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().subsec_nanos();
        let holder = env::temp_dir().join(format!("sbx-bisect-{}-{nanos}", std::process::id()));
        let holder = (DirBuilder::new().mode(0o700).create(&holder))
            .and_then(|()| holder.canonicalize())
            .map_err(|error| {
                Error::failed(format!("cannot create {}: {error}", holder.display()))
                    .with_hint("name another directory in TMPDIR")
            })?;
        Ok(Self {
            cx,
            command,
            repo: start.repo.clone(),
            holder,
            subdir: OsStr::from_bytes(&start.subdir).into(),
            is_sandbox: !kind.is_empty(),
            is_checked_out: false,
            runtime,
            stops,
        })
    }

    fn dir(&self) -> PathBuf {
        self.holder.join(if self.is_sandbox { "1" } else { "work" })
    }

    pub fn test(&mut self, id: &str) -> Result<Verdict> {
        self.check_out(id)?;
        let dir = self.dir().join(&self.subdir);
        if !dir.is_dir() {
            return Ok(Verdict::Skipped);
        }
        let ending =
            if self.is_sandbox { self.run_inside(id, &dir) } else { self.run_on_host(id, &dir) };
        match ending? {
            Ending::Exited(Some(0)) => Ok(Verdict::Good),
            Ending::Exited(Some(SKIP_CODE)) => Ok(Verdict::Skipped),
            Ending::Exited(_) => Ok(Verdict::Bad),
            Ending::Stopped(signal) => Err(Failure::Exit(128 + signal.as_raw() as u8)),
        }
    }

    fn run_on_host(&mut self, id: &str, dir: &Path) -> Result<Ending> {
        let scope = Some(Scope { dir: bytes(self.dir()), ..Scope::default() });
        let status = self.cx.call(StatusRequest { scope, max_changes: 1 })?;
        let stand_in = StandIn::of(&status.workspace.unwrap_or_default());
        let run = supervise(self.command, dir, id, &stand_in, &mut self.stops);
        Ok(self.runtime.block_on(run).map_err(|error| {
            let program = self.command[0].display();
            Error::failed(format!("cannot run {program} at {}: {error}", short(id)))
                .with_hint("give an absolute path for a program that not every commit has")
        })?)
    }

    fn run_inside(&mut self, id: &str, dir: &Path) -> Result<Ending> {
        let program = Program {
            command: self.command.iter().map(bytes).collect(),
            env: vec![format!("SBX_COMMIT={id}").into()],
            ..Program::default()
        };
        let scope = Some(Scope { dir: bytes(dir), ..Scope::default() });
        let process = Process::start_in(self.cx, scope, program, false)?;
        let followed = self.runtime.spawn_blocking(move || {
            process.follow(|output| {
                output.iter().for_each(|piece| drop(io::stderr().write_all(&piece.data)));
                Ok(())
            })
        });
        self.runtime.block_on(async {
            tokio::select! {
                signal = stopped(&mut self.stops) => Ok(Ending::Stopped(signal)),
                exit = followed => Ok(Ending::Exited(Some(exit.map_err(Error::failed)??.code as i32))),
            }
        })
    }

    /// Rewrites only what differs, which includes all that the last run left behind.
    fn check_out(&mut self, id: &str) -> Result {
        let (rev, dir) = (id.to_owned(), bytes(self.dir()));
        let scope = Scope { repo: self.repo.clone(), ..Scope::default() };
        if std::mem::replace(&mut self.is_checked_out, true) {
            let scope = Some(Scope { dir, ..scope });
            let (exact, discard) = (true, true);
            self.cx.call(RollbackRequest {
                scope,
                rev,
                exact,
                discard,
                kill: true,
                ..Default::default()
            })?;
        } else if self.is_sandbox {
            let prefix = self.holder.file_name().unwrap_or_default().to_string_lossy().into();
            let (scope, to) = (self.cx.scope(), bytes(&self.holder));
            self.cx.call(ForkRequest { scope, rev, count: 1, to, prefix, ..Default::default() })?;
        } else {
            self.cx.call(CheckoutRequest {
                scope: self.cx.scope().map(|own| Scope { dir: own.dir, ..scope }),
                rev,
                to: dir,
                ..Default::default()
            })?;
        }
        Ok(())
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if self.dir().exists() {
            let dir = bytes(self.dir());
            let request = RemoveWorkspaceRequest {
                dir,
                delete: true,
                with_branch: self.is_sandbox,
                discard: true,
                kill: true,
            };
            if let Err(failure) = self.cx.call(request) {
                failure.report(self.cx.json);
            }
        }
        let _ = fs::remove_dir_all(&self.holder);
    }
}

enum Ending {
    Exited(Option<i32>),
    Stopped(Signal),
}

async fn stopped([int, term, hup]: &mut [unix::Signal; 3]) -> Signal {
    tokio::select! {
        _ = int.recv() => Signal::INT,
        _ = term.recv() => Signal::TERM,
        _ = hup.recv() => Signal::HUP,
    }
}

async fn supervise(
    command: &[OsString],
    dir: &Path,
    id: &str,
    stand_in: &StandIn,
    stops: &mut [unix::Signal; 3],
) -> io::Result<Ending> {
    let prepared = || {
        let mut prepared = Command::new(&command[0]);
        prepared.args(&command[1..]).current_dir(dir).env("PWD", dir).env("SBX_COMMIT", id);
        prepared.stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
        prepared
    };
    let mut child = stand_in.spawn(prepared, |it| tokio::process::Command::from(it).spawn())?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let ending = tokio::select! {
        biased;
        signal = stopped(stops) => Ending::Stopped(signal),
        status = child.wait() => Ending::Exited(status?.code()),
    };
    // Whatever it left running would write into the next commit's files.
    if let Some(group) = group {
        let _ = kill_process_group(group, Signal::KILL);
    }
    child.wait().await.map(|_| ending)
}
