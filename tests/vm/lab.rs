//! A scratch store with a Firecracker on its `PATH` and a guest to boot.

use std::fs::{self, File};
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::{LazyLock, Mutex};

use rustix::process::Pid;
use serde_json::{Value, json};

use crate::common::{Dir, Server, TestEnv, tool, wait_until};
use crate::double;
use crate::guest::{Guest, Model, Saved};

const GUEST_FLAGS: &str = "-O2 -ffreestanding -nostdlib -static -no-pie -fno-pie \
    -mgeneral-regs-only -mno-red-zone -fno-stack-protector -fcf-protection=none \
    -Wl,-Ttext-segment=0x1000000";

static GUEST: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let scratch = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vm/guest/guest.c");
    let mut gcc = std::process::Command::new(tool("gcc"));
    gcc.args(GUEST_FLAGS.split_whitespace()).args([source, "-o"]);
    assert!(gcc.arg(scratch.path().join("guest")).status().unwrap().success());
    fs::read(scratch.path().join("guest")).unwrap()
});

pub struct Lab {
    env: TestEnv,
    pub firecracker: PathBuf,
}

impl Lab {
    pub fn with_double() -> Self {
        Self::with(double_of("1.16.1"))
    }

    pub fn with_firecracker() -> Self {
        let named = std::env::var_os("SBX_FIRECRACKER").expect("SBX_FIRECRACKER is not set");
        Self::with(fs::canonicalize(named).expect("SBX_FIRECRACKER names no file"))
    }

    pub fn with(firecracker: PathBuf) -> Self {
        Self::within(TestEnv::direct(), firecracker)
    }

    /// The stand-in, for a user with no privileges.
    pub fn unprivileged() -> Self {
        let (env, double) = (TestEnv::unprivileged(), double_of("1.16.1"));
        let copy = env.join(double.file_name().unwrap());
        assert!(
            std::process::Command::new("cp").args([&double, &copy]).status().unwrap().success()
        );
        Self::within(env, copy)
    }

    fn within(env: TestEnv, firecracker: PathBuf) -> Self {
        symlink(&firecracker, env.join("home/bin/firecracker")).unwrap();
        env.write("guest", &*GUEST);
        env.write("disk.img", Model::default().disk());
        Self { env, firecracker }
    }

    /// A guest with one disk, in Firecracker's own format.
    pub fn config(&self, mib: u64) -> Value {
        json!({
            "boot-source": { "kernel_image_path": self.join("guest"), "boot_args": "" },
            "drives": [{
                "drive_id": "data",
                "path_on_host": self.join("disk.img"),
                "is_root_device": false,
                "is_read_only": false,
            }],
            "machine-config": { "vcpu_count": 1, "mem_size_mib": mib, "track_dirty_pages": true },
        })
    }

    /// A small guest in the workspace and repo `vm`.
    #[track_caller]
    pub fn boot(&self, flags: &str) -> Guest {
        self.boot_with(&self.config(64), flags)
    }

    #[track_caller]
    pub fn boot_with(&self, config: &Value, flags: &str) -> Guest {
        self.write("vm.json", config.to_string());
        self.sbx(&format!("vm start --config vm.json --to vm {flags}")).ok();
        let guest = self.guest("vm", &Model::default());
        assert_eq!(guest.ask("n"), 0);
        guest
    }

    /// Starts `saved` in a new workspace, and checks what the guest holds.
    #[track_caller]
    pub fn restore(&self, saved: &Saved, dir: &str, flags: &str) -> Guest {
        self.sbx(&format!("vm start {} --repo vm --to {dir} {flags}", saved.id)).ok();
        let guest = self.guest(dir, &saved.model);
        guest.assert_intact();
        guest
    }

    pub fn guest(&self, dir: &str, model: &Model) -> Guest {
        let (dir, model) = (self.dir(dir), model.clone());
        Guest { dir, model }
    }

    /// The line of `vm list` for a workspace.
    #[track_caller]
    pub fn listed(&self, dir: &Dir) -> Value {
        let list = self.sbx("vm list").json();
        let mut vms = list["vms"].as_array().unwrap().iter();
        let found = vms.find(|vm| vm["workspace"]["dir"] == json!(dir.path()));
        found.unwrap_or_else(|| panic!("{:?} is not in {list}", dir.path())).clone()
    }

    pub fn pid(&self, dir: &Dir) -> u64 {
        self.listed(dir)["pid"].as_u64().unwrap()
    }

    /// A call through the socket that `vm list` shows.
    pub fn api(&self, dir: &Dir, request: &str, body: Value) -> Value {
        call_api(Path::new(self.listed(dir)["api_socket"].as_str().unwrap()), request, body)
    }

    pub fn tip(&self, branch: &str) -> String {
        let shown = self.sbx(&format!("show {branch} --repo vm")).json();
        shown["commit"]["id"].as_str().unwrap().to_owned()
    }

    pub fn machine_record(&self, id: &str) -> Value {
        let shown = self.sbx(&format!("show {id} --repo vm")).json();
        match &shown["commit"]["machine"] {
            Value::String(text) => serde_json::from_str(text).unwrap(),
            record => record.clone(),
        }
    }

