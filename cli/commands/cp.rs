use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;

use sbx_proto::Program;
use sbx_server::{Error, extract, pack, printable};

use crate::context::Context;
use crate::failure::{Failure, Result};
use crate::inside::Process;

/// Copy a file or a directory into or out of the workspace's sandbox
///
/// A path that starts with a colon is inside, from the sandbox's working directory unless it is
/// absolute. As with `cp -r`, the source goes into a directory that exists, and otherwise gets the
/// destination's name; `DIR/.` stands for the contents of DIR. Symlinks are copied as links. What
/// goes in belongs to the sandbox's user. It commits nothing.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sbx cp ~/project :/src
  sbx cp :/src/report.html ~/")]
pub struct Args {
    source: OsString,
    destination: OsString,
    /// Give what goes in to this user of the sandbox
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

pub fn run(cx: &Context, args: Args) -> Result {
    let inside = |path: &OsStr| {
        let path = path.as_bytes().strip_prefix(b":")?;
        Some(if path.is_empty() { b".".to_vec() } else { path.to_vec() })
    };
    match (inside(&args.source), inside(&args.destination)) {
        (None, Some(to)) => copy_in(cx, &args.source, to, args.user.unwrap_or_default())?,
        (Some(from), None) => copy_out(cx, from, &args.destination)?,
        _ => {
            let hint = "mark it with a colon, as in `sbx cp notes.txt :/tmp`";
            return Err(Failure::usage("exactly one of the two paths must be inside", hint));
        }
    }
    cx.print(&serde_json::json!({}), "", |_| Ok(()))
}

/// `None` if the path stands for a directory's contents.
fn name_of(path: &[u8]) -> Option<&OsStr> {
    Path::new(OsStr::from_bytes(path)).file_name().filter(|_| !path.ends_with(b"/."))
}

fn cannot(action: &str, path: &Path, error: io::Error) -> Failure {
    let make =
        if error.kind() == io::ErrorKind::NotFound { Error::not_found } else { Error::failed };
    make(format!("cannot {action} {}: {}", path.display(), printable(&error.to_string()))).into()
}

fn copy_in(cx: &Context, from: &OsStr, mut to: Vec<u8>, user: String) -> Result {
    let (path, name) = (&cx.absolute(from)?, name_of(from.as_bytes()));
    // With a slash at its end, a link to a directory stands for that directory.
    let is_dir = name.is_none() || from.as_bytes().ends_with(b"/");
    let path = &if is_dir { path.join("") } else { path.clone() };
    path.symlink_metadata().map_err(|error| cannot("read", path, error))?;
    to.extend(name.is_none().then_some(b'/'));
    let process = Process::start(cx, Program { copy_in: to, user, ..Program::default() }, false)?;
    let (reader, writer) = io::pipe().map_err(|error| cannot("read", path, error))?;
    let (fed, packed) = thread::scope(|threads| {
        let feeder = threads.spawn(|| process.feed(reader));
        let packed = pack(path, name, writer);
        (feeder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), packed)
    });
    let finished = fed.map_err(Failure::from).and_then(|()| finish(&process, io::sink()));
    match packed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(cannot("copy", path, error)),
        _ => finished,
    }
}

fn copy_out(cx: &Context, from: Vec<u8>, to: &OsStr) -> Result {
    let mut path: PathBuf = cx.absolute(to)?;
    if to.as_bytes().ends_with(b"/") {
        std::fs::create_dir_all(&path).map_err(|error| cannot("create", &path, error))?;
    }
    if path.is_dir() {
        path.extend(name_of(&from));
    }
    let process = Process::start(cx, Program { copy_out: from, ..Program::default() }, false)?;
    let (mut reader, writer) = io::pipe().map_err(|error| cannot("write", &path, error))?;
    thread::scope(|threads| {
        let sender = threads.spawn(|| finish(&process, writer));
        let extracted = extract(&mut reader, &path);
        // All that may follow is the archive's end.
        let _ = io::copy(&mut io::Read::take(reader, 64 << 10), &mut io::sink());
        match sender.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)) {
            Err(failure @ Failure::Error(_)) => Err(failure),
            _ => extracted.map_err(|error| cannot("write", &path, error)),
        }
    })
}

/// Passes the copy's output on. If it fails, its stderr is the error.
fn finish(process: &Process, mut out: impl Write) -> Result {
    let mut message = String::new();
    let exit = process.follow(|output| {
        for piece in output {
            match piece.is_stderr {
                true => {
                    message =
                        printable(&format!("{message}{}", String::from_utf8_lossy(&piece.data)))
                }
                false => out.write_all(&piece.data)?,
            }
        }
        Ok(())
    })?;
    if exit.code == 0 {
        Ok(())
    } else {
        Err(Error::failed(format!("in the sandbox: {message}")).into())
    }
}
