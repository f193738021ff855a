use std::io::{self, Write};

use sbx_proto::{Change, ChangeKind, Commit, Reply, TimelineEntry, TimelineReply, TimelineRequest};

use super::log;
use crate::context::Context;
use crate::failure::Result;
use crate::output::{Color, Output};
use crate::parse;
use crate::text::{Text, short, time};

const MAX_TITLE_CHARS: usize = 72;

/// List what was done in the repo, in order of time
///
/// Each step has a line, with rollbacks, forks and merges in place. Steps that a rollback left behind
/// are marked as abandoned, and stay until gc removes them.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx timeline --since 14:00
  sbx timeline --failed -n 5
  sbx timeline --grep 'permission denied'")]
pub struct Args {
    /// Only from TIME on, such as "2h ago", "14:00" or "yesterday"
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    since: Option<String>,
    /// Only up to TIME
    #[arg(long, value_name = "TIME", value_parser = parse::time)]
    until: Option<String>,
    /// Only entries with TEXT, in any case, in their message, prompt, metadata or output
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    grep: Option<String>,
    /// Only steps that failed
    #[arg(long)]
    failed: bool,
    /// List only the last N
    #[arg(short = 'n', long, value_name = "N")]
    max_count: Option<u32>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let mut request = TimelineRequest {
        scope: cx.scope(),
        since: args.since.unwrap_or_default(),
        until: args.until.unwrap_or_default(),
        grep: args.grep.unwrap_or_default(),
        failed: args.failed,
        ..TimelineRequest::default()
    };
    let (mut whole, limit) = (TimelineReply::default(), args.max_count.unwrap_or(u32::MAX));
    while (whole.entries.len() as u32) < limit {
        request.page_size = (limit - whole.entries.len() as u32).min(1000);
        let mut page = cx.call(request.clone())?;
        request.page_token = page.take_next_page();
        whole.absorb(&page);
        if request.page_token.is_empty() {
            break;
        }
    }
    whole.entries.reverse();
    cx.print_with(&whole, |out| {
        if cx.quiet {
            let mut commits = whole.entries.iter().filter_map(|entry| entry.commit.as_ref());
            return commits.try_for_each(|commit| writeln!(out, "{}", commit.id));
        }
        let mut branches = whole.entries.iter().map(|it| &it.branch).filter(|it| !it.is_empty());
        let names_branches = branches.next().is_some_and(|first| branches.any(|it| it != first));
        let mut last_day = String::new();
        for entry in &whole.entries {
            let time = time(&entry.time);
            let (day, clock) = time.split_once(' ').unwrap_or_default();
            if day != last_day {
                writeln!(out, "{day}")?;
                last_day = day.to_owned();
            }
            write_entry(out, entry, clock.get(..5).unwrap_or(clock), names_branches)?;
        }
        Ok(())
    })
}

fn write_entry(
    out: &mut Output,
    entry: &TimelineEntry,
    clock: &str,
    names_branch: bool,
) -> io::Result<()> {
    let id = entry.commit.as_ref().map_or("-".repeat(12), |commit| short(&commit.id).to_owned());
    let mut parts = vec![out.paint(Color::Yellow, id), clock.to_owned()];
    if names_branch && !entry.branch.is_empty() {
        parts.push(out.paint(Color::Cyan, format!("[{}]", Text(&entry.branch))));
    }
    match &entry.commit {
        Some(commit) => parts.extend(describe_step(out, entry, commit)),
        None => parts.push(out.paint(Color::Cyan, Text(describe_event(entry)))),
    }
    parts.retain(|part| !part.is_empty());
    writeln!(out, "{}", parts.join("  "))
}

fn describe_event(entry: &TimelineEntry) -> String {
    let mut text = format!("{} {}", entry.kind, entry.description);
    let branches = entry.updates.iter().filter(|update| update.kind == "branch");
    match (entry.kind.as_str(), &Vec::from_iter(branches)[..]) {
        ("fork", [only]) => text += &format!(": {}", only.name),
        ("fork", [first, .., last]) => text += &format!(": {} to {}", first.name, last.name),
        ("rollback", [moved]) => text += &format!(", from {}", short(&moved.old)),
        _ => {}
    }
    text
}

fn describe_step(out: &Output, entry: &TimelineEntry, commit: &Commit) -> [String; 6] {
    let value = |key: &str| commit.metadata.get(key);
    let first_line = commit.message.lines().next().unwrap_or_default();
    let mut title: String = first_line.chars().take(MAX_TITLE_CHARS).collect();
    if title.len() < commit.message.trim_end().len() {
        title += " ...";
    }
    if commit.parents.len() > 1 && !title.to_lowercase().starts_with("merge") {
        title = format!("merge: {title}");
    }
    let ending = match value("exit_code") {
        Some(code) if entry.failed => out.paint(Color::Red, format!("exit {}", Text(code))),
        Some(code) => format!("exit {}", Text(code)),
        None if entry.failed => out.paint(Color::Red, "failed"),
        None => String::new(),
    };
    let millis = value("duration_ms").and_then(|ms| ms.parse::<u64>().ok());
    [
        value("turn").map(|turn| format!("turn {}", Text(turn))).unwrap_or_default(),
        Text(title).to_string(),
        ending,
        millis.map(|ms| format!("{:.1}s", ms as f64 / 1e3)).unwrap_or_default(),
        describe_changes(entry),
        log::decoration(commit).trim_start().to_owned(),
    ]
}

fn describe_changes(entry: &TimelineEntry) -> String {
    let describe = |change: &Change| {
        let amount = match (change.kind(), change.lines_added, change.lines_removed) {
            (ChangeKind::Deleted, ..) => " deleted".into(),
            (_, 0, 0) => String::new(),
            (_, added, 0) => format!(" +{added}"),
            (_, 0, removed) => format!(" -{removed}"),
            (_, added, removed) => format!(" +{added} -{removed}"),
        };
        format!("{}{amount}", Text(&change.path))
    };
    let mut parts = Vec::from_iter(entry.changes.iter().map(describe));
    let more = entry.changed_count.saturating_sub(parts.len() as u64);
    parts.extend((more > 0).then(|| format!("{} more", grouped(more))));
    match entry.generated_count {
        0 => parts.join(", "),
        generated => {
            format!("{} (+{} generated)", parts.join(", "), grouped(generated)).trim().into()
        }
    }
}

/// 1,054.
fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
