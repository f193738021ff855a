//! The calls that run programs in a sandbox.

use std::path::Path;
use std::time::Instant;
use std::{iter, thread};

use bytes::Bytes;
use sbx_guest::protocol::{Chunk, Command, Exit, Job, Size};
use sbx_guest::{Output, Process};
use sbx_proto::{self as proto, ExecReply, Program, Reply, Scope};
use sbx_sandbox::{Spec, from_agent};
use sbx_store::history::{Context, parse_duration};

use sbx_work::verbs::Excerpt;

use super::step::{Calls, Step};
use crate::call::Call;
use crate::handlers::place::{self, given};
use crate::rpc::{self, Sink};
use crate::service::Service;
use crate::{Error, Result, Unary};

/// As `timeout` has it.
const TIMED_OUT: u32 = 124;

fn agent(
    service: &Service,
    call: &Call,
    context: &Context,
    wake: bool,
) -> Result<sbx_guest::Agent> {
    Ok(service.sandboxes.uses.agent(&service.request(call), service, context.workspace()?, wake)?)
}

fn parse_id(id: &str) -> Result<u64> {
    u64::from_str_radix(id.trim(), 16)
        .map_err(|_| Error::invalid(format!("{id:?} is not the id of a process")))
}

fn find(service: &Service, call: &Call, scope: &Option<Scope>, id: &str) -> Result<Process> {
    let id = parse_id(id)?;
    let agent = agent(service, call, &place::context(service, call, scope)?, false)?;
    let (server, task) = (service.handle(), call.task.clone());
    Ok(agent
        .cancelled_by(move || server.check_serving().is_err() || task.check().is_err())
        .process(id))
}

/// Reads and writes may wait for ever, so a server that stops leaves them to the next.
fn repeatable(service: &Service, error: sbx_guest::Error) -> Error {
    service.check_serving().err().unwrap_or_else(|| from_agent(error).into())
}

fn name(process: &Process) -> String {
    format!("{:016x}", process.id)
}

fn size(size: proto::TerminalSize) -> Size {
    let fit = |number: u32| number.try_into().unwrap_or(u16::MAX);
    Size { rows: fit(size.rows), columns: fit(size.columns) }
}

pub(super) fn check_env(pairs: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
    pairs.into_iter().try_for_each(|pair| match pair.as_ref() {
        pair if pair.iter().position(|byte| *byte == b'=') > Some(0) && !pair.contains(&0) => {
            Ok(())
        }
        pair => Err(sbx_store::Error::invalid("variable", pair, "give NAME=VALUE").into()),
    })
}

fn job(service: &Service, context: &Context, program: Program) -> Result<Job> {
    let workspace = context.workspace()?;
    let head = workspace.head.commit.map(|id| service.store.read_commit(id)).transpose()?;
    let spec = head.as_ref().and_then(Spec::of).unwrap_or_else(|| Spec::bare(workspace.kind()));
    // Unless it is a VM, its directory is its root, so the caller may stand in it.
    let is_below = workspace.tie.overlay.is_some() && !context.subdir.is_empty();
    let here = if is_below { context.subdir.as_slice() } else { spec.workdir.as_bytes() };
    let from_here = |path: &[u8]| {
        let (start, gap): (_, &[u8]) = (here.strip_prefix(b"/").unwrap_or(here), b"/");
        let whole = match path {
            [b'/', ..] => path.to_vec(),
            _ if start.is_empty() || path.is_empty() => [gap, start, path].concat(),
            _ => [gap, start, gap, path].concat(),
        };
        sbx_guest::wire::Bytes(whole)
    };
    let user = given(&program.user).unwrap_or(&spec.user).to_owned();
    check_env(&program.env)?;
    match (&program.command[..], &program.copy_in[..], &program.copy_out[..]) {
        ([], [_, ..], []) => Ok(Job::Unpack { path: from_here(&program.copy_in), owner: user }),
        ([], [], [_, ..]) => Ok(Job::Pack { path: from_here(&program.copy_out) }),
        ([_, ..], [], []) => {
            let timeout = given(&program.timeout).map(parse_duration).transpose()?;
            let env = spec.env.iter().map(Into::into).chain(program.env.iter().map(Into::into));
            let command = Command {
                words: program.command.iter().map(Into::into).collect(),
                env: env.collect(),
                dir: from_here(&program.workdir),
                user,
                stdin: program.stdin,
                terminal: program.terminal.map(size),
                timeout_ms: timeout.map_or(0, |time| time.as_micros().div_ceil(1000) as u64),
            };
            Ok(Job::Run { command })
        }
        _ => Err(Error::invalid("give one of a command, a path to copy in and a path to copy out")),
    }
}

