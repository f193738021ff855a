//! Which entries tie a tree to its directory or to its processes. Only names are looked at.

use std::time::Duration;

use bstr::ByteSlice;
use rustix::time::{ClockId, clock_gettime};
use sbx_store::Result;
use sbx_store::content::{dir, path};
use sbx_store::objects::{Body, Entry, Timestamp, Tree};
use sbx_store::storage::Objects;

use super::rewrite::{Syntax, stays_inside};

/// No larger file is rewritten.
pub(super) const MAX_BYTES: usize = 16 << 20;
/// Larger files among the scripts are programs.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;
const MAX_PID_FILE_BYTES: u64 = 64;
/// A process writes its pid file as it starts.
const STARTUP: Duration = Duration::from_secs(60);
/// The unit of times in `/proc`.
const TICKS_PER_SECOND: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A symlink with an absolute target inside the tree.
    Link,
    Text(Syntax),
    /// A `.git` file, which names the git directory of a worktree or a submodule.
    GitLink,
    /// Compiled Python. It names its source, but Python corrects that as it loads.
    Bytecode,
    /// Compiled Python that goes on naming its first directory: what pytest caches, and the finder
    /// of an editable install. Each place makes its own.
    BoundCache,
    /// Tells cargo that a crate is built. Without it, the crate is built again.
    BuildRecord,
    /// What a build script told cargo.
    ScriptOutput,
    /// Means that a process is at work, which no restored copy can mean.
    Lock,
    /// The same, if its process lives.
    PidFile,
}

/// The role of `entry`, which is at `at` in a `tree` that was made in `root`.
pub(super) fn of(
    objects: &dyn Objects,
    tree: &Tree,
    root: &[u8],
    at: &[u8],
    entry: &Entry,
) -> Result<Option<Role>> {
    let size = match &entry.body {
        Body::Symlink(target) => {
            return Ok(path::below(root, target).filter(|it| stays_inside(it)).map(|_| Role::Link));
        }
        Body::File(content) if content.size() <= MAX_BYTES as u64 => content.size(),
        _ => return Ok(None),
    };
    let (dir, name) = path::split(at);
    let (outer, folder) = path::split(dir);
    let outer_name = path::split(outer).1;
    let has = |dir: &[u8], name: &[u8]| {
        dir::lookup(objects, tree, &path::join(dir, name)).map(|found| found.is_some())
    };
    let holds_packages = |name: &[u8]| matches!(name, b"site-packages" | b"dist-packages");
    let is_finder = name.starts_with(b"_") && name.contains_str("editable");
    let extension = name.rsplit_once_str(".").map_or(&b""[..], |(_, extension)| extension);
    let script = (size <= MAX_SCRIPT_BYTES).then_some(Role::Text(Syntax::Shell));
    if let Some((git, _)) = at.split_once_str(".git/")
        && let Some(role) = in_git(&at[git.len() + ".git/".len()..])
        && has(&at[..git.len() + ".git".len()], b"HEAD")?
    {
        return Ok(Some(role));
    }
    Ok(match (folder, name, extension) {
        (_, b".git", _) => Some(Role::GitLink),
        (_, b"pyvenv.cfg" | b"postmaster.opts", _) => Some(Role::Text(Syntax::Plain)),
        (_, b"postmaster.pid", _) => Some(Role::Lock),
        (_, _, b"lock") if name.starts_with(b".s.PGSQL.") => Some(Role::Lock),
        (_, _, b"pid" | b"lock") if (1..=MAX_PID_FILE_BYTES).contains(&size) => Some(Role::PidFile),
        (b"bin", ..) if has(outer, b"pyvenv.cfg")? || has(outer, b"conda-meta")? => script,
        (b".bin", ..) if outer_name == b"node_modules" => script,
        (_, _, b"pth" | b"egg-link") if holds_packages(folder) => Some(Role::Text(Syntax::Plain)),
        (_, _, b"py") if holds_packages(folder) && is_finder => Some(Role::Text(Syntax::Python)),
        (_, b"direct_url.json", _) if holds_packages(outer_name) => Some(Role::Text(Syntax::Url)),
        (b"__pycache__", _, b"pyc") if holds_packages(outer_name) && is_finder => {
            Some(Role::BoundCache)
        }
        (b"__pycache__", _, b"pyc") if name.contains_str("-pytest-") => Some(Role::BoundCache),
        (b"__pycache__", _, b"pyc") => Some(Role::Bytecode),
        _ if outer_name == b".fingerprint" && name.starts_with(b"dep-") => Some(Role::BuildRecord),
        (_, b"output" | b"root-output", _)
            if outer_name == b"build" && has(dir, b"root-output")? =>
        {
            Some(Role::ScriptOutput)
        }
        _ => None,
    })
}

/// For a path below a git directory. That may hold worktrees, with lock files of other kinds.
fn in_git(at: &[u8]) -> Option<Role> {
    let (dir, name) = path::split(at);
    let is_under = |names: &[&[u8]]| path::names(dir).any(|name| names.contains(&name));
    let is_gits = |name: &[u8]| {
        matches!(name, b"index" | b"config" | b"packed-refs" | b"shallow" | b"gc.pid" | b"gc.log")
            || name.ends_with(b"HEAD")
            || is_under(&[b"refs", b"reftable", b"objects"])
    };
    match name {
        b"gc.pid" => Some(Role::Lock),
        _ if name.strip_suffix(b".lock").is_some_and(is_gits) => Some(Role::Lock),
        _ if is_under(&[b"refs"]) => None,
        b"gitdir" | b"commondir" | b"config" | b"config.worktree" | b"alternates" => {
            Some(Role::Text(Syntax::Plain))
        }
        _ if dir == b"hooks" && !name.ends_with(b".sample") => Some(Role::Text(Syntax::Shell)),
        _ => None,
    }
}

/// Whether the process that a pid file names is still the one that wrote it, at `written`.
pub(super) fn writer_lives(text: &[u8], written: Timestamp, home: &[u8]) -> bool {
    let started = |pid: u32| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        let ticks: u64 =
            stat.rsplit_once_str(")")?.1.fields().nth(19)?.to_str().ok()?.parse().ok()?;
        let boot = Timestamp::now().seconds - clock_gettime(ClockId::Boottime).tv_sec;
        boot.checked_add_unsigned(ticks / TICKS_PER_SECOND)
    };
    let pid = text.fields().next().and_then(|word| word.to_str().ok()?.parse().ok());
    let Some((pid, started)) =
        pid.filter(|pid| *pid > 1).and_then(|pid| Some((pid, started(pid)?)))
    else {
        return false;
    };
    let works_at_home = || {
        std::fs::read_link(format!("/proc/{pid}/cwd"))
            .is_ok_and(|cwd| cwd.starts_with(path::as_host(home)))
    };
    // Three times were each rounded to a second.
    let age = written.seconds.saturating_sub(started);
    age >= -2 && (age <= STARTUP.as_secs() as i64 || works_at_home())
}
