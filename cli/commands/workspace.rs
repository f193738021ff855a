use std::io::Write;
use std::path::PathBuf;

use sbx_proto::{AttachWorkspaceRequest, ListWorkspacesRequest, RemoveWorkspaceRequest, Workspace};

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, short};

/// List, attach or remove workspaces
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx workspace list
  sbx workspace attach /srv/moved --repo web --branch main
  sbx workspace rm ../try/2 --delete --with-branch")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the store's workspaces, or with --repo one repo's
    #[command(alias = "ls")]
    List,
    /// Tie a directory to a repo without touching its files
    ///
    /// For a workspace that was moved, or a directory that has taken the place of one.
    Attach {
        /// The directory
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// The commit that becomes HEAD [default: the one recorded for DIR, else the branch]
        #[arg(long, value_parser = parse::revision)]
        rev: Option<String>,
    },
    /// Save a workspace's unsaved work, then forget the workspace
    Rm {
        /// The workspace
        #[arg(default_value = ".")]
        dir: PathBuf,
        /// Also remove the files
        #[arg(long)]
        delete: bool,
        /// Also delete the branch that it follows
        #[arg(long)]
        with_branch: bool,
        /// Make no safety commit: with --delete, unsaved work is lost
        #[arg(long)]
        discard: bool,
        /// End the processes that are in the way
        #[arg(long)]
        kill: bool,
    },
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(Command::List) {
        Command::List => {
            let request = ListWorkspacesRequest { repo: cx.repo_flag(), ..Default::default() };
            cx.print_pages(request, |out, page| match cx.quiet {
                true => page
                    .workspaces
                    .iter()
                    .try_for_each(|found| writeln!(out, "{}", Text(&found.dir))),
                false => out.table(page.workspaces.iter().map(row)),
            })
        }
        Command::Attach { dir, rev } => {
            let reply = cx.call(AttachWorkspaceRequest {
                scope: cx.scope(),
                dir: cx.host_path(dir)?,
                rev: rev.unwrap_or_default(),
            })?;
            let workspace = reply.workspace.clone().unwrap_or_default();
            cx.print(&reply, &workspace.head, |out| {
                writeln!(out, "Attached {} to repo {}", Text(&workspace.dir), Text(&workspace.repo))
            })
        }
        Command::Rm { dir, delete, with_branch, discard, kill } => {
            let reply = cx.call(RemoveWorkspaceRequest {
                dir: cx.host_path(dir)?,
                delete,
                with_branch,
                discard,
                kill,
            })?;
            let workspace = reply.workspace.clone().unwrap_or_default();
            cx.note_saved(&reply.saved)?;
            cx.print(&reply, "", |out| writeln!(out, "Removed workspace {}", Text(&workspace.dir)))
        }
    }
}

fn row(workspace: &Workspace) -> [String; 5] {
    let or_dash = |text: &str| {
        if text.is_empty() { "-".to_owned() } else { Text(text).to_string() }
    };
    let remark = match workspace.kind.as_str() {
        _ if workspace.missing => "missing",
        "directory" => "",
        kind => kind,
    };
    [
        Text(&workspace.dir).to_string(),
        Text(&workspace.repo).to_string(),
        or_dash(&workspace.branch),
        or_dash(short(&workspace.head)),
        Text(remark).to_string(),
    ]
}
