use std::io::Write;
use std::path::PathBuf;

use sbx_proto::UnmountRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::text::Text;

/// Remove a mount
///
/// A lazy workspace is removed as by `sbx workspace rm`, which saves its unsaved work first.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx unmount /mnt/golden")]
pub struct Args {
    /// Where it is mounted
    dir: PathBuf,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(UnmountRequest { dir: cx.host_path(args.dir)? })?;
    let mount = reply.mount.clone().unwrap_or_default();
    cx.note_saved(&reply.saved)?;
    cx.print(&reply, &reply.saved, |out| writeln!(out, "Unmounted {}", Text(&mount.dir)))
}
