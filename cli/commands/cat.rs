use std::ffi::OsString;

use sbx_proto::{ReadFileReply, ReadFileRequest};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::size;

const MAX_JSON_BYTES: u64 = 128 << 20;

/// Print a file of a commit without checking it out
///
/// The bytes are exact, except that control characters are escaped on a terminal.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx cat HEAD~1:src/main.py
  sbx cat main:memory --offset 4096 --length 512 | xxd")]
pub struct Args {
    /// The commit, and a path from its root or, after ./, from here
    #[arg(value_name = "REV:PATH")]
    target: OsString,
    /// Start at this byte
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    offset: u64,
    /// Print at most this many bytes
    #[arg(long, value_name = "BYTES")]
    length: Option<u64>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (rev, Some(path)) = parse::rev_and_path(&args.target) else {
        return Err(Failure::usage("cat needs a commit and a path", "try `sbx cat HEAD:PATH`"));
    };
    let Args { offset, length, .. } = args;
    let mut whole = ReadFileReply { offset, ..ReadFileReply::default() };
    let request = ReadFileRequest { scope: cx.scope(), rev, path, offset, length, sparse: false };
    cx.stream(request, |mut part| {
        if !cx.json {
            return cx.print_with(&part, |out| out.content(&part.data));
        }
        if part.size.saturating_sub(offset).min(length.unwrap_or(u64::MAX)) > MAX_JSON_BYTES {
            let message = format!("--json prints at most {} of a file", size(MAX_JSON_BYTES));
            return Err(Failure::usage(message, "leave out --json, or give --length"));
        }
        (whole.commit, whole.size) = (part.commit, part.size);
        whole.data.append(&mut part.data);
        whole.warnings.append(&mut part.warnings);
        Ok(())
    })?;
    cx.print_with(&whole, |_| Ok(()))
}