fn launch(
    service: &Service,
    call: &Call,
    scope: &Option<Scope>,
    program: Program,
    detach: bool,
    id: Option<u64>,
) -> Result<(Process, Output)> {
    let context = place::context(service, call, scope)?;
    let word = String::from_utf8_lossy(program.command.first().map_or(&[], |it| it)).into_owned();
    let job = job(service, &context, program)?;
    let agent = agent(service, call, &context, true)?;
    let started = match id {
        Some(id) => agent.start_as(id, job, detach),
        None => agent.start(job, detach),
    };
    started.map_err(|error| match error {
        sbx_guest::Error::Failed { errno: errno @ 1.., .. } if !word.is_empty() => {
            let errno = nix::errno::Errno::from_raw(errno);
            let is_absent = errno == nix::errno::Errno::ENOENT;
            Error::failed(format!("cannot run {word:?} in the sandbox: {}", errno.desc()))
                .with_reason(if is_absent { "COMMAND_NOT_FOUND" } else { "CANNOT_RUN" })
                .with_hint("for shell syntax, use `sbx exec -- sh -c '...'`")
        }
        error @ sbx_guest::Error::Failed { .. } => {
            Error::from(from_agent(error)).with_reason("CANNOT_START")
        }
        error => from_agent(error).into(),
    })
}

fn convert(
    (chunks, exit): (Vec<Chunk>, Option<Exit>),
) -> (Vec<proto::ProcessOutput>, Option<proto::ProcessExit>) {
    let piece = |Chunk { is_stderr, data }| proto::ProcessOutput { data: data.0, is_stderr };
    let exit = exit.map(|Exit { code, timed_out }| proto::ProcessExit {
        code: if timed_out { TIMED_OUT } else { code.into() },
        timed_out,
    });
    (chunks.into_iter().map(piece).collect(), exit)
}

pub(super) fn start(
    service: &Service,
    call: &Call,
    request: proto::StartProcessRequest,
) -> Result<proto::StartProcessReply> {
    let program = request.program.unwrap_or_default();
    let id = given(&request.process).map(parse_id).transpose()?;
    let (process, _) = launch(service, call, &request.scope, program, request.detach, id)?;
    Ok(proto::StartProcessReply { process: name(&process), ..Default::default() })
}

pub(super) fn read(
    service: &Service,
    call: &Call,
    request: proto::ReadProcessRequest,
) -> Result<proto::ReadProcessReply> {
    let mut stream = find(service, call, &request.scope, &request.process)?.output(request.offset);
    let (output, exit) = convert(stream.read().map_err(|error| repeatable(service, error))?);
    Ok(proto::ReadProcessReply { output, next_offset: stream.next, exit })
}

pub(super) fn write(
    service: &Service,
    call: &Call,
    request: proto::WriteProcessRequest,
) -> Result<proto::WriteProcessReply> {
    let mut input = find(service, call, &request.scope, &request.process)?.input(request.offset);
    let takes_more = match input.send(&request.data, request.close) {
        // It has ended, or its reader learns what else became of it.
        Err(sbx_guest::Error::Lost) => false,
        sent => sent.map_err(|error| repeatable(service, error))?,
    };
    Ok(proto::WriteProcessReply { closed: !takes_more })
}

