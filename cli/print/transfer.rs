//! What the commands that reach a remote share.

use std::io::{self, Write};

use sbx_proto::{AwsCredentials, TransferReply};

use crate::context::Context;
use crate::failure::Result;
use crate::output::Output;
use crate::text::{Text, short};

/// What the AWS variables say. It goes with the call, since a server has its own environment.
pub fn credentials() -> Option<AwsCredentials> {
    Some(sbx_server::Client::aws_credentials())
}

/// Prints each ref's move, then `summary`.
pub fn print(cx: &Context, reply: &TransferReply, summary: &str) -> Result {
    let tips: Vec<_> = reply
        .refs
        .iter()
        .filter(|moved| moved.kind == "branch")
        .map(|moved| moved.new.as_str())
        .collect();
    cx.print(reply, tips.join("\n").trim(), |out| {
        out.table(reply.refs.iter().map(|moved| {
            let change = match (short(&moved.old), short(&moved.new)) {
                (old, new) if old == new => format!("{new} up to date"),
                ("", new) => format!("{new} new {}", moved.kind),
                (old, "") => format!("{old} deleted"),
                (old, new) => format!("{old}..{new}"),
            };
            [Text(&moved.name).to_string(), change]
        }))?;
        writeln!(out, "{}", Text(summary))?;
        note_behind(out, reply.workspace_behind)
    })
}

pub fn note_behind(out: &mut Output, is_behind: bool) -> io::Result<()> {
    if is_behind {
        writeln!(
            out,
            "This workspace's files are as they were; update them with `sbx checkout BRANCH`"
        )?;
    }
    Ok(())
}
