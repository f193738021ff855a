//! A program in the workspace's sandbox, joined to this process's streams.

use std::io::{self, IsTerminal, Read, Write};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use rustix::termios::{self, OptionalActions, Termios};
use sbx_proto::{
    ProcessExit, ProcessOutput, Program, ReadProcessReply, ReadProcessRequest, Scope,
    SignalProcessRequest, StartProcessRequest, TerminalSize, WriteProcessRequest,
};
use sbx_server::{Client, Error, ErrorKind, Excerpt, Unary};

use crate::child::Supervisor;
use crate::context::Context;
use crate::failure::Result;

const PIECE_BYTES: usize = 256 << 10;
/// How often a call is made again when the server has gone, as in an upgrade.
const MAX_REPEATS: usize = 3;
const DEFAULT_SIZE: TerminalSize = TerminalSize { rows: 24, columns: 80 };

#[derive(Clone)]
pub struct Process {
    /// One of its own, which threads can share and which draws no progress.
    client: Arc<Client>,
    scope: Option<Scope>,
    pub id: String,
}

impl Process {
    pub fn start(cx: &Context, program: Program, detach: bool) -> Result<Self> {
        Self::start_in(cx, cx.scope(), program, detach)
    }

    pub fn start_in(
        cx: &Context,
        scope: Option<Scope>,
        program: Program,
        detach: bool,
    ) -> Result<Self> {
        let request = StartProcessRequest {
            scope: scope.clone(),
            program: Some(program),
            detach,
            ..Default::default()
        };
        Ok(Self { scope, ..Self::known_as(cx, cx.call(request)?.process) })
    }

    pub fn known_as(cx: &Context, id: String) -> Self {
        Self { client: Arc::new(cx.client.unobserved()), scope: cx.scope(), id }
    }

    fn call<R: Unary + Clone>(&self, request: R) -> sbx_server::Result<R::Reply> {
        for _ in 0..MAX_REPEATS {
            match self.client.call(request.clone()) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {}
                outcome => return outcome,
            }
        }
        self.client.call(request)
    }

    pub fn read(&self, offset: u64) -> sbx_server::Result<ReadProcessReply> {
        self.call(ReadProcessRequest {
            scope: self.scope.clone(),
            process: self.id.clone(),
            offset,
        })
    }

    /// Hands all its output to `each`, which is also called now and then with none.
    pub fn follow(&self, mut each: impl FnMut(&[ProcessOutput]) -> Result) -> Result<ProcessExit> {
        let mut offset = 0;
        loop {
            let reply = self.read(offset)?;
            each(&reply.output)?;
            offset = reply.next_offset;
            if let Some(exit) = reply.exit {
                return Ok(exit);
            }
        }
    }

    /// Gives it all of `input`, or as much as it takes.
    pub fn feed(&self, mut input: impl Read) -> sbx_server::Result<()> {
        let (mut buffer, mut offset) = (vec![0; PIECE_BYTES], 0);
        loop {
            let count = match input.read(&mut buffer) {
                Err(error)
                    if [io::ErrorKind::Interrupted, io::ErrorKind::WouldBlock]
                        .contains(&error.kind()) =>
                {
                    thread::sleep(Duration::from_millis(10));
                    continue;
                }
                read => {
                    read.map_err(|error| Error::failed(format!("cannot read the input: {error}")))?
                }
            };
            let (scope, process) = (self.scope.clone(), self.id.clone());
            let (data, close) = (buffer[..count].to_vec(), count == 0);
            if self.call(WriteProcessRequest { scope, process, offset, data, close })?.closed
                || close
            {
                return Ok(());
            }
            offset += count as u64;
        }
    }

    /// If this fails, so does the next read.
    fn tell(&self, signal: Option<Signal>, resize: Option<TerminalSize>) {
        let (scope, process) = (self.scope.clone(), self.id.clone());
        let signal = signal.map_or(0, |signal| signal as i32);
        let _ = self.client.call(SignalProcessRequest { scope, process, signal, resize });
    }
}

pub fn print(output: &[ProcessOutput]) -> io::Result<()> {
    output.iter().try_for_each(|piece| match piece.is_stderr {
        true => io::stderr().write_all(&piece.data),
        false => io::stdout().write_all(&piece.data).and_then(|()| io::stdout().flush()),
    })
}

pub fn terminal_size() -> TerminalSize {
    let size = termios::tcgetwinsize(io::stdout()).or_else(|_| termios::tcgetwinsize(io::stdin()));
    let size = size.ok().filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(DEFAULT_SIZE, |it| TerminalSize {
        rows: it.ws_row.into(),
        columns: it.ws_col.into(),
    })
}

/// Runs `program` as if it had been started in our place.
pub fn run(
    cx: &Context,
    supervisor: &Supervisor,
    program: Program,
    excerpt: &mut Excerpt,
) -> Result<ProcessExit> {
    let (has_input, mut size) = (program.stdin, program.terminal);
    let (signals, incoming) = mpsc::channel();
    let process = Process::start(cx, program, false)?;
    supervisor.divert(signals, || {
        let _raw = (has_input && size.is_some() && io::stdin().is_terminal())
            .then(Raw::enter)
            .transpose()?;
        let (signalled, fed) = (process.clone(), process.clone());
        thread::spawn(move || {
            incoming.iter().for_each(|signal| signalled.tell(Some(signal), None))
        });
        let (failed, failure) = mpsc::channel();
        if has_input {
            thread::spawn(move || fed.feed(io::stdin()).map_err(|error| failed.send(error)));
        }
        process.follow(|output| {
            // Ending its input instead would pass a part off as the whole.
            if let Ok(error) = failure.try_recv() {
                process.tell(Some(Signal::SIGKILL), None);
                return Err(error.into());
            }
            if size.is_some_and(|size| size != terminal_size()) {
                size = Some(terminal_size());
                process.tell(None, size);
            }
            output.iter().for_each(|piece| excerpt.push(&piece.data));
            if print(output).is_err() {
                process.tell(Some(Signal::SIGPIPE), None);
            }
            Ok(())
        })
    })
}

/// While it lives, every key goes to the sandbox's terminal, which echoes it.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let enter = || {
            let before = termios::tcgetattr(io::stdin())?;
            let mut raw = before.clone();
            raw.make_raw();
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw).map(|()| Self(before))
        };
        Ok(enter()
            .map_err(|error| Error::failed(format!("cannot set the terminal up: {error}")))?)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
