//! The table of jobs, and how each sort starts.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::files::How;
use super::process::Process;
use super::users::User;
use super::{children, files, lock, spawn, sys};
use crate::protocol::{Command, Job, MAX_PROCESSES};
use crate::wire::Bytes;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// So many detached jobs that have ended stay known, and as many whose readers are done, so that
/// requests can be repeated.
const MAX_ENDED: usize = 32;

/// More defaults for every command's environment.
pub static RUNTIME_ENV: OnceLock<&[(&str, &str)]> = OnceLock::new();

/// Oldest first.
static JOBS: Mutex<Vec<(u64, Arc<Process>)>> = Mutex::new(Vec::new());
static DONE_WITH: Mutex<VecDeque<(u64, Arc<Process>)>> = Mutex::new(VecDeque::new());

pub fn find(id: u64) -> io::Result<Arc<Process>> {
    let (jobs, done) = (lock(&JOBS), lock(&DONE_WITH));
    let found = jobs.iter().chain(&*done).find(|job| job.0 == id);
    Ok(Arc::clone(&found.ok_or(Errno::SRCH)?.1))
}

pub fn forget(id: u64) {
    let process = {
        let (mut jobs, mut done) = (lock(&JOBS), lock(&DONE_WITH));
        let Some(job) = jobs.extract_if(.., |job| job.0 == id).next() else { return };
        done.truncate(MAX_ENDED - 1);
        done.push_front(job.clone());
        job.1
    };
    process.detach();
}

pub fn forget_attached() {
    let forgotten: Vec<_> = lock(&JOBS).extract_if(.., |job| !job.1.is_detached()).collect();
    lock(&DONE_WITH).clear();
    forgotten.iter().for_each(|(_, process)| process.detach());
}

pub fn start(id: u64, job: Job, detach: bool) -> io::Result<()> {
    let mut jobs = lock(&JOBS);
    if jobs.iter().chain(&*lock(&DONE_WITH)).any(|job| job.0 == id) {
        return Ok(());
    }
    let is_over = |job: &(u64, Arc<Process>)| job.1.is_detached() && job.1.has_ended();
    let excess = jobs.iter().filter(|job| is_over(job)).count().saturating_sub(MAX_ENDED);
    jobs.extract_if(.., |job| is_over(job)).take(excess).for_each(drop);
    if jobs.len() >= MAX_PROCESSES {
        // Its reader has most likely gone.
        let oldest = jobs.iter().position(|job| job.1.has_ended());
        let full = || io::Error::other(format!("it already runs {MAX_PROCESSES} commands"));
        jobs.remove(oldest.ok_or_else(full)?);
    }
    let path_of = |path: &Bytes| PathBuf::from(text(path));
    let process = match job {
        Job::Run { command } => run(&command, detach)?,
        Job::Pack { path } => work(move |_, output| {
            let path = path_of(&path);
            let is_dir = path.symlink_metadata().is_ok_and(|found| found.is_dir());
            files::pack(&path, path.file_name().filter(|_| !is_dir), output)
        })?,
        Job::Unpack { path, owner } => {
            let how = How::Copy(User::find(&owner)?);
            work(move |input, _| files::unpack(input, &path_of(&path), &how))?
        }
        Job::Apply { path } => {
            let how = How::Layer(clock_gettime(ClockId::RealtimeCoarse));
            work(move |input, _| files::unpack(input, &path_of(&path), &how))?
        }
    };
    jobs.push((id, process));
    Ok(())
}

fn text(bytes: &Bytes) -> &OsStr {
    OsStr::from_bytes(&bytes.0)
}

fn pipe() -> io::Result<(File, File)> {
    io::pipe().map(|(from, to)| (OwnedFd::from(from).into(), OwnedFd::from(to).into()))
}

fn pump(process: &Arc<Process>, streams: Vec<File>) -> io::Result<()> {
    let process = Arc::clone(process);
    spawn(move || process.pump(streams))
}

/// A job that a thread of the agent does, with pipes as a command has them.
fn work(
    work: impl FnOnce(File, File) -> io::Result<()> + Send + 'static,
) -> io::Result<Arc<Process>> {
    let (input, output, mut errors) = (pipe()?, pipe()?, pipe()?);
    let process = Arc::new(Process::new(Some(input.1), None, false)?);
    pump(&process, vec![output.0, errors.0])?;
    let worker = Arc::clone(&process);
    spawn(move || {
        let failed = work(input.0, output.1).inspect_err(|it| drop(write!(errors.1, "{it}")));
        drop(errors.1);
        worker.ended(failed.is_err().into());
    })?;
    Ok(process)
}

fn run(command: &Command, detach: bool) -> io::Result<Arc<Process>> {
    let user = User::find(&command.user)?;
    let (program, arguments) = command.words.split_first().ok_or(Errno::NOENT)?;
    let dir = Path::new("/").join(text(&command.dir));
    if !dir.is_dir() {
        return Err(io::Error::other(format!("there is no directory {dir:?} to run it in")));
    }
    let defaults = [("PATH", DEFAULT_PATH), ("HOME", &user.home)];
    let defaults = defaults.iter().chain(RUNTIME_ENV.get().copied().unwrap_or_default());
    let mut env =
        BTreeMap::from_iter(defaults.map(|(name, value)| (OsStr::new(name), OsStr::new(value))));
    env.extend(command.env.iter().filter_map(|pair| {
        let at = pair.0.iter().position(|byte| *byte == b'=')?;
        Some((OsStr::from_bytes(&pair.0[..at]), OsStr::from_bytes(&pair.0[at + 1..])))
    }));
    let mut child = std::process::Command::new(text(program));
    child.args(arguments.iter().map(text)).env_clear().envs(env).current_dir(dir);

    let (process, streams) = if let Some(size) = command.terminal {
        let (ours, theirs) = sys::open_terminal()?;
        let _ = std::os::unix::fs::fchown(&theirs, Some(user.uid), None);
        child.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        let process = Process::new(Some(ours.try_clone()?), Some(ours.try_clone()?), detach)?;
        process.resize(size)?;
        (process, vec![ours])
    } else {
        let (output, errors) = (pipe()?, pipe()?);
        let (theirs, ours) = command.stdin.then(pipe).transpose()?.unzip();
        // Or a user other than the agent's could not open `/dev/stdout`.
        for end in [&output.1, &errors.1].into_iter().chain(&theirs) {
            let _ = std::os::unix::fs::fchown(end, Some(user.uid), None);
        }
        child.stdin(theirs.map_or(Stdio::null(), Stdio::from)).stdout(output.1).stderr(errors.1);
        (Process::new(ours, None, detach)?, vec![output.0, errors.0])
    };
    sys::prepare(
        &mut child,
        (!command.user.is_empty()).then_some(&user),
        command.terminal.is_some(),
    );
    let process = Arc::new(process);
    children::start(&mut child, &process)?;
    drop(child);
    pump(&process, streams)?;
    if command.timeout_ms > 0 {
        let (process, timeout) = (Arc::clone(&process), Duration::from_millis(command.timeout_ms));
        spawn(move || process.kill_after(timeout))?;
    }
    Ok(process)
}
