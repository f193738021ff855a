use std::io::Write;

use sbx_proto::{GetConfigRequest, SetConfigRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::text::Text;

/// Read or change settings of the store, or with --repo of one repo
///
/// A repo's setting overrides the store's.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx config get
  sbx config set undo-window 7d
  sbx config set --repo agent-7 quota 20GiB")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print the value in force, or with no KEY all of them
    #[command(alias = "list")]
    Get {
        /// The setting
        key: Option<String>,
    },
    /// Change a setting
    Set {
        /// The setting
        key: String,
        /// Its value
        value: String,
    },
    /// Return a setting to its default
    Unset {
        /// The setting
        key: String,
    },
}

pub fn run(cx: &Context, args: Args) -> Result {
    let repo = cx.repo_flag();
    let (key, value) = match args.command.unwrap_or(Command::Get { key: None }) {
        Command::Get { key } => {
            let one = key.is_some();
            let reply = cx.call(GetConfigRequest { repo, key: key.unwrap_or_default() })?;
            return cx.print_with(&reply, |out| {
                reply.settings.iter().try_for_each(|(key, value)| match one {
                    true => writeln!(out, "{}", Text(value)),
                    false => writeln!(out, "{}={}", Text(key), Text(value)),
                })
            });
        }
        Command::Set { key, value } => (key, value),
        Command::Unset { key } => (key, String::new()),
    };
    let place = match repo.as_str() {
        "" => "the store".to_owned(),
        repo => format!("repo {}", Text(repo)),
    };
    let reply = cx.call(SetConfigRequest { repo, key, value })?;
    cx.print(&reply, "", |out| match reply.value.as_str() {
        "" => writeln!(out, "Unset {} for {place}", Text(&reply.key)),
        value => writeln!(out, "Set {}={} for {place}", Text(&reply.key), Text(value)),
    })
}
