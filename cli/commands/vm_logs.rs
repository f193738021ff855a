use crate::context::Context;
use crate::failure::Result;
use crate::inside::{self, Process};

/// Print the last 256 KiB of a detached command's output
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  id=$(sbx exec --detach -- flask run)
  sbx sandbox logs $id --follow")]
pub struct Args {
    /// What `exec --detach` printed
    id: String,
    /// Go on until the command ends
    #[arg(short, long)]
    follow: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let process = Process::known_as(cx, args.id);
    if args.follow && !cx.json {
        return process.follow(|output| Ok(inside::print(output)?)).map(drop);
    }
    let reply = process.read(0)?;
    cx.print_with(&reply, |_| inside::print(&reply.output))
}
