use std::ffi::OsString;
use std::io::Write;

use sbx_proto::{BlameReply, BlameRequest};

use crate::context::{Context, bytes};
use crate::failure::{Failure, Result};
use crate::parse;
use crate::text::{Text, short, time};

/// Show which commit wrote each line of a file
///
/// Lines are followed through merges, and through renames that left the file as it was. A "~"
/// marks a line that may come from a thinned commit just before the one named.
#[derive(clap::Args)]
#[command(
    override_usage = "sbx blame [OPTIONS] [REV] <PATH>",
    allow_missing_positional = true,
    after_help = "\
Examples:
  sbx blame src/main.py
  sbx blame try/2 src/main.py -L 10,40
  sbx blame --repo vm disks/root/etc/passwd"
)]
pub struct Args {
    /// The commit to start from [default: HEAD, or the branch]
    #[arg(value_parser = parse::revision)]
    rev: Option<String>,
    /// A text file, which may be inside a disk
    path: OsString,
    /// Only these lines
    #[arg(short = 'L', value_name = "FIRST,LAST", value_parser = line_range)]
    lines: Option<(u32, u32)>,
}

fn line_range(text: &str) -> std::result::Result<(u32, u32), &'static str> {
    let (first, last) = text.split_once(',').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok((first, last)),
        _ => Err("give two line numbers in order, as in 10,40"),
    }
}

pub fn run(cx: &Context, args: Args) -> Result {
    let request = BlameRequest {
        scope: cx.scope(),
        rev: args.rev.unwrap_or_default(),
        path: bytes(args.path),
    };
    let mut whole = BlameReply::default();
    cx.stream(request, |mut part| {
        whole.lines.append(&mut part.lines);
        whole.warnings.append(&mut part.warnings);
        Ok(())
    })?;
    let count = whole.lines.len();
    if let Some((first, last)) = args.lines {
        if first as usize > count {
            let message = format!("the file ends at line {count}");
            return Err(Failure::usage(message, "give -L an earlier line"));
        }
        whole.lines.retain(|line| (first..=last).contains(&line.line));
    }
    let authors = whole.lines.iter().map(|line| Text(&line.author).to_string().chars().count());
    let (author_width, number_width) = (authors.max().unwrap_or(0), count.to_string().len());
    cx.print_with(&whole, |out| {
        for line in &whole.lines {
            if cx.quiet {
                writeln!(out, "{}", line.commit)?;
                continue;
            }
            write!(
                out,
                "{}{}({:author_width$} {} {:number_width$}) ",
                short(&line.commit),
                if line.approximate { '~' } else { ' ' },
                Text(&line.author).to_string(),
                time(&line.time),
                line.line,
            )?;
            out.content(line.text.strip_suffix(b"\r").unwrap_or(&line.text))?;
            writeln!(out)?;
        }
        Ok(())
    })
}
