use std::path::PathBuf;

use clap::CommandFactory;
use sbx_server::Error;

use crate::Described;
use crate::context::Context;
use crate::failure::Result;

/// Write a man page for each command into a directory
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx man ~/.local/share/man/man1 && man sbx-commit")]
pub struct Args {
    /// Where the pages go; it is made if need be
    dir: PathBuf,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let dir = cx.absolute(args.dir)?;
    std::fs::create_dir_all(&dir)
        .and_then(|()| clap_mangen::generate_to(Described::command(), &dir))
        .map_err(|error| {
            Error::failed(format!("cannot write man pages to {}: {error}", dir.display())).into()
        })
}
