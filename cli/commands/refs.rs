//! What `branch` and `tag` share.

use std::io::Write;

use sbx_proto::{CreateRefRequest, DeleteRefRequest, ListRefsRequest, RefKind};

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, short};

#[derive(clap::Args)]
pub struct RefArgs {
    /// The name to make; with none, list them
    name: Option<String>,
    /// Where it points [default: HEAD, or the branch]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// Delete NAME
    #[arg(short, long, value_name = "NAME", conflicts_with = "name")]
    delete: Option<String>,
    /// Move NAME if it exists
    #[arg(short, long, requires = "name")]
    force: bool,
}

pub fn run(cx: &Context, kind: RefKind, args: RefArgs) -> Result {
    let noun = if kind == RefKind::Tag { "tag" } else { "branch" };
    let (scope, kind) = (cx.scope(), kind.into());
    if let Some(name) = args.delete {
        let reply = cx.call(DeleteRefRequest { scope, kind, name })?;
        return cx.print(&reply, &reply.id, |out| {
            writeln!(out, "Deleted {noun} {} (was {})", Text(&reply.name), short(&reply.id))
        });
    }
    if let Some(name) = args.name {
        let rev = args.rev.unwrap_or_default();
        let reply = cx.call(CreateRefRequest { scope, kind, name, rev, force: args.force })?;
        return cx.print(&reply, &reply.id, |out| {
            writeln!(out, "The {noun} {} is at {}", Text(&reply.name), short(&reply.id))
        });
    }
    let request = ListRefsRequest { scope, kind, ..ListRefsRequest::default() };
    cx.print_pages(request, |out, page| {
        if cx.quiet {
            return page.refs.iter().try_for_each(|found| writeln!(out, "{}", Text(&found.name)));
        }
        out.table(page.refs.iter().map(|found| {
            let mark = if found.name == page.current { '*' } else { ' ' };
            [format!("{mark} {}", Text(&found.name)), short(&found.id).to_owned()]
        }))
    })
}
