use std::ffi::OsString;
use std::io::{self, Write};

use sbx_proto::{
    AbortMergeRequest, ContinueMergeRequest, MergeOptions, MergeOutcome, MergeReply, MergeRequest,
};
use sbx_server::ErrorKind;

use crate::context::{Context, bytes};
use crate::failure::{Failure, Result, exit_code};
use crate::output::Output;
use crate::parse;
use crate::print::changes;
use crate::text::{Text, count, short};

/// Bring another branch's changes into this one
///
/// Text is merged by lines, renames are followed, and git repositories keep both sides' commits.
/// At a conflict the files get git's markers and the exit code is 3. With --branch and no workspace,
/// only the branch moves, and a conflict changes nothing. `sbx undo` reverses a merge.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx merge tries/2
  sbx merge tries/2 --dry-run
  sbx merge tries/2 --theirs='*.lock' --ours=target
  sbx merge tries/2 -- src docs
  sbx merge --continue")]
pub struct Args {
    /// The commit to merge
    #[arg(value_parser = parse::revision, required_unless_present_any = ["finish", "abort"])]
    rev: Option<String>,
    /// Commit the workspace, once its conflicts are settled
    #[arg(long = "continue", conflicts_with_all = ["rev", "paths", "dry_run", "no_ff", "save"])]
    finish: bool,
    /// Give up, and keep what the workspace holds as a safety commit
    #[arg(long, conflicts_with_all = ["rev", "finish", "no_ff", "message", "meta", "author", "ours", "theirs", "dry_run", "save", "touch", "expect", "paths"])]
    abort: bool,
    /// Make a commit even where the branch could just move on, as -m and --meta do
    #[arg(long)]
    no_ff: bool,
    #[command(flatten)]
    shared: Shared,
}

// What `merge` and `revert` both take.
#[derive(clap::Args)]
pub struct Shared {
    /// Describe the commit
    #[arg(short, long, value_name = "MSG", allow_hyphen_values = true)]
    message: Option<String>,
    /// Attach searchable metadata
    #[arg(long, value_name = "K=V", value_parser = parse::pair)]
    meta: Vec<(String, String)>,
    /// Record this author instead of the user's name
    #[arg(long, value_name = "NAME")]
    author: Option<String>,
    /// Settle conflicts for this side: all of them, or those whose paths match
    #[arg(long, value_name = "GLOB", num_args = 0..=1, require_equals = true, default_missing_value = "*", value_parser = parse::non_empty)]
    ours: Vec<String>,
    /// Settle conflicts for the other side; of two globs that match, the longer decides
    #[arg(long, value_name = "GLOB", num_args = 0..=1, require_equals = true, default_missing_value = "*", value_parser = parse::non_empty)]
    theirs: Vec<String>,
    /// Only list what would change or conflict
    #[arg(long)]
    pub dry_run: bool,
    /// Set unsaved work aside as a safety commit instead of refusing
    #[arg(long)]
    save: bool,
    /// Give rewritten files the present time, build output included
    #[arg(long)]
    touch: bool,
    /// End the processes that are in the way
    #[arg(long)]
    kill: bool,
    /// Refuse unless the branch is at REV
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    expect: Option<String>,
    /// Only these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<OsString>,
}

impl Shared {
    pub fn paths(&self) -> Vec<Vec<u8>> {
        self.paths.iter().map(bytes).collect()
    }

    pub fn options(&self) -> Option<MergeOptions> {
        // As the shortest glob of all, "everything" gives way to any other.
        let globs = |globs: &[String]| {
            globs
                .iter()
                .map(|glob| if glob == "*" { String::new() } else { glob.clone() })
                .collect()
        };
        Some(MergeOptions {
            message: self.message.clone().unwrap_or_default(),
            metadata: self.meta.iter().cloned().collect(),
            author: self.author.clone().unwrap_or_default(),
            resolutions: Vec::new(),
            ours: globs(&self.ours),
            theirs: globs(&self.theirs),
            expect: self.expect.clone().unwrap_or_default(),
            save: self.save,
            touch: self.touch,
            kill: self.kill,
        })
    }
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (scope, shared) = (cx.scope(), &args.shared);
    let reply = match args.rev {
        Some(rev) => cx.call(MergeRequest {
            scope,
            rev,
            options: shared.options(),
            paths: shared.paths(),
            dry_run: shared.dry_run,
            no_fast_forward: args.no_ff,
        })?,
        None if args.abort => cx.call(AbortMergeRequest { scope, kill: shared.kill })?,
        None => cx.call(ContinueMergeRequest { scope, options: shared.options() })?,
    };
    report(cx, "merge", &reply, shared.dry_run)
}