pub(super) fn signal(
    service: &Service,
    call: &Call,
    request: proto::SignalProcessRequest,
) -> Result<proto::SignalProcessReply> {
    let process = find(service, call, &request.scope, &request.process)?;
    request.resize.map_or(Ok(()), |to| process.resize(size(to))).map_err(from_agent)?;
    if request.signal != 0 {
        process.signal(request.signal).map_err(from_agent)?;
    }
    Ok(proto::SignalProcessReply {})
}

pub(super) fn exec(
    service: &Service,
    call: &Call,
    request: proto::ExecRequest,
    sink: Sink<ExecReply>,
) -> Result<()> {
    let proto::ExecRequest { scope, program, input, no_commit, step } = request;
    let (mut program, calls) = (program.unwrap_or_default(), &Within { service, call });
    let (context, words) = (place::context(service, call, &scope)?, program.command.clone());
    agent(service, call, &context, true)?;
    let begin = || Step::begin(calls, scope.clone(), step.unwrap_or_default(), &words);
    let step = (!no_commit && !words.is_empty()).then(begin).transpose()?;
    let closes = !program.stdin && program.terminal.is_none();
    program.stdin |= !input.is_empty();

    let started = Instant::now();
    let (process, mut stream) = launch(service, call, &scope, program, false, None)?;
    let mut excerpt = Excerpt::default();
    let mut follow = || {
        sink(ExecReply { process: name(&process), ..Default::default() })?;
        loop {
            // Not with the reason that invites a repeat, since the command has run.
            service.check_serving().map_err(|error| Error::new(error.kind(), error))?;
            service.sandboxes.expiry.put_off(context.workspace()?);
            let (output, exit) = convert(stream.read().map_err(from_agent)?);
            output.iter().for_each(|piece| excerpt.push(&piece.data));
            if !output.is_empty() {
                sink(ExecReply { output, ..Default::default() })?;
            }
            if let Some(exit) = exit {
                return Ok::<_, Error>(exit);
            }
        }
    };
    let exit = thread::scope(|threads| {
        if !input.is_empty() || words.is_empty() {
            // Whatever stops the input shows in the output too.
            threads.spawn(|| process.input(0).send(&input, closes));
        }
        follow().inspect_err(|_| process.abandon())
    })?;
    let duration_ms = started.elapsed().as_millis() as u64;
    let output = Some(excerpt.finish());
    let ended =
        step.map(|step| step.end(calls, exit.code as u8, duration_ms, output)).transpose()?;
    let (commit, rolled_back_to) =
        ended.map(|it| (it.commit, it.rolled_back_to)).unwrap_or_default();
    sink(ExecReply { exit: Some(exit), duration_ms, commit, rolled_back_to, ..Default::default() })
}

/// Calls that one call makes, with its caller's rights.
struct Within<'a> {
    service: &'a Service,
    call: &'a Call,
}

impl Calls for Within<'_> {
    fn call<R: Unary>(&self, request: R) -> Result<R::Reply> {
        let method = rpc::find(R::PATH).ok_or_else(|| Error::not_found(R::PATH))?;
        let (mut source, mut bytes) = (iter::once(Ok(rpc::encode(&request))), Bytes::new());
        self.service.run(method, self.call, &mut source, &mut |reply| {
            bytes = reply;
            Ok(())
        })?;
        let mut reply: R::Reply = rpc::decode(bytes)?;
        reply.warnings_mut().into_iter().flatten().for_each(|it| self.call.task.warn(it.clone()));
        Ok(reply)
    }

    fn store_dir(&self) -> &Path {
        &self.service.store_dir
    }

    fn waits_for(&self, _: &Path) -> Result<bool> {
        self.service.check_serving()?;
        Ok(self.call.task.check().map(|()| true)?)
    }
}
