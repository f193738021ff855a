use std::io::Write;

use sbx_proto::{ListReposRequest, RemoveRepoRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::text::{Text, count};

/// List or delete repos
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx repo list
  sbx repo rm agent-7")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the store's repos
    #[command(alias = "ls")]
    List,
    /// Delete a repo with its branches and tags
    Rm {
        /// The repo
        name: String,
        /// Go ahead even if it has workspaces; their files stay
        #[arg(short, long)]
        force: bool,
    },
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(Command::List) {
        Command::List => cx.print_pages(ListReposRequest::default(), |out, page| {
            if cx.quiet {
                return page
                    .repos
                    .iter()
                    .try_for_each(|repo| writeln!(out, "{}", Text(&repo.name)));
            }
            out.table(page.repos.iter().map(|repo| {
                [
                    Text(&repo.name).to_string(),
                    count(repo.branches, "branch"),
                    count(repo.tags, "tag"),
                    count(repo.workspaces, "workspace"),
                ]
            }))
        }),
        Command::Rm { name, force } => {
            let reply = cx.call(RemoveRepoRequest { repo: name, force })?;
            cx.print(&reply, "", |out| writeln!(out, "Deleted repo {}", Text(&reply.repo)))
        }
    }
}
