use std::io::{self, Write};
use std::path::PathBuf;

use sbx_proto::{Commit, DiffDetail, DiffRequest, LogReply, LogRequest};
use sbx_server::ErrorKind;

use super::diff;
use crate::context::{Context, bytes};
use crate::failure::{Failure, Result};
use crate::output::{Color, Output};
use crate::parse;
use crate::print::graph::Graph;
use crate::text::{Text, short, subject, time};

/// List commits, newest first
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx log -n 5
  sbx log --all --graph
  sbx log --where verdict=pass --since '2h ago'
  sbx log --where 'exit!=0' main..try/1
  sbx log -- src/main.py '*.toml'")]
pub struct Args {
    /// Where to start; A..B for what B has and A lacks; A...B for what only one has; ^A to leave out what A has [default: HEAD, or the branch]
    #[arg(value_name = "REV", conflicts_with_all = ["all", "saved", "abandoned"], value_parser = parse::revision)]
    revs: Vec<String>,
    /// List at most N commits
    #[arg(short = 'n', long, value_name = "N")]
    max_count: Option<u32>,
    /// Leave out the first N
    #[arg(long, value_name = "N")]
    skip: Option<u32>,
    /// List the chosen commits oldest first
    #[arg(long, conflicts_with = "graph")]
    reverse: bool,
    /// Draw how the commits descend from one another
    #[arg(long, conflicts_with_all = ["filter", "author", "grep", "paths", "saved", "first_parent", "merges", "no_merges"])]
    graph: bool,
    /// Changes nothing; it is here for those who are used to git
    #[arg(long = "oneline", hide = true)]
    _oneline: bool,
    /// Start from every branch and tag
    #[arg(long)]
    all: bool,
    /// The same, with the commits that rollbacks have left behind
    #[arg(long, conflicts_with = "saved")]
    abandoned: bool,
    /// Follow only the first parent of a merge
    #[arg(long)]
    first_parent: bool,
    /// Only merges
    #[arg(long)]
    merges: bool,
    /// No merges
    #[arg(long, conflicts_with = "merges")]
    no_merges: bool,
    /// Print counts of changed lines for each commit
    #[arg(long, conflicts_with = "graph")]
    stat: bool,
    /// Print each commit's patch
    #[arg(short, long, conflicts_with = "graph")]
    patch: bool,
    /// List safety commits, which hold work that was unsaved at a rollback
    #[arg(long, conflicts_with = "all")]
    saved: bool,
    /// Only commits with such metadata or annotations: K=V, K!=V, K~=TEXT, K<N, K<=N, K>N or K>=N
    #[arg(long = "where", value_name = "CONDITION")]
    filter: Vec<String>,
    /// Only commits from TIME on, such as "2h ago", "14:00" or "2026-12-25 14:00"
    #[arg(long, alias = "after", value_name = "TIME", value_parser = parse::time)]
    since: Option<String>,
    /// Only commits up to TIME
    #[arg(long, alias = "before", value_name = "TIME", value_parser = parse::time)]
    until: Option<String>,
    /// Only commits whose message contains TEXT, in any case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    grep: Option<String>,
    /// Only commits whose author contains TEXT
    #[arg(long, value_name = "TEXT")]
    author: Option<String>,
    /// Only commits that changed one of these paths, which may have wildcards
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let details = [(args.stat, DiffDetail::Stat), (args.patch, DiffDetail::Patch)];
    let details = Vec::from_iter(details.into_iter().filter_map(|(asked, it)| asked.then_some(it)));
    if cx.json && !details.is_empty() {
        return Err(Failure::usage(
            "--stat and --patch print text",
            "use `sbx diff --json` for a commit",
        ));
    }
    let mut revs = args.revs.into_iter();
    let request = LogRequest {
        scope: cx.scope(),
        rev: revs.next().unwrap_or_default(),
        more_revs: revs.collect(),
        skip: args.skip.unwrap_or(0),
        conditions: args.filter,
        paths: args.paths.into_iter().map(bytes).collect(),
        since: args.since.unwrap_or_default(),
        until: args.until.unwrap_or_default(),
        grep: args.grep.unwrap_or_default(),
        author: args.author.unwrap_or_default(),
        saved: args.saved,
        all: args.all,
        abandoned: args.abandoned,
        first_parent: args.first_parent,
        merges: (args.merges || args.no_merges).then_some(args.merges),
        ..LogRequest::default()
    };
    let mut graph = args.graph.then(Graph::default);
    let mut write = |out: &mut Output, page: &LogReply| {
        page.commits.iter().try_for_each(|commit| match &mut graph {
            _ if cx.quiet => writeln!(out, "{}", commit.id),
            Some(graph) => write_in_graph(out, graph, commit),
            None => write_line(out, commit),
        })
    };
    if details.is_empty() && !args.reverse {
        return cx.print_first(args.max_count, request, write);
    }
    let mut print = |page: LogReply| match details.is_empty() {
        true => cx.print_with(&page, |out| write(out, &page)),
        false => page.commits.iter().try_for_each(|it| print_changes(cx, it, &request, &details)),
    };
    let (mut next, mut left) = (request.clone(), args.max_count.unwrap_or(u32::MAX));
    let mut held_back = LogReply::default();
    while left > 0 {
        next.page_size = left.min(100);
        let mut page = cx.call(next.clone())?;
        next.page_token = std::mem::take(&mut page.next_page_token);
        left = if next.page_token.is_empty() { 0 } else { left - page.commits.len() as u32 };
        if args.reverse { held_back.commits.extend(page.commits) } else { print(page)? }
    }
    held_back.commits.reverse();
    print(held_back)
}

