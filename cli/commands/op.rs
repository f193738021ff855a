use std::io::{self, Write};

use sbx_proto::{ListOperationsRequest, Operation, WatchRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::output::{Color, Output};
use crate::text::{Text, short, time};

/// Read the operation log: who changed what, and when
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx op log -n 10
  sbx op watch --repo agent-7
  sbx op log --all --json | jq -r .head    # to check later with `sbx verify --op`")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List operations, newest first
    Log {
        /// List at most N
        #[arg(short = 'n', long, value_name = "N")]
        max_count: Option<u32>,
        /// List those of the whole store, even in a workspace
        #[arg(long)]
        all: bool,
    },
    /// Print operations as they happen: the store's, or with --repo one repo's
    ///
    /// With --json, prints one value on each line.
    Watch {
        /// Start after the operation with this number [default: the newest]
        #[arg(long, value_name = "NUMBER")]
        after: Option<u64>,
    },
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(Command::Log { max_count: None, all: false }) {
        Command::Log { max_count, all } => log(cx, max_count, all),
        Command::Watch { after } => {
            cx.stream(WatchRequest { repo: cx.repo_flag(), after }, |reply| {
                match &reply.operation {
                    Some(operation) => {
                        cx.print(&reply, &operation.hash, |out| write_operation(out, operation))
                    }
                    None => Ok(()),
                }
            })
        }
    }
}

fn log(cx: &Context, max_count: Option<u32>, all: bool) -> Result {
    let request =
        ListOperationsRequest { scope: cx.scope().filter(|_| !all), ..Default::default() };
    cx.print_first(max_count, request, |out, page| {
        page.operations.iter().try_for_each(|operation| match cx.quiet {
            true => writeln!(out, "{}", operation.hash),
            false => write_operation(out, operation),
        })
    })
}

/// The command, and what it said of itself.
pub fn summary(operation: &Operation) -> String {
    let description = operation.description.lines().next().unwrap_or_default();
    match format!("{description} ").to_lowercase().starts_with(&format!("{} ", operation.kind)) {
        true => description.to_owned(),
        false => format!("{} {description}", operation.kind).trim_end().to_owned(),
    }
}

fn write_operation(out: &mut Output, operation: &Operation) -> io::Result<()> {
    let name =
        out.paint(Color::Yellow, format_args!("{} {}", operation.sequence, short(&operation.hash)));
    write!(out, "{name} {} {}", time(&operation.time), Text(&operation.actor))?;
    if !operation.repo.is_empty() {
        write!(out, " [{}]", Text(&operation.repo))?;
    }
    writeln!(out, "  {}", Text(summary(operation)))?;
    for update in &operation.updates {
        let [old, new] =
            [&update.old, &update.new].map(|id| if id.is_empty() { "none" } else { short(id) });
        writeln!(out, "    {} {}: {old} -> {new}", update.kind, Text(&update.name))?;
    }
    if !operation.saved.is_empty() {
        writeln!(out, "    saved {}", short(&operation.saved))?;
    }
    Ok(())
}
