use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use std::{env, process, thread};

use sbx_proto::{CheckpointRequest, SetHookRequest};
use sbx_server::{Error, hooks};

use crate::context::{Context, bytes};
use crate::failure::{Failure, Result};
use crate::text::Text;

const AGENTS: [&str; 4] = ["claude", "codex", "gemini", "cursor"];
/// How long an agent is kept waiting. After that, the checkpoint is made behind its back.
const PATIENCE: Duration = Duration::from_secs(10);
const LATE_PATIENCE: Duration = Duration::from_secs(3600);

/// Have a coding agent make a commit at each tool call
///
/// Each call that changed something becomes a commit with its prompt, input, result and conversation,
/// for `sbx timeline` and `sbx rewind`.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx hook install claude
  sbx hook install codex --user
  sbx hook uninstall claude")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Add the hook to the agent's settings, and make this directory a workspace if it is in none
    Install(Target),
    /// Take the hook out again
    Uninstall(Target),
    /// What the agent calls, with its event on stdin. It prints nothing, and exits with 0
    Run {
        #[arg(value_parser = AGENTS)]
        agent: String,
        /// The agent is no longer waiting
        #[arg(long, hide = true)]
        late: bool,
    },
}

#[derive(clap::Args)]
struct Target {
    #[arg(value_parser = AGENTS)]
    agent: String,
    /// Edit the user's settings, which hold in every workspace, and not this directory's
    #[arg(long)]
    user: bool,
}

/// What tells where agents keep their files.
pub fn environment() -> BTreeMap<String, String> {
    let absolute = |name: &str| {
        let path = std::path::absolute(env::var_os(name)?).ok()?;
        Some((name.to_owned(), path.into_os_string().into_string().ok()?))
    };
    hooks::Homes::VARIABLES.into_iter().filter_map(absolute).collect()
}

/// Agents take exit code 2 for an order to block the call, so their hook never gives it.
pub fn is_called_by_an_agent() -> bool {
    Vec::from_iter(env::args_os()).windows(2).any(|words| words == ["hook", "run"])
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command {
        Command::Install(target) => set(cx, target, sbx_words(cx)?),
        Command::Uninstall(target) => set(cx, target, Vec::new()),
        Command::Run { agent, late } => {
            let dir = env::var_os("CLAUDE_PROJECT_DIR").unwrap_or(".".into());
            let dir = cx.absolute(dir).ok().and_then(|dir| dir.canonicalize().ok());
            if let Err(error) = checkpoint(cx, agent, dir.clone(), late)
                && let Some(dir) = dir
            {
                hooks::note_hook_failure(cx.client.store_dir(), &dir, error.message());
            }
            Ok(())
        }
    }
}

/// An agent's hooks may have neither the user's `PATH` nor the variables that name the store.
fn sbx_words(cx: &Context) -> Result<Vec<String>> {
    let program =
        env::current_exe().map_err(|error| Error::failed(format!("cannot find sbx: {error}")))?;
    let word = |path: &Path| {
        let refusal =
            || Failure::usage(format!("{path:?} is not UTF-8"), "settings hold only text");
        path.to_str().map(str::to_owned).ok_or_else(refusal)
    };
    cx.require_local("a hook")?;
    Ok(vec![word(&program)?, "--store".into(), word(cx.client.store_dir())?])
}

fn set(cx: &Context, Target { agent, user }: Target, command: Vec<String>) -> Result {
    let installs = !command.is_empty();
    let request =
        SetHookRequest { scope: cx.scope(), agent, command, user, environment: environment() };
    let reply = cx.call(request)?;
    cx.print(&reply, "", |out| {
        let what = match (installs, reply.changed) {
            (true, true) => "Added the hook to",
            (true, false) => "The hook is already in",
            (false, true) => "Removed the hook from",
            (false, false) => "There is no hook in",
        };
        writeln!(out, "{what} {}", Text(&reply.path))?;
        match &reply.workspace {
            Some(it) => {
                writeln!(out, "Tool calls in {} go to repo {}", Text(&it.dir), Text(&it.repo))?
            }
            None if installs => writeln!(out, "It acts in workspaces; `sbx init` makes one")?,
            None => {}
        }
        if reply.notice.is_empty() { Ok(()) } else { writeln!(out, "{}", reply.notice) }
    })
}

fn checkpoint(
    cx: &Context,
    agent: String,
    dir: Option<PathBuf>,
    late: bool,
) -> sbx_server::Result<()> {
    let mut event = Vec::new();
    let read = io::stdin().take(hooks::MAX_EVENT_BYTES as u64).read_to_end(&mut event);
    read.map_err(|error| Error::failed(format!("cannot read the event: {error}")))?;
    let event = hooks::shrink_event(event)?;
    let request = CheckpointRequest {
        agent,
        event: event.clone(),
        dir: dir.clone().map(bytes).unwrap_or_default(),
        environment: environment(),
    };
    let store = cx.client.store_dir().to_owned();
    thread::spawn(move || {
        thread::sleep(if late { LATE_PATIENCE } else { PATIENCE });
        if let Some(dir) = dir {
            hooks::note_hook_failure(
                &store,
                &dir,
                "one is late: the store is busy, or much has changed",
            );
        }
        if !late {
            let _ = hand_over(&event);
        }
        // A commit may be cut off at any point.
        process::exit(0);
    });
    cx.client.call(request).map(drop)
}

fn hand_over(event: &[u8]) -> io::Result<()> {
    let mut again = process::Command::new(env::current_exe()?);
    again.args(env::args_os().skip(1)).arg("--late").process_group(0);
    let mut child =
        again.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(event))
}
