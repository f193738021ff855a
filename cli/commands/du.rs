use std::io::{self, Write};

use sbx_proto::{DiskUsageRequest, RepoUsage, UsageTotals};

use crate::context::Context;
use crate::failure::Result;
use crate::output::Output;
use crate::text::{Text, size};

/// Show where the store's space goes
///
/// For each repo and branch, history included: LOGICAL is every commit's files at full size, UNIQUE
/// their distinct data, STORED what that takes in the store, and FREES what deleting it would free
/// once the undo window has passed. With -q it prints the bytes that the store takes on disk.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx du
  sbx du --repo agent-7 --json")]
pub struct Args {}

pub fn run(cx: &Context, _: Args) -> Result {
    let reply = cx.call(DiskUsageRequest { repo: cx.repo_flag() })?;
    let disk = reply.totals.map(|totals| totals.disk_bytes.to_string());
    cx.print(&reply, &disk.unwrap_or_default(), |out| {
        let head = ["REPO, BRANCH", "COMMITS", "LOGICAL", "UNIQUE", "STORED", "FREES", "QUOTA"];
        out.table([head.map(String::from)].into_iter().chain(reply.repos.iter().flat_map(rows)))?;
        reply.totals.map_or(Ok(()), |totals| print_totals(out, totals))
    })
}

fn rows(repo: &RepoUsage) -> Vec<[String; 7]> {
    let row = |name, commits: u64, sizes: [u64; 4], quota| {
        let [logical, unique, stored, frees] = sizes.map(size);
        let quota = if quota > 0 { size(quota) } else { String::new() };
        [name, commits.to_string(), logical, unique, stored, frees, quota]
    };
    let sizes = [repo.logical_bytes, repo.unique_bytes, repo.stored_bytes, repo.exclusive_bytes];
    let mut rows = vec![row(Text(&repo.name).to_string(), repo.commits, sizes, repo.quota_bytes)];
    for branch in &repo.branches {
        let sizes = [
            branch.logical_bytes,
            branch.unique_bytes,
            branch.stored_bytes,
            branch.exclusive_bytes,
        ];
        rows.push(row(format!("  {}", Text(&branch.name)), branch.commits, sizes, 0));
    }
    rows
}

fn print_totals(out: &mut Output, totals: UsageTotals) -> io::Result<()> {
    let rows = [
        ("All commits, at full size", totals.logical_bytes),
        ("  saved by zeros and holes", totals.saved_by_zeros),
        ("  saved by dedup", totals.saved_by_dedup),
        ("  saved by compression", totals.saved_by_compression),
        ("The store, on disk", totals.disk_bytes),
        ("  data", totals.data_bytes),
        ("  commits and trees", totals.structure_bytes),
        ("  garbage, for `sbx gc`", totals.garbage_bytes),
        ("  log", totals.log_bytes),
        ("  index", totals.index_bytes),
        ("  reserve, caches and the rest", totals.other_bytes),
    ];
    writeln!(out)?;
    out.table(rows.map(|(name, bytes)| [name.to_owned(), size(bytes)]))
}
