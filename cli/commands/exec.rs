use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Instant;

use nix::errno::Errno;
use sbx_proto::{ProcessExit, Program, StatusRequest};
use sbx_server::{Calls, Ended, Error, Excerpt, Step, Unary, is_sandbox};

use crate::child::Supervisor;
use crate::child::stand_in::StandIn;
use crate::child::tee::Tee;
use crate::context::{Context, bytes};
use crate::failure::{Failure, Result};
use crate::inside::{self, Process};
use crate::parse;
use crate::text::{Text, short};

/// These three are as `env` and `timeout` have them.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Run a command in the workspace, and commit what it did
///
/// In a sandbox's workspace it runs inside the sandbox, and otherwise on this host.
///
/// The commit has the metadata command, exit_code and duration_ms, and an excerpt of the output for
/// `sbx show --output`. Files that were unsaved before get a commit of their own. Streams and
/// signals are the command's; sbx writes only to stderr.
/// Exits as the command did, with 127 if it is not found, 124 after a timeout, or 125 for a
/// failure of sbx.
#[derive(clap::Args, Default)]
#[command(after_help = "\
Examples:
  sbx exec -- pip install requests
  sbx exec --rollback-on-failure --meta turn=7 -- sh -c 'make && make test'
  sbx exec --detach -- flask run
  sbx log --where exit_code=2")]
pub struct Args {
    /// If the command fails, commit its result and then return to the state before it. Other
    /// steps in the workspace take turns with this one
    #[arg(long)]
    rollback_on_failure: bool,
    /// Commit nothing
    #[arg(long, conflicts_with = "rollback_on_failure")]
    pub(super) no_commit: bool,
    /// Describe the commit [default: the command]
    #[arg(short, long, value_name = "MSG", allow_hyphen_values = true)]
    pub(super) message: Option<String>,
    /// Attach more metadata
    #[arg(long, value_name = "K=V", value_parser = parse::pair)]
    meta: Vec<(String, String)>,
    /// Record this author instead of the user's name
    #[arg(long, value_name = "NAME")]
    author: Option<String>,
    /// Store files that never stop changing, and name them in the commit
    #[arg(long)]
    allow_changing: bool,
    /// In a sandbox, give it this process's stdin
    #[arg(short, long)]
    pub(super) interactive: bool,
    /// In a sandbox, give it a terminal
    #[arg(short, long)]
    pub(super) tty: bool,
    /// Leave it running in the sandbox, and print its id for `sbx sandbox logs`
    #[arg(short, long, conflicts_with_all = ["rollback_on_failure", "interactive"])]
    detach: bool,
    /// In a sandbox, kill it after this long, such as 90s
    #[arg(long, value_name = "DURATION", value_parser = parse::non_empty)]
    timeout: Option<String>,
    #[command(flatten)]
    pub(super) setting: Setting,
    /// The command and its arguments; no shell is involved
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub(super) command: Vec<OsString>,
}

/// What replaces the image's own.
#[derive(clap::Args, Default, PartialEq)]
pub(super) struct Setting {
    /// Set a variable in the sandbox
    #[arg(short, long, value_name = "K=V")]
    pub env: Vec<String>,
    /// Run as this user of the sandbox [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]", value_parser = parse::non_empty)]
    pub user: Option<String>,
    /// Run in this directory of the sandbox [default: the image's]
    #[arg(short, long, value_name = "DIR", value_parser = parse::non_empty)]
    pub workdir: Option<String>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    run_where(cx, args, false)
}

/// Unless it `needs_sandbox`, the command may run on this host.
pub(super) fn run_where(cx: &Context, args: Args, needs_sandbox: bool) -> Result {
    let code = step(cx, &args, needs_sandbox).unwrap_or_else(|failure| {
        let code = match &failure {
            Failure::Error(error) if error.reason() == "COMMAND_NOT_FOUND" => NOT_FOUND,
            Failure::Error(error) if error.reason() == "CANNOT_RUN" => CANNOT_RUN,
            _ => OWN_FAILURE,
        };
        failure.report(cx.json);
        code
    });
    if code == 0 { Ok(()) } else { Err(Failure::Exit(code)) }
}