fn print_changes(
    cx: &Context,
    commit: &Commit,
    log: &LogRequest,
    details: &[DiffDetail],
) -> Result {
    cx.print_with(commit, |out| write_line(out, commit))?;
    for &detail in details {
        let changes = DiffRequest {
            scope: cx.scope(),
            new: commit.id.clone(),
            against_parent: true,
            paths: log.paths.clone(),
            detail: detail.into(),
            skip_generated: true,
            ..DiffRequest::default()
        };
        match diff::print(cx, changes, false) {
            // It or its parent was thinned.
            Err(Failure::Error(error)) if error.kind() == ErrorKind::NotFound => {
                cx.print_with(commit, |out| writeln!(out, "# {}", Text(error.message())))?;
            }
            printed => printed?,
        }
    }
    cx.print_with(commit, |out| writeln!(out))
}

fn write_in_graph(out: &mut Output, graph: &mut Graph, commit: &Commit) -> io::Result<()> {
    let rows = graph.advance(&commit.id, &commit.parents);
    rows.before.iter().try_for_each(|row| writeln!(out, "{row}"))?;
    write!(out, "{} ", rows.commit)?;
    write_line(out, commit)?;
    rows.after.iter().try_for_each(|row| writeln!(out, "{row}"))
}

fn write_line(out: &mut Output, commit: &Commit) -> io::Result<()> {
    let id = out.paint(Color::Yellow, short(&commit.id));
    let mut line = format!("{id} {} {}", time(&commit.time), Text(&commit.author));
    line += &out.paint(Color::Cyan, decoration(commit));
    if !commit.message.is_empty() {
        line += &format!("  {}", subject(&commit.message));
    }
    writeln!(out, "{line}")
}

/// " (main, tag: v1)", or nothing.
pub fn decoration(commit: &Commit) -> String {
    let branches = commit.branches.iter().map(|name| Text(name).to_string());
    let tags = commit.tags.iter().map(|name| format!("tag: {}", Text(name)));
    let thinned = commit.thinned.then(|| "thinned".to_owned());
    let abandoned = commit.abandoned.then(|| "abandoned".to_owned());
    let names: Vec<_> = branches.chain(tags).chain(thinned).chain(abandoned).collect();
    match names.is_empty() {
        true => String::new(),
        false => format!(" ({})", names.join(", ")),
    }
}