    /// Checks `saved` out as plain files, lets `edit` change them and the machine record, and
    /// commits the result to a new branch. A null record is left out.
    pub fn recommit(
        &self,
        saved: &Saved,
        branch: &str,
        edit: impl FnOnce(&Dir, &mut Value),
    ) -> Saved {
        self.sbx(&format!("checkout {} --repo vm --to {branch}-files", saved.id)).ok();
        let (files, mut record) =
            (self.dir(format!("{branch}-files")), self.machine_record(&saved.id));
        edit(&files, &mut record);
        let mut commit = self.sbx(&format!(
            "commit -q --repo vm --branch {branch} --memory {branch}-files/memory \
             --vmstate {branch}-files/vmstate --disk data={branch}-files/disks/data"
        ));
        if !record.is_null() {
            commit = commit.arg("--machine").arg(record.to_string());
        }
        let (id, model) = (commit.line(), saved.model.clone());
        Saved { id, model }
    }

    /// Starts Firecracker as an orchestrator would, in `dir`, with its API at `dir/api.sock`.
    pub fn launch(&self, dir: &str, config: Option<&Value>) -> Foreign {
        let dir = self.mkdir(dir);
        let mut call = dir.call(&self.firecracker).args(["--api-sock", "api.sock"]);
        call = call.args(["--log-path", "firecracker.log"]);
        dir.write("firecracker.log", "");
        if let Some(config) = config {
            dir.write("vm.json", config.to_string());
            call = call.args(["--config-file", "vm.json"]);
        }
        Foreign::spawn(call.into_command(), dir, "api.sock")
    }

    /// The store's server, if one is listening.
    pub fn server(&self) -> Option<Pid> {
        Server::of(self.store())
    }

    pub fn holder(&self) -> Pid {
        Server::holder_of(self.store()).expect("no holder runs")
    }
}

impl Deref for Lab {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.env
    }
}

/// The stand-in, claiming to be `version`: a hard link to this test binary.
pub fn double_of(version: &str) -> PathBuf {
    static LINKED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let path = dir.join(format!("{}{version}", double::NAME));
    let mut linked = LINKED.lock().unwrap();
    if !linked.contains(&path) {
        // By a rename, since other test processes may be using the name.
        let scratch = tempfile::tempdir_in(dir).unwrap();
        fs::hard_link(std::env::current_exe().unwrap(), scratch.path().join("link")).unwrap();
        fs::rename(scratch.path().join("link"), &path).unwrap();
        linked.push(path.clone());
    }
    path
}

/// One call of Firecracker's API. Returns the reply's JSON, or null for none.
pub fn call_api(socket: &Path, request: &str, body: Value) -> Value {
    use std::io::{BufRead, BufReader, Read, Write};
    let mut stream = UnixStream::connect(socket).unwrap();
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let length = body.len();
    let message = format!("{request} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{body}");
    stream.write_all(message.as_bytes()).unwrap();
    let mut reply = BufReader::new(stream);
    let lines = reply.by_ref().lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    reply.read_exact(&mut body).unwrap();
    serde_json::from_slice(&body).unwrap_or_default()
}

/// Whether a process is over, reaped or not.
pub fn has_ended(pid: impl std::fmt::Display) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut states =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok());
    states.all(|stat| stat.contains(") Z "))
}

/// A Firecracker that sbx did not launch. Dropping it kills it.
pub struct Foreign {
    pub guest: Guest,
    pub child: Child,
    pub socket: PathBuf,
}

impl Foreign {
    pub fn spawn(mut command: std::process::Command, dir: Dir, socket: &str) -> Self {
        dir.sh("mkfifo console.in");
        let mut input = File::options();
        let input = input.read(true).write(true).open(dir.join("console.in")).unwrap();
        rustix::io::ioctl_fionbio(&input, true).unwrap();
        let output = File::create(dir.join("console.log")).unwrap();
        let child = command.stdin(input).stdout(output).stderr(Stdio::inherit()).spawn().unwrap();
        let (socket, model) = (dir.join(socket), Model::default());
        let foreign = Self { guest: Guest { dir, model }, child, socket };
        let listening = || UnixStream::connect(&foreign.socket).is_ok();
        wait_until("Firecracker to listen", listening);
        foreign
    }

    pub fn api(&self, request: &str, body: Value) -> Value {
        call_api(&self.socket, request, body)
    }

    pub fn state(&self) -> Value {
        self.api("GET /", Value::Null)["state"].clone()
    }

    /// `commit --firecracker`, to `main` in the repo `vm`.
    pub fn capture(&self, flags: &str) -> crate::common::Call {
        let commit = format!("commit --repo vm --branch main {flags} --firecracker");
        self.guest.sbx(&commit).arg(&self.socket)
    }

    #[track_caller]
    pub fn commit(&self, flags: &str) -> Saved {
        self.guest.saved_as(self.capture(flags).arg("-q").line())
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