fn step(cx: &Context, args: &Args, needs_sandbox: bool) -> Result<u8> {
    let mut supervisor = Supervisor::start()
        .map_err(|errno| Error::failed(format!("cannot watch for signals: {}", errno.desc())))?;
    let (program, calls) = (program(args), &Caller { cx, is_waiting: Cell::new(false) });
    let options = sbx_proto::Step {
        message: args.message.clone().unwrap_or_default(),
        metadata: args.meta.iter().cloned().collect(),
        author: args.author.clone().unwrap_or_default(),
        rollback_on_failure: args.rollback_on_failure,
        allow_changing: args.allow_changing,
    };
    let begin = || Step::begin(calls, cx.scope(), options, &program.command);
    let step = (!args.no_commit).then(begin).transpose()?;
    let status = || StatusRequest { scope: cx.scope(), max_changes: 1 };
    let workspace = match &step {
        Some(step) => step.workspace.clone(),
        None => cx.call(status())?.workspace.unwrap_or_default(),
    };
    let needs_sandbox =
        needs_sandbox || args.timeout.is_some() || args.setting != Setting::default();

    let (started, mut process) = (Instant::now(), String::new());
    let (exit, output) = if args.detach {
        process = Process::start(cx, program, true)?.id;
        (ProcessExit::default(), None)
    } else if needs_sandbox || is_sandbox(&workspace.kind) {
        let mut excerpt = Excerpt::default();
        (inside::run(cx, &supervisor, program, &mut excerpt)?, Some(excerpt.finish()))
    } else {
        cx.require_local("exec outside a sandbox")?;
        supervisor.stand_in = StandIn::of(&workspace);
        let tee = step.as_ref().map(|_| Tee::start()).transpose();
        let tee =
            tee.map_err(|error| Error::failed(format!("cannot record the output: {error}")))?;
        let code = on_host(cx, supervisor, &args.command, tee.as_ref())?.into();
        (ProcessExit { code, timed_out: false }, tee.and_then(Tee::finish))
    };
    let (code, duration_ms) = (exit.code as u8, started.elapsed().as_millis() as u64);
    let ended = step.map(|step| step.end(calls, code, duration_ms, output)).transpose()?;
    let Ended { commit, rolled_back_to, saved } = ended.unwrap_or_default();

    if args.detach && !cx.json {
        let _ = writeln!(io::stdout(), "{process}");
    }
    let how = match exit.timed_out {
        true => "timed out".to_owned(),
        false if args.detach => "started".to_owned(),
        false => format!("exit {code}"),
    };
    if cx.json {
        let facts = serde_json::json!({
            "id": commit, "exit_code": code, "duration_ms": duration_ms,
            "rolled_back_to": rolled_back_to, "timed_out": exit.timed_out, "process": process,
        });
        note(&facts.to_string());
    } else if !rolled_back_to.is_empty() {
        if !saved.is_empty() {
            note(&format!("sbx: saved unsaved work as {saved}"));
        }
        let (before, failed) = (short(&rolled_back_to), short(&commit));
        note(&format!("sbx: {how}; rolled back to {before}, and the failed step is {failed}"));
    } else if !cx.quiet && !commit.is_empty() {
        note(&format!("sbx: {how} after {duration_ms} ms; committed {}", short(&commit)));
    } else if !cx.quiet && exit.timed_out {
        note(&format!("sbx: {how} after {duration_ms} ms"));
    }
    Ok(code)
}

fn program(args: &Args) -> Program {
    let Setting { env, user, workdir } = &args.setting;
    let term = std::env::var("TERM").unwrap_or("xterm".into());
    let env = args.tty.then(|| format!("TERM={term}")).into_iter().chain(env.iter().cloned());
    Program {
        command: args.command.iter().map(bytes).collect(),
        env: env.map(bytes).collect(),
        workdir: workdir.as_ref().map(bytes).unwrap_or_default(),
        user: user.clone().unwrap_or_default(),
        stdin: args.interactive,
        terminal: args.tty.then(inside::terminal_size),
        timeout: args.timeout.clone().unwrap_or_default(),
        ..Program::default()
    }
}

fn on_host(
    cx: &Context,
    supervisor: Supervisor,
    command: &[OsString],
    tee: Option<&Tee>,
) -> Result<u8> {
    let dir = cx.host_path(".")?;
    std::env::set_current_dir(OsStr::from_bytes(&dir))
        .map_err(|error| Error::failed(format!("cannot enter {}: {error}", Text(&dir))))?;
    Ok(supervisor.run(command, tee).map_err(|errno| match errno {
        Errno::ECHILD => {
            Error::failed("the command's exit code cannot be had, since SIGCHLD is ignored")
        }
        errno => Error::failed(format!("cannot run {:?}: {}", command[0], errno.desc()))
            .with_reason(if errno == Errno::ENOENT { "COMMAND_NOT_FOUND" } else { "CANNOT_RUN" })
            .with_hint("for shell syntax, use `sbx exec -- sh -c '...'`"),
    })?)
}

struct Caller<'a> {
    cx: &'a Context,
    is_waiting: Cell<bool>,
}

impl Calls for Caller<'_> {
    fn call<R: Unary>(&self, request: R) -> sbx_server::Result<R::Reply> {
        self.cx.call(request).map_err(|failure| match failure {
            Failure::Error(error) => error,
            Failure::Exit(code) => Error::failed(format!("it ended with code {code}")),
        })
    }

    fn store_dir(&self) -> &Path {
        self.cx.client.store_dir()
    }

    fn waits_for(&self, lock: &Path) -> sbx_server::Result<bool> {
        if !self.is_waiting.replace(true) {
            // A step that another step runs is part of that one.
            if is_open_in_an_ancestor(lock) {
                return Ok(false);
            } else if !self.cx.quiet && !self.cx.json {
                note("sbx: waiting for another step in this workspace");
            }
        }
        Ok(true)
    }
}

fn is_open_in_an_ancestor(file: &Path) -> bool {
    let parent = |pid: &u32| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent).any(|pid| {
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == file))
    })
}

fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
