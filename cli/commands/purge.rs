use std::ffi::OsString;
use std::io::Write;

use sbx_proto::{PurgeRemoteRequest, PurgeRequest};
use sbx_server::Error;

use crate::context::{Context, bytes};
use crate::failure::Result;
use crate::parse;
use crate::print::transfer;
use crate::text::{Text, count};

/// Remove a leaked file from every commit, and from the disk
///
/// Every version that PATH has had in the repo goes, under any name and from every repo. Commits
/// keep their ids and their other files. Without --yes it only shows what it would touch. Change the
/// secret all the same: VM images and backups are out of reach, and each remote takes a run of its own.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx purge .env
  sbx purge .env --yes
  sbx purge .env --remote origin --yes
  sbx purge config/keys.json --rev main~3 --yes
  sbx purge --steps --yes")]
pub struct Args {
    /// A file or a directory
    #[arg(required_unless_present = "steps")]
    path: Option<OsString>,
    /// Remove what the repo's steps recorded instead: prompts, tool calls, output and transcripts
    #[arg(long, conflicts_with = "path")]
    steps: bool,
    /// Take only the version in this commit, where PATH starts at the root
    #[arg(long, value_name = "REV", value_parser = parse::revision)]
    rev: Option<String>,
    /// Do it on this remote of the repo instead [default: the only one, else origin]
    #[arg(long, value_name = "REMOTE", num_args = 0..=1, default_missing_value = "")]
    remote: Option<String>,
    /// Do it; this cannot be undone
    #[arg(short, long)]
    yes: bool,
    /// Show what it would touch, and exit with 0
    #[arg(short = 'n', long)]
    dry_run: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let request = PurgeRequest {
        scope: cx.scope(),
        path: args.path.map(bytes).unwrap_or_default(),
        steps: args.steps,
        rev: args.rev.unwrap_or_default(),
        confirm: args.yes && !args.dry_run,
    };
    let reply = match args.remote {
        Some(remote) => cx.call(PurgeRemoteRequest {
            purge: Some(request),
            remote,
            credentials: transfer::credentials(),
        })?,
        None => cx.call(request)?,
    };
    let is_unconfirmed = !args.yes && !args.dry_run;
    let commits = count(reply.commit_count, "commit");
    // With --json the output is one value, which here is the error.
    if !(is_unconfirmed && cx.json) {
        cx.print(&reply, &reply.commits.join("\n"), |out| {
            let verb = if reply.purged { "Purged" } else { "Would purge" };
            let what = if args.steps {
                "what was recorded".into()
            } else {
                count(reply.versions, "version")
            };
            writeln!(out, "{verb} {what} from {commits}")?;
            out.table(reply.paths.iter().map(|found| {
                [
                    format!("  {}", Text(&found.repo)),
                    Text(&found.path).to_string(),
                    count(found.commits, "commit"),
                ]
            }))?;
            writeln!(out, "Out of reach:")?;
            reply.out_of_reach.iter().try_for_each(|place| writeln!(out, "  {}", Text(place)))
        })?;
    }
    if is_unconfirmed {
        let error = Error::refused(format!(
            "nothing was purged from the {commits}, since this cannot be undone"
        ));
        return Err(error.with_hint("pass --yes to go ahead").into());
    }
    Ok(())
}
