use std::ffi::OsString;
use std::io::Write;

use sbx_proto::{ListMountsRequest, MountRequest};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, short};

/// Show a commit, or a whole repo, as a read-only filesystem
///
/// With no REV, DIR gets branches/, tags/ and commits/. With no arguments, lists what is mounted.
#[derive(clap::Args)]
#[command(
    override_usage = "sbx mount [OPTIONS] [[REV] DIR]",
    after_help = "\
Examples:
  sbx mount main~3 /mnt/before
  sbx mount --repo agent /mnt/agent
  sbx mount"
)]
pub struct Args {
    /// The commit [default: the whole repo]
    #[arg(value_name = "REV")]
    first: Option<OsString>,
    /// Where to mount it: an empty or absent directory
    #[arg(value_name = "DIR")]
    second: Option<OsString>,
    /// Let other users, such as a container runtime, into the mount
    #[arg(long, requires = "first")]
    allow_other: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (rev, dir) = match (args.first, args.second) {
        (None, _) => return list(cx),
        (Some(dir), None) => (String::new(), dir),
        (Some(rev), Some(dir)) => {
            let invalid =
                |reason| Failure::usage(format!("invalid REV: {reason}"), "see `sbx log`");
            (parse::revision(&rev.to_string_lossy()).map_err(invalid)?, dir)
        }
    };
    let reply = cx.call(MountRequest {
        scope: cx.scope(),
        rev,
        dir: cx.host_path(dir)?,
        allow_other: args.allow_other,
    })?;
    let mount = reply.mount.clone().unwrap_or_default();
    cx.print(&reply, &mount.id, |out| match mount.id.as_str() {
        "" => writeln!(out, "Mounted repo {} at {}", Text(&mount.repo), Text(&mount.dir)),
        id => writeln!(out, "Mounted {} at {}", short(id), Text(&mount.dir)),
    })
}

fn list(cx: &Context) -> Result {
    let request = ListMountsRequest { repo: cx.repo_flag(), ..Default::default() };
    cx.print_pages(request, |out, page| {
        if cx.quiet {
            return page.mounts.iter().try_for_each(|mount| writeln!(out, "{}", Text(&mount.dir)));
        }
        out.table(page.mounts.iter().map(|mount| {
            let (dir, repo) = (Text(&mount.dir).to_string(), Text(&mount.repo).to_string());
            [dir, mount.kind.clone(), repo, short(&mount.id).to_string()]
        }))
    })
}
