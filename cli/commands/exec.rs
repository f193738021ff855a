use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::Instant;

use nix::errno::Errno;
use sbx_proto::{CommitRequest, RollbackRequest, StatusRequest};
use sbx_server::Error;

use crate::child::Supervisor;
use crate::child::stand_in::StandIn;
use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, short};

/// These three are as `env` and `timeout` have them.
const OWN_FAILURE: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;
/// A command line may be longer than a commit's message or metadata.
const MAX_TEXT_BYTES: usize = 256 << 10;

/// Run a command in the workspace, and commit what it did
///
/// The commit has the metadata command, exit_code and duration_ms. Work that was unsaved before
/// gets a commit of its own. Streams and signals are the command's; sbx writes only to stderr.
/// Exits as the command did, with 127 if it is not found, or 125 for a failure of sbx.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx exec -- pip install requests
  sbx exec --rollback-on-failure --meta turn=7 -- sh -c 'make && make test'
  sbx log --where exit_code=2")]
pub struct Args {
    /// If the command fails, commit its result and then return to the state before it
    #[arg(long)]
    rollback_on_failure: bool,
    /// Describe the commit [default: the command]
    #[arg(short, long, value_name = "MSG", allow_hyphen_values = true)]
    message: Option<String>,
    /// Attach more metadata
    #[arg(long, value_name = "K=V", value_parser = parse::pair)]
    meta: Vec<(String, String)>,
    /// Record this author instead of the user's name
    #[arg(long, value_name = "NAME")]
    author: Option<String>,
    /// Store files that never stop changing, and name them in the commit
    #[arg(long)]
    allow_changing: bool,
    /// The command and its arguments; no shell is involved
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    match step(cx, &args) {
        Ok(0) => Ok(()),
        Ok(code) => Err(Failure::Exit(code)),
        Err(failure) => {
            failure.report(cx.json);
            Err(Failure::Exit(OWN_FAILURE))
        }
    }
}

fn step(cx: &Context, args: &Args) -> Result<u8> {
    let mut supervisor = Supervisor::start()
        .map_err(|errno| Error::failed(format!("cannot watch for signals: {}", errno.desc())))?;
    let text = command_line(&args.command);
    let request = CommitRequest {
        scope: cx.scope(),
        author: args.author.clone().unwrap_or_default(),
        allow_changing: args.allow_changing,
        ..CommitRequest::default()
    };
    let before = prepare(cx, args, &request, &text, &mut supervisor)?;

    let dir = cx.host_path(".")?;
    std::env::set_current_dir(OsStr::from_bytes(&dir))
        .map_err(|error| Error::failed(format!("cannot enter {}: {error}", Text(&dir))))?;
    let started = Instant::now();
    let code = match supervisor.run(&args.command) {
        Ok(code) => code,
        Err(Errno::ECHILD) => {
            return Err(Error::failed(
                "the command's exit code cannot be had, since SIGCHLD is ignored",
            )
            .into());
        }
        Err(errno) => {
            let error =
                Error::failed(format!("cannot run {:?}: {}", args.command[0], errno.desc()));
            Failure::from(error.with_hint("for shell syntax, use `sbx exec -- sh -c '...'`"))
                .report(cx.json);
            return Ok(if errno == Errno::ENOENT { NOT_FOUND } else { CANNOT_RUN });
        }
    };
    let duration_ms = started.elapsed().as_millis() as u64;

    let facts = [
        ("command", text.clone()),
        ("exit_code", code.to_string()),
        ("duration_ms", duration_ms.to_string()),
    ];
    let metadata = args
        .meta
        .iter()
        .cloned()
        .chain(facts.map(|(key, value)| (key.to_owned(), value)))
        .collect();
    let committed = cx.call(CommitRequest {
        message: args.message.clone().unwrap_or(text),
        metadata,
        ..request
    });
    let mut rolled_back_to = String::new();
    if code != 0 && args.rollback_on_failure {
        // With a revision the branch moves, so it must still be where this step left it.
        let (rev, expect) =
            committed.as_ref().map(|commit| (before, commit.id.clone())).unwrap_or_default();
        let rollback = cx.call(RollbackRequest {
            scope: cx.scope(),
            rev,
            expect,
            ..RollbackRequest::default()
        })?;
        if !rollback.saved.is_empty() && !cx.json {
            note(&format!("sbx: saved unsaved work as {}", rollback.saved));
        }
        rolled_back_to = rollback.id;
    }
    let id = committed?.id;
    if cx.json {
        note(&serde_json::json!({ "id": id, "exit_code": code, "duration_ms": duration_ms, "rolled_back_to": rolled_back_to }).to_string());
    } else if !rolled_back_to.is_empty() {
        note(&format!(
            "sbx: exit {code}; rolled back to {}, and the failed step is {}",
            short(&rolled_back_to),
            short(&id)
        ));
    } else if !cx.quiet {
        note(&format!("sbx: exit {code} after {duration_ms} ms; committed {}", short(&id)));
    }
    Ok(code)
}

/// Finds whatever would stop the commit before the command runs. Returns the state to go back to.
fn prepare(
    cx: &Context,
    args: &Args,
    request: &CommitRequest,
    text: &str,
    supervisor: &mut Supervisor,
) -> Result<String> {
    if let Some((key, _)) = args.meta.iter().find(|(key, _)| key.contains(char::is_control)) {
        return Err(
            Error::invalid(format!("the metadata key {key:?} holds a control character")).into()
        );
    }
    let status = cx.call(StatusRequest { scope: cx.scope(), max_changes: 1 })?;
    let workspace = status.workspace.unwrap_or_default();
    supervisor.stand_in = StandIn::of(&workspace);
    let is_ready =
        status.clean && !workspace.branch.is_empty() && status.branch_tip == workspace.head;
    if is_ready && !(workspace.head.is_empty() && args.rollback_on_failure) {
        return Ok(workspace.head);
    }
    // This either saves the work, or says what is in the way.
    Ok(cx.call(CommitRequest { message: format!("Before: {text}"), ..request.clone() })?.id)
}

fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// The words as a shell would take them.
fn command_line(words: &[OsString]) -> String {
    let quoted = |word: &OsString| {
        let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
        match word.to_str() {
            Some(word) if !word.is_empty() && word.chars().all(is_plain) => word.to_owned(),
            Some(word) => format!("'{}'", word.replace('\'', r"'\''")),
            None => format!("$'{}'", word.as_bytes().escape_ascii()),
        }
    };
    let mut line = words.iter().map(quoted).collect::<Vec<_>>().join(" ");
    if line.len() > MAX_TEXT_BYTES {
        line.truncate(line.floor_char_boundary(MAX_TEXT_BYTES));
        line += " ...";
    }
    line
}
