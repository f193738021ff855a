//! The `sbx` command: parses arguments, calls the service, prints the reply.

mod commands;
mod context;
mod failure;
mod output;
mod parse;
mod progress;
#[cfg(test)]
mod reference;
mod text;

use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::context::{Context, GlobalArgs};
use crate::failure::Failure;

/// Git for sandboxes: commit, fork and roll back directories, overlays and Firecracker VMs
#[derive(Parser)]
#[command(
    name = "sbx",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  sbx init && sbx commit -m 'before the agent'
  sbx fork -n 3 --to ../tries
  sbx rollback HEAD~1

A REV is a branch, a tag, HEAD, or an id or its prefix, followed by any of ~N and @{TIME}.

Exit codes: 0 done, 1 failed, 2 usage, 3 refused or conflict, 4 not found, 5 damaged data."
)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
    #[command(flatten)]
    global: GlobalArgs,
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return failure::report_usage(&error),
    };
    if !cli.command.runs_a_program() {
        raise_open_file_limit();
    }
    let json = cli.global.json;
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(json),
    }
}

fn run(cli: Cli) -> Result<(), Failure> {
    commands::run(&Context::new(cli.global)?, cli.command)
}

/// A walk holds a descriptor for each level of a tree, and a server one for each client.
fn raise_open_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // The old limit is still enough for all but extreme trees, which then get a clear error.
    let _ = setrlimit(Resource::Nofile, limit);
}
