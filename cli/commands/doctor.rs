use std::io::Write;

use sbx_proto::DoctorRequest;

use super::vm::{Binary, runsc};
use crate::context::Context;
use crate::failure::Result;
use crate::text::Text;

/// Say what this host can do, and how to get what it lacks
///
/// Checks what each kind of sandbox needs, and FUSE, overlays, userfaultfd, reflinks and hole
/// reporting. Plain directories need none of them, so a lack is not a failure.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx doctor
  sbx doctor --json")]
pub struct Args {
    #[command(flatten)]
    binary: Binary,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(DoctorRequest { firecracker: args.binary.find(cx)?, runsc: runsc(cx)? })?;
    cx.print_with(&reply, |out| {
        for check in reply.checks.iter().filter(|check| !(cx.quiet && check.ok)) {
            let verdict = if check.ok { "ok" } else { "no" };
            writeln!(out, "{verdict}  {:<14} {}", check.name, Text(&check.detail))?;
            if !check.ok {
                writeln!(out, "{:19}fix: {}", "", Text(&check.fix))?;
            }
        }
        Ok(())
    })
}
