use std::collections::HashSet;
use std::io::{self, Write};

use sbx_proto::{StatusReply, StatusRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::output::{Color, Output};
use crate::print::changes;
use crate::text::{Text, count, short};

/// Show what is unsaved in the workspace
///
/// With -q, prints only the list of changes, so nothing at all when the workspace is clean.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx status
  test -z \"$(sbx -C /srv/sandbox status -q)\" && echo clean")]
pub struct Args {
    /// Also list each generated path, which is one that .gitignore covers
    #[arg(long)]
    all: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(StatusRequest { scope: cx.scope(), max_changes: u32::MAX })?;
    cx.print_with(&reply, |out| {
        if !cx.quiet {
            write_position(out, &reply)?;
        }
        for conflict in &reply.conflicts {
            let letter = out.paint(Color::Red, 'U');
            writeln!(out, "{letter}\t{} ({})", Text(&conflict.path), Text(&conflict.kind))?;
        }
        let open: HashSet<_> = reply.conflicts.iter().map(|conflict| &conflict.path).collect();
        let settled = reply.changes.iter().filter(|change| !open.contains(&change.path));
        changes::write_folded(out, settled, reply.generated_count, args.all)?;
        if reply.clean && !cx.quiet {
            writeln!(out, "Nothing to commit")?;
        }
        Ok(())
    })
}

fn write_position(out: &mut Output, reply: &StatusReply) -> io::Result<()> {
    let workspace = reply.workspace.clone().unwrap_or_default();
    write!(out, "Repo {}, ", Text(&workspace.repo))?;
    match workspace.branch.as_str() {
        "" => write!(out, "on no branch")?,
        branch => write!(out, "on branch {}", Text(branch))?,
    }
    match workspace.head.as_str() {
        "" => writeln!(out, ", with no commits yet")?,
        head => writeln!(out, ", at {}", short(head))?,
    }
    if !reply.branch_tip.is_empty() && reply.branch_tip != workspace.head {
        writeln!(
            out,
            "Behind: the branch has moved to {}; `sbx checkout {}` catches up",
            short(&reply.branch_tip),
            Text(&workspace.branch)
        )?;
    }
    if !reply.hook_failure.is_empty() {
        let warning = out.paint(Color::Red, "The agent's checkpoints are failing");
        writeln!(out, "{warning}: {}", Text(&reply.hook_failure))?;
    }
    if !reply.vm_state.is_empty() {
        let noun = if workspace.kind == "vm" { "VM" } else { "sandbox" };
        writeln!(out, "The {noun} is {}", Text(&reply.vm_state))?;
    }
    for unpushed in reply.unpushed.iter().filter(|unpushed| unpushed.commits > 0) {
        let commits = count(unpushed.commits, "commit");
        writeln!(out, "{commits} not pushed to {}", Text(&unpushed.remote))?;
    }
    if !reply.merging.is_empty() {
        writeln!(
            out,
            "Merging {}; end with `sbx merge --continue` or `sbx merge --abort`",
            short(&reply.merging)
        )?;
    }
    Ok(())
}
