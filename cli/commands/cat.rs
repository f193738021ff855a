use std::ffi::OsString;

use sbx_proto::{ReadFileReply, ReadFileRequest};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::size;

/// How much one call reads. It bounds what has to be put aside for a slow reader.
const WINDOW: u64 = 128 << 20;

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
    let (mut rev, Some(path)) = parse::rev_and_path(&args.target) else {
        return Err(Failure::usage("cat needs a commit and a path", "try `sbx cat HEAD:PATH`"));
    };
    let mut whole = ReadFileReply { offset: args.offset, ..ReadFileReply::default() };
    let mut offset = args.offset;
    let mut end = args.length.map_or(u64::MAX, |length| offset.saturating_add(length));
    loop {
        let length = WINDOW.min(end - offset);
        let request = ReadFileRequest {
            scope: cx.scope(),
            rev,
            path: path.clone(),
            offset,
            length: Some(length),
            sparse: false,
        };
        cx.stream(request, |mut part| {
            end = end.min(part.size);
            (whole.commit, whole.size) = (part.commit.clone(), part.size);
            if !cx.json {
                return cx.print_with(&part, |out| out.content(&part.data));
            }
            if end.saturating_sub(args.offset) > WINDOW {
                let message = format!("--json prints at most {} of a file", size(WINDOW));
                return Err(Failure::usage(message, "leave out --json, or give --length"));
            }
            whole.data.append(&mut part.data);
            whole.warnings.append(&mut part.warnings);
            Ok(())
        })?;
        offset += length;
        if offset >= end {
            return cx.print_with(&whole, |_| Ok(()));
        }
        // The branch may move between two windows.
        rev = whole.commit.clone();
    }
}
