use std::io::{self, Write};
use std::path::PathBuf;

use sbx_proto::{Change, ChangeKind, DiffDetail, DiffReply, DiffRequest, Entry, EntryKind};

use crate::context::{Context, bytes};
use crate::failure::Result;
use crate::output::Output;
use crate::parse;
use crate::print::changes;
use crate::text::{Text, count, size, unix_time};

/// Compare commits, or a commit and the workspace
///
/// Text changes are patches that `git apply` accepts. What a patch cannot say (owners, xattrs, an
/// image's changed pages) is on lines that start with "#".
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx diff                       # HEAD against the workspace
  sbx diff try/1 try/2 --stat
  sbx diff HEAD~3 HEAD -- src | git apply -R")]
pub struct Args {
    /// The old side, or FROM..TO [default: HEAD]
    #[arg(value_parser = parse::revision)]
    from: Option<String>,
    /// The new side [default: the workspace]
    #[arg(value_parser = parse::revision)]
    to: Option<String>,
    /// Print counts of changed lines and pages
    #[arg(long)]
    stat: bool,
    /// Print only a letter and the path
    #[arg(long, conflicts_with = "stat")]
    name_status: bool,
    /// Also show changes of mtime alone, each path inside .git, and each that .gitignore covers
    #[arg(long)]
    all: bool,
    /// Compare only these paths
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let from = args.from.unwrap_or_default();
    let (from, to) = match (args.to, from.split_once("..")) {
        (None, Some((from, to))) => (from.to_owned(), to.to_owned()),
        (to, _) => (from, to.unwrap_or_default()),
    };
    let detail = match () {
        () if args.stat => DiffDetail::Stat,
        () if args.name_status || (cx.quiet && !cx.json) => DiffDetail::Names,
        () => DiffDetail::Patch,
    };
    // Scripts read these forms, and get every path.
    let folds = !args.all && !cx.json && !cx.quiet;
    let request = DiffRequest {
        scope: cx.scope(),
        old: from,
        new: to,
        paths: args.paths.into_iter().map(bytes).collect(),
        detail: detail.into(),
        all: args.all,
        skip_generated: folds,
        against_parent: false,
    };
    print(cx, request, args.name_status)
}

pub fn print(cx: &Context, request: DiffRequest, name_status: bool) -> Result {
    let (detail, folds) = (request.detail(), request.skip_generated);
    let (mut whole, mut generated) = (DiffReply::default(), 0);
    cx.stream(request, |mut part| {
        whole.patch_start.append(&mut part.patch_start);
        if let Some(first) = part.changes.first_mut() {
            first.patch.splice(..0, whole.patch_start.drain(..));
        }
        generated += part.changes.extract_if(.., |change| folds && change.generated).count() as u64;
        if cx.json || detail == DiffDetail::Stat {
            whole.changes.append(&mut part.changes);
            whole.warnings.append(&mut part.warnings);
            return Ok(());
        }
        cx.print_with(&part, |out| match detail {
            _ if name_status => changes::write_names(out, &part.changes),
            DiffDetail::Patch => {
                part.changes.iter().try_for_each(|change| write_patch(out, change))
            }
            _ => part
                .changes
                .iter()
                .try_for_each(|change| writeln!(out, "{}", changes::path(change))),
        })
    })?;
    cx.print_with(&whole, |out| {
        write_stat(out, &whole.changes)?;
        changes::write_generated(out, generated)
    })
}

fn write_patch(out: &mut Output, change: &Change) -> io::Result<()> {
    let mut notes = Vec::from_iter(content_note(change));
    if let (Some(old), Some(new)) = (&change.old, &change.new) {
        notes.extend(metadata_notes(change.kind(), old, new));
    }
    if notes.is_empty() && change.patch.is_empty() {
        notes.push(summary(change));
    }
    if !notes.is_empty() {
        writeln!(out, "# {}: {}", changes::path(change), notes.join(", "))?;
    }
    out.patch(&change.patch)
}

fn write_stat(out: &mut Output, changes: &[Change]) -> io::Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    out.table(changes.iter().map(|change| {
        let amount = match (change.lines_added, change.lines_removed) {
            (0, 0) => content_note(change).unwrap_or_else(|| summary(change)),
            (added, removed) => format!("+{added} -{removed}"),
        };
        [format!(" {}", changes::path(change)), format!("| {amount}")]
    }))?;
    writeln!(
        out,
        " {} changed, {}(+), {}(-)",
        count(changes.len() as u64, "path"),
        count(changes.iter().map(|change| change.lines_added).sum(), "insertion"),
        count(changes.iter().map(|change| change.lines_removed).sum(), "deletion"),
    )
}

/// A change of content that lines cannot express.
fn content_note(change: &Change) -> Option<String> {
    let length = |entry: &Option<Entry>| size(entry.as_ref().map_or(0, |entry| entry.size));
    if change.summarized_paths > 0 {
        Some(format!("{} changed (--all lists them)", count(change.summarized_paths, "path")))
    } else if change.total_pages > 0 {
        Some(format!(
            "{} of {} changed ({})",
            change.changed_pages,
            count(change.total_pages, "page"),
            size(change.changed_pages.saturating_mul(4096))
        ))
    } else if change.binary {
        Some(format!("binary, {} -> {}", length(&change.old), length(&change.new)))
    } else {
        None
    }
}

fn summary(change: &Change) -> String {
    let kind = |entry: &Option<Entry>| {
        changes::kind_name(entry.as_ref().map_or(EntryKind::File, Entry::kind))
    };
    match change.kind() {
        ChangeKind::Added => format!("new {}", kind(&change.new)),
        ChangeKind::Deleted => format!("deleted {}", kind(&change.old)),
        ChangeKind::TypeChanged => format!("{} -> {}", kind(&change.old), kind(&change.new)),
        ChangeKind::Metadata => "metadata".to_owned(),
        ChangeKind::Touched => "mtime".to_owned(),
        ChangeKind::Modified | ChangeKind::Unspecified => "modified".to_owned(),
    }
}

fn metadata_notes(kind: ChangeKind, old: &Entry, new: &Entry) -> Vec<String> {
    let mut notes = Vec::new();
    if kind == ChangeKind::TypeChanged {
        return notes;
    }
    if old.mode != new.mode {
        notes.push(format!("mode {:04o} -> {:04o}", old.mode, new.mode));
    }
    if (old.uid, old.gid) != (new.uid, new.gid) {
        notes.push(format!("owner {}:{} -> {}:{}", old.uid, old.gid, new.uid, new.gid));
    }
    let has = |entry: &Entry, name: &[u8]| entry.xattrs.iter().any(|xattr| xattr.name == name);
    for xattr in old.xattrs.iter().filter(|xattr| !has(new, &xattr.name)) {
        notes.push(format!("xattr {} removed", Text(&xattr.name)));
    }
    for xattr in new.xattrs.iter().filter(|xattr| !old.xattrs.contains(xattr)) {
        let verb = if has(old, &xattr.name) { "changed" } else { "added" };
        notes.push(format!("xattr {} {verb}", Text(&xattr.name)));
    }
    if kind == ChangeKind::Touched {
        notes.push(format!(
            "mtime {} -> {}",
            unix_time(old.mtime_seconds),
            unix_time(new.mtime_seconds)
        ));
    }
    notes
}
