use std::io::{self, Write};
use std::path::PathBuf;

use sbx_proto::{
    Access, CreateTokenRequest, ListTokensRequest, RevokeTokenRequest, SandboxRights, Token,
};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::text::{Text, time};

/// Make, list or revoke bearer tokens for `sbx serve --listen`
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx token create ci --repos 'ci-*' --access write --dir /srv/ci
  sbx token create acme --repos 'acme-*' --access write --template base --max-sandboxes 20
  sbx token list
  sbx token revoke ci")]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a token and print its secret, which cannot be shown again
    Create {
        /// What its operations are logged under
        name: String,
        /// The repos that it may use; '*' for all [default: the one given by --repo]
        #[arg(long, value_name = "GLOB")]
        repos: Vec<String>,
        /// What it may do there
        #[arg(long, default_value = "read")]
        access: AccessArg,
        /// A host directory under which it may name paths [default: none]
        #[arg(long, value_name = "DIR")]
        dir: Vec<PathBuf>,
        #[command(flatten)]
        sandboxes: Box<Sandboxes>,
    },
    /// List tokens
    #[command(alias = "ls")]
    List,
    /// Delete a token, and cancel the calls that it has running
    #[command(alias = "rm")]
    Revoke {
        /// The token's name
        name: String,
    },
}

#[derive(clap::Args)]
struct Sandboxes {
    /// A repo that it may start sandboxes from, and can neither read nor change otherwise
    #[arg(long, value_name = "REPO")]
    template: Vec<String>,
    /// The weakest kind that it may start: vm, gvisor or container [default: the store's sandbox-kind]
    #[arg(long)]
    kind: Option<String>,
    /// The most network that it may give them: none or public [default: none]
    #[arg(long, value_name = "ACCESS")]
    net: Option<String>,
    /// A public host that it may let them reach, and none that is not named
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// How many sandboxes its repos may have, running or not
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_sandboxes: Option<u32>,
    /// How much memory they may have in all, as in 8G
    #[arg(long, value_name = "SIZE")]
    max_memory: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum AccessArg {
    /// Read history and contents
    Read,
    /// Also commit, move refs and change workspaces
    Write,
    /// Also change settings and delete repos; with --repos '*', also tokens and the whole store
    Admin,
}

pub fn run(cx: &Context, args: Args) -> Result {
    match args.command.unwrap_or(Command::List) {
        Command::Create { name, mut repos, access, dir, sandboxes } => {
            repos.extend(Some(cx.repo_flag()).filter(|repo| !repo.is_empty()));
            if repos.is_empty() {
                return Err(Failure::usage(
                    "a token needs repos",
                    "give --repos GLOB, or --repos '*' for all",
                ));
            }
            let access = match access {
                AccessArg::Read => Access::Read,
                AccessArg::Write => Access::Write,
                AccessArg::Admin => Access::Admin,
            };
            let dirs = dir.iter().map(|dir| cx.host_path(dir)).collect::<Result<_>>()?;
            let sandboxes = Some(SandboxRights {
                templates: sandboxes.template,
                kind: sandboxes.kind.unwrap_or_default(),
                network: sandboxes.net.unwrap_or_default(),
                allow: sandboxes.allow,
                max_sandboxes: sandboxes.max_sandboxes.unwrap_or_default(),
                max_memory: sandboxes.max_memory.unwrap_or_default(),
            });
            let token =
                Token { name, repos, access: access.into(), dirs, sandboxes, ..Token::default() };
            let reply = cx.call(CreateTokenRequest { token: Some(token) })?;
            cx.print(&reply, &reply.secret, |out| {
                let _ = writeln!(io::stderr(), "Keep this secret now; only its hash is stored.");
                writeln!(out, "{}", reply.secret)
            })
        }
        Command::List => cx.print_pages(ListTokensRequest::default(), |out, page| match cx.quiet {
            true => page.tokens.iter().try_for_each(|token| writeln!(out, "{}", Text(&token.name))),
            false => out.table(page.tokens.iter().map(row)),
        }),
        Command::Revoke { name } => {
            let reply = cx.call(RevokeTokenRequest { name })?;
            cx.print(&reply, "", |out| writeln!(out, "Revoked token {}", Text(&reply.name)))
        }
    }
}

fn row(token: &Token) -> [String; 5] {
    [
        Text(&token.name).to_string(),
        token.access().as_str_name().trim_start_matches("ACCESS_").to_lowercase(),
        Text(token.repos.join(" ")).to_string(),
        time(&token.created),
        Text(token.dirs.join(&b' ')).to_string(),
    ]
}
