use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::Described;
use crate::context::Context;
use crate::failure::Result;

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(sbx completions bash)
  sbx completions fish > ~/.config/fish/completions/sbx.fish")]
pub struct Args {
    /// The shell
    shell: Shell,
}

pub fn run(_: &Context, args: Args) -> Result {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Described::command(), "sbx", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
