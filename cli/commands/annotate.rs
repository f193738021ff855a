use std::io::Write;

use sbx_proto::AnnotateRequest;

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, short};

/// Add searchable metadata to a commit, without changing its id
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx annotate try/2 reward=0.9 verdict=pass
  sbx log --all --where verdict=pass")]
pub struct Args {
    /// The commit
    #[arg(value_parser = parse::revision)]
    rev: String,
    /// What to set; an empty value removes its key
    #[arg(value_name = "K=V", required = true, value_parser = parse::pair)]
    annotations: Vec<(String, String)>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let reply = cx.call(AnnotateRequest {
        scope: cx.scope(),
        rev: args.rev,
        annotations: args.annotations.into_iter().collect(),
    })?;
    cx.print(&reply, &reply.id, |out| {
        writeln!(out, "Annotated {}", short(&reply.id))?;
        reply
            .annotations
            .iter()
            .try_for_each(|(key, value)| writeln!(out, "  {}={}", Text(key), Text(value)))
    })
}
