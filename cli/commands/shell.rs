use std::io::{self, IsTerminal};

use super::exec::{self, Setting};
use crate::context::Context;
use crate::failure::Result;

const BEST_SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";

/// Open a shell in the workspace's sandbox, and commit when it ends
///
/// It is bash if the image has that, and else sh.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx shell
  sbx -C try/3 shell --user root --no-commit")]
pub struct Args {
    /// Commit nothing
    #[arg(long)]
    no_commit: bool,
    #[command(flatten)]
    setting: Setting,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let mut step = exec::Args::default();
    step.command = ["/bin/sh", "-c", BEST_SHELL].map(Into::into).into();
    step.message = Some("shell".into());
    (step.interactive, step.tty) = (true, io::stdin().is_terminal());
    (step.no_commit, step.setting) = (args.no_commit, args.setting);
    exec::run_where(cx, step, true)
}