pub fn report(cx: &Context, command: &str, reply: &MergeReply, dry_run: bool) -> Result {
    cx.note_saved(&reply.saved)?;
    let printed = cx.print(reply, &reply.id, |out| describe(out, command, reply, dry_run));
    let conflicts = count(reply.conflict_count, "conflict");
    let problem = match reply.outcome() {
        MergeOutcome::InProgress => format!(
            "error: the {command} stopped at {conflicts}\n\
             hint: edit the files that `sbx status` lists, then `sbx merge --continue`; or `sbx merge --abort`\n"
        ),
        MergeOutcome::Conflicted => format!(
            "error: the {command} {} {conflicts}, and nothing was changed\n\
             hint: pick a side with --ours or --theirs, for all of them or with =GLOB\n",
            if dry_run { "would stop at" } else { "has" }
        ),
        _ => return printed,
    };
    if !cx.json {
        let _ = io::stderr().write_all(problem.as_bytes());
    }
    Err(Failure::Exit(exit_code(ErrorKind::Refused)))
}

fn describe(out: &mut Output, command: &str, reply: &MergeReply, dry_run: bool) -> io::Result<()> {
    if dry_run {
        let sources: Vec<_> = reply.changes.iter().filter(|change| !change.generated).collect();
        changes::write_names(out, sources.iter().copied())?;
        write_rest(out, reply.change_count - reply.generated_count, sources.len(), "change")?;
        if reply.generated_count > 0 {
            writeln!(out, "# {}", count(reply.generated_count, "generated path"))?;
        }
    }
    for note in &reply.notes {
        writeln!(out, "{}", Text(note))?;
    }
    for settled in &reply.settled {
        writeln!(out, "Settled ({}): {}", Text(&settled.kind), Text(&settled.path))?;
    }
    for conflict in &reply.conflicts {
        write!(out, "CONFLICT ({}): {}", Text(&conflict.kind), Text(&conflict.path))?;
        for (side, entry) in [("ours", &conflict.ours), ("theirs", &conflict.theirs)] {
            match entry {
                None if conflict.base.is_none() && conflict.kind == "rename" => {
                    write!(out, "; its directory was renamed in {side}")?
                }
                None => write!(out, "; deleted in {side}")?,
                Some(entry) if entry.path != conflict.path => {
                    write!(out, "; {} in {side}", Text(&entry.path))?
                }
                Some(_) => {}
            }
        }
        match conflict.kind.as_str() {
            "machine" => write!(out, "; both changed the VM, which comes whole from one side")?,
            _ if conflict.displaced.is_empty() || reply.outcome() != MergeOutcome::InProgress => {}
            _ => write!(out, "; the file is now {}", Text(&conflict.displaced))?,
        }
        writeln!(out)?;
    }
    write_rest(out, reply.conflict_count, reply.conflicts.len(), "conflict")?;
    let (branch, id, changed) =
        (Text(&reply.branch), short(&reply.id), count(reply.change_count, "path"));
    match reply.outcome() {
        MergeOutcome::UpToDate if command == "revert" => writeln!(out, "Nothing to revert"),
        MergeOutcome::UpToDate => {
            writeln!(out, "Already up to date; only committed work is merged")
        }
        MergeOutcome::FastForward if dry_run => {
            writeln!(out, "Would fast-forward {branch} to {id}, changing {changed}")
        }
        MergeOutcome::FastForward => {
            writeln!(out, "Fast-forwarded {branch} to {id}; {changed} changed")
        }
        MergeOutcome::Committed if dry_run => {
            writeln!(out, "Would commit to {branch}, changing {changed}")
        }
        MergeOutcome::Committed => writeln!(out, "Committed {id} to {branch}; {changed} changed"),
        MergeOutcome::Aborted => writeln!(out, "Gave up; back at {id}"),
        MergeOutcome::Conflicted | MergeOutcome::InProgress | MergeOutcome::Unspecified => Ok(()),
    }
}

fn write_rest(out: &mut Output, total: u64, listed: usize, noun: &str) -> io::Result<()> {
    match total.saturating_sub(listed as u64) {
        0 => Ok(()),
        rest => writeln!(out, "... and {} more", count(rest, noun)),
    }
}
