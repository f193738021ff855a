use std::ffi::OsString;
use std::io::Write;

use sbx_proto::{Entry, EntryKind, ListFilesRequest};

use crate::context::Context;
use crate::failure::Result;
use crate::parse;
use crate::text::{Text, unix_time};

/// List a directory of a commit without checking it out
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx ls main
  sbx ls -l HEAD~2:src")]
pub struct Args {
    /// The commit, and a path from its root or, after ./, from here [default: HEAD, or the branch]
    #[arg(value_name = "REV[:PATH]")]
    target: Option<OsString>,
    /// Also print mode, owner, size and mtime
    #[arg(short, long)]
    long: bool,
    /// Descend into directories, and print whole paths
    #[arg(short, long, short_alias = 'R')]
    recursive: bool,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let (rev, path) = parse::rev_and_path(&args.target.unwrap_or_default());
    let request = ListFilesRequest {
        scope: cx.scope(),
        rev,
        path: path.unwrap_or_default(),
        recursive: args.recursive,
        ..ListFilesRequest::default()
    };
    cx.print_pages(request, |out, page| {
        for entry in &page.entries {
            let last = entry.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            let name = Text(if args.recursive { &entry.path[..] } else { last });
            if args.long {
                write!(out, "{} ", details(entry))?;
            }
            match entry.kind() {
                EntryKind::Directory if !cx.quiet => writeln!(out, "{name}/")?,
                EntryKind::Symlink if args.long => {
                    writeln!(out, "{name} -> {}", Text(&entry.link_target))?
                }
                _ => writeln!(out, "{name}")?,
            }
        }
        Ok(())
    })
}

fn details(entry: &Entry) -> String {
    let (letter, size) = match entry.kind() {
        EntryKind::Directory => ('d', "-".to_owned()),
        EntryKind::Symlink => ('l', entry.link_target.len().to_string()),
        EntryKind::Fifo => ('p', "-".to_owned()),
        EntryKind::CharDevice => ('c', format!("{},{}", entry.device_major, entry.device_minor)),
        EntryKind::BlockDevice => ('b', format!("{},{}", entry.device_major, entry.device_minor)),
        EntryKind::File | EntryKind::Image | EntryKind::Unspecified => {
            ('-', entry.size.to_string())
        }
    };
    let mtime = unix_time(entry.mtime_seconds);
    format!(
        "{letter}{} {:>5} {:>5} {size:>11} {mtime}",
        permissions(entry.mode),
        entry.uid,
        entry.gid
    )
}

fn permissions(mode: u32) -> String {
    let mut text = String::new();
    for (shift, special_bit, special) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        let bits = mode >> shift;
        text.push(if bits & 4 != 0 { 'r' } else { '-' });
        text.push(if bits & 2 != 0 { 'w' } else { '-' });
        text.push(match (mode & special_bit != 0, bits & 1 != 0) {
            (true, true) => special,
            (true, false) => special.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    text
}
