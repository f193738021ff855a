//! The `sbx` command: parses arguments, calls the service, prints the reply.

mod child;
mod commands;
mod context;
mod failure;
mod inside;
mod mcp;
mod output;
mod parse;
mod print;
mod process;
mod progress;
#[cfg(test)]
mod reference;
mod text;
mod trial;

use clap::Parser;

use crate::context::{Context, GlobalArgs};
use crate::failure::Failure;

/// Git for sandboxes: run, commit, fork, merge and roll back sandboxes and directories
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
struct Cli<C: clap::Subcommand = commands::Command> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    global: GlobalArgs,
}

type Described = Cli<commands::Described>;

fn main() {
    process::grow_heaps_in_large_steps();
    process::grow_descriptor_table();
    let code = match <Cli>::try_parse() {
        Ok(cli) => {
            let json = cli.global.json;
            run(cli).map_or_else(|failure| failure.report(json), |()| 0)
        }
        Err(error) => failure::report_usage(&Described::try_parse().err().unwrap_or(error)),
    };
    process::exit(if code == 2 && commands::is_called_by_an_agent() { 1 } else { code })
}

fn run(cli: Cli) -> Result<(), Failure> {
    if !cli.command.runs_a_program() {
        process::raise_open_file_limit();
    }
    commands::run(&Context::new(cli.global)?, cli.command)
}
