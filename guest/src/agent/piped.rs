//! Process 1 under gVisor, where stdin and stdout carry every stream to and from the host.

#[allow(dead_code)]
#[path = "../../../net/src/mux.rs"]
mod mux;

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use self::mux::{Mux, OWN_PORT};
use super::{children, connect, jobs, spawn, talk};

/// In memory, so that a checkpoint holds the very program that it runs.
const COPY: &str = "/dev/.sbx-agent";
/// In memory too: gVisor cannot save an open file that was deleted from the root.
const TEMPORARY: &str = "/dev/tmp";
const PROXY: &str = "http://127.0.0.1:1017";
const NOT_PROXIED: &str = "localhost,127.0.0.1,::1,0.0.0.0";
const ENV: [(&str, &str); 7] = [
    ("TMPDIR", TEMPORARY),
    ("http_proxy", PROXY),
    ("https_proxy", PROXY),
    ("no_proxy", NOT_PROXIED),
    ("HTTP_PROXY", PROXY),
    ("HTTPS_PROXY", PROXY),
    ("NO_PROXY", NOT_PROXIED),
];

/// `lent` is where the host has mounted this program.
pub fn run(lent: &str) -> io::Result<()> {
    let program = std::env::args().next().unwrap_or_default();
    if program != COPY {
        fs::write(COPY, fs::read(program)?)?;
        fs::set_permissions(COPY, Permissions::from_mode(0o555))?;
        return Err(Command::new(COPY).args(["piped", lent]).exec());
    }
    unmount(lent, UnmountFlags::DETACH)?;
    // `runsc` hides it under a tmpfs if it is empty.
    let _ = unmount("/tmp", UnmountFlags::DETACH);
    // A cached entry would keep its process in every later checkpoint, long after it has ended.
    mount("proc", "/proc", "proc", MountFlags::empty(), c"dentry_cache_limit=0")?;
    fs::create_dir(TEMPORARY)?;
    fs::set_permissions(TEMPORARY, Permissions::from_mode(0o1777))?;
    crate::machine::mount_identity()?;
    jobs::RUNTIME_ENV.get_or_init(|| &ENV);

    let proxy = TcpListener::bind(PROXY.trim_start_matches("http://"))?;
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mux = Mux::for_sandbox(io::stdout().as_fd().try_clone_to_owned()?.into());
    // Stderr is a file of the host, which nothing inside may fill.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;

    spawn(children::reap)?;
    let way_out = mux.clone();
    spawn(move || {
        for client in proxy.incoming() {
            let mux = way_out.clone();
            let carry = |client| mux::thread().spawn(move || mux.carry(OWN_PORT, client));
            if client.map(OwnedFd::from).and_then(carry).is_err() {
                thread::sleep(Duration::from_millis(50));
            }
        }
    })?;
    mux.serve(BufReader::with_capacity(64 << 10, input), accept)
}

fn accept(port: u16) -> io::Result<OwnedFd> {
    if port != OWN_PORT {
        return connect(port).map(OwnedFd::from);
    }
    let (ours, theirs) = UnixStream::pair()?;
    spawn(|| talk(OwnedFd::from(theirs).into())).map(|()| ours.into())
}
