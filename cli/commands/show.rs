use std::io::{self, Write};

use sbx_proto::{Commit, ReadOutputRequest, ResolveRequest, ShowRequest};

use super::log;
use crate::context::Context;
use crate::failure::Result;
use crate::output::{Color, Output};
use crate::parse;
use crate::print::changes;
use crate::text::{Text, short, size, time};

const MAX_CHANGES: u32 = 1000;

/// Describe one commit, with what it added to the store
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx show
  sbx show HEAD~2 --output
  sbx show -q 'main@{2h ago}'    # only the full id")]
pub struct Args {
    /// The commit [default: HEAD, or the branch]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// Also list each generated path, which is one that .gitignore covers
    #[arg(long)]
    all: bool,
    /// Print only the output that the step recorded
    #[arg(long, conflicts_with = "all")]
    output: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (scope, rev) = (cx.scope(), args.rev.unwrap_or_default());
    if args.output {
        let reply = cx.call(ReadOutputRequest { scope, rev })?;
        return cx.print_with(&reply, |out| out.content(&reply.output));
    }
    if cx.quiet && !cx.json {
        let reply = cx.call(ResolveRequest { scope, rev })?;
        return cx.print(&reply, &reply.id, |_| Ok(()));
    }
    let reply = cx.call(ShowRequest { scope, rev, max_changes: MAX_CHANGES })?;
    let commit = reply.commit.clone().unwrap_or_default();
    cx.print_with(&reply, |out| {
        write_header(out, &commit)?;
        if let Some(stats) = reply.stats {
            writeln!(
                out,
                "Added:    {}, stored in {}",
                size(stats.new_bytes),
                size(stats.stored_bytes)
            )?;
        }
        if !commit.message.is_empty() {
            writeln!(out)?;
            commit.message.lines().try_for_each(|line| writeln!(out, "    {}", Text(line)))?;
        }
        if !reply.changes.is_empty() {
            writeln!(out)?;
            changes::write_folded(out, &reply.changes, reply.generated_count, args.all)?;
        }
        // Generated paths are the first to be left out.
        if reply.truncated && (args.all || !reply.changes.iter().any(|change| change.generated)) {
            let id = short(&commit.id);
            match commit.parents.first() {
                Some(_) => {
                    writeln!(out, "... `sbx diff --name-status {id}~1 {id}` lists the rest")?
                }
                None => writeln!(out, "... `sbx ls -r {id}` lists the rest")?,
            }
        }
        Ok(())
    })
}

fn write_header(out: &mut Output, commit: &Commit) -> io::Result<()> {
    let title = out.paint(Color::Yellow, format_args!("commit {}", commit.id));
    writeln!(out, "{title}{}", log::decoration(commit))?;
    for parent in &commit.parents {
        writeln!(out, "Parent:   {parent}")?;
    }
    writeln!(out, "Author:   {}", Text(&commit.author))?;
    writeln!(out, "Date:     {}", time(&commit.time))?;
    for (key, value) in &commit.metadata {
        writeln!(out, "Meta:     {}={}", Text(key), Text(value))?;
    }
    for (key, value) in &commit.annotations {
        writeln!(out, "Note:     {}={}", Text(key), Text(value))?;
    }
    if !commit.machine.is_empty() {
        writeln!(out, "Machine:  {}", Text(&commit.machine))?;
    }
    for path in &commit.changing {
        writeln!(out, "Changing: {}", Text(path))?;
    }
    Ok(())
}
