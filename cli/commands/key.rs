use std::io::Write;
use std::path::PathBuf;

use sbx_proto::KeysRequest;
use sbx_server::Client;

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::print::transfer;
use crate::text::Text;

/// Make keys for encrypted remotes and bundles, and change those of a remote
///
/// Keep a copy of a key file somewhere else: without one, nobody can read what it encrypts. Changing
/// a remote's key uploads no data again.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx key new ~/fleet.key
  sbx key change ~/next.key --keep-old
  sbx key list
  sbx key rm 5f0c1d2e3a4b6978")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The remote [default: the only one, else origin]
    #[arg(long, global = true, value_name = "NAME", value_parser = parse::non_empty)]
    remote: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Write a new key to a new file
    New { file: PathBuf },
    /// List the ids of the keys that open the remote
    #[command(alias = "ls")]
    List,
    /// Make this key open the remote, use it in this store, and make the old one stop working
    Change {
        file: PathBuf,
        /// Leave the old one working, for hosts that have yet to change
        #[arg(long)]
        keep_old: bool,
    },
    /// Make a key stop working
    #[command(alias = "remove")]
    Rm {
        #[arg(value_parser = parse::non_empty)]
        id: String,
    },
}

pub fn run(cx: &Context, args: Args) -> Result {
    let mut request = KeysRequest {
        scope: cx.scope(),
        remote: args.remote.unwrap_or_default(),
        credentials: transfer::credentials(),
        ..KeysRequest::default()
    };
    match args.command {
        Command::New { file } => {
            let (id, name) = (Client::new_key(&cx.absolute(&file)?)?, file.to_string_lossy());
            return cx.print(&serde_json::json!({ "id": id, "file": name }), &id, |out| {
                writeln!(
                    out,
                    "Wrote key {id} to {}; keep a copy of it somewhere else",
                    Text(&*name)
                )
            });
        }
        Command::List => {}
        Command::Change { file, keep_old } => {
            (request.new_key_file, request.keep_old) = (cx.host_path(file)?, keep_old);
        }
        Command::Rm { id } => request.remove = id,
    }
    let reply = cx.call(request)?;
    cx.print(&reply, &reply.ids.join("\n"), |out| {
        out.table(reply.ids.iter().map(|id| {
            [Text(id).to_string(), if *id == reply.own { "used here" } else { "" }.into()]
        }))
    })
}
