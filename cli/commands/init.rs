use std::io::Write;
use std::path::PathBuf;

use sbx_proto::InitRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::text::Text;

/// Make a directory a workspace
///
/// Nothing is written into the directory. The repo is named after it unless --repo is given. An
/// overlay's mount point is recognised, and later commits read only its upper.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx init
  sbx init /srv/sandbox-7 --repo agent-7")]
pub struct Args {
    /// The directory; it is made if need be
    #[arg(default_value = ".")]
    dir: PathBuf,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let scope = cx.scope().unwrap_or_default();
    let reply = cx.call(InitRequest {
        dir: cx.host_path(args.dir)?,
        repo: if scope.repo.is_empty() { scope.default_repo } else { scope.repo },
        branch: scope.branch,
    })?;
    let workspace = reply.workspace.clone().unwrap_or_default();
    cx.print(&reply, &workspace.repo, |out| {
        writeln!(
            out,
            "{} is a workspace of repo {}, on branch {}",
            Text(&workspace.dir),
            Text(&workspace.repo),
            Text(&workspace.branch)
        )
    })
}
