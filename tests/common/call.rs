//! Running one program and judging how it ended.

use std::ffi::OsStr;
use std::fmt;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::wait_until;

/// A command that has not started yet.
#[must_use]
pub struct Call(Command);

impl Call {
    pub(super) fn new(mut command: Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command)
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.0.arg(arg);
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    pub fn cwd(mut self, dir: impl AsRef<Path>) -> Self {
        self.0.current_dir(dir);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn env_remove(mut self, name: &str) -> Self {
        self.0.env_remove(name);
        self
    }

    pub fn stdin(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(bytes.as_ref()).unwrap();
        input.rewind().unwrap();
        self.0.stdin(input);
        self
    }

    /// For a command of an unprivileged test that sets something up, and then gives up root itself.
    pub fn with_root(mut self) -> Self {
        self.0.uid(0).gid(0);
        self
    }

    /// For a test that must hold the streams itself.
    pub fn into_command(self) -> Command {
        self.0
    }

    #[track_caller]
    pub fn spawn(mut self) -> Running {
        let words = std::iter::once(self.0.get_program()).chain(self.0.get_args());
        let line = Vec::from_iter(words.map(OsStr::to_string_lossy)).join(" ");
        // Until its exec, another test's child has open what this test has just closed. One that
        // hangs in a mount may be waiting for this very program, so the wait is bounded.
        static SPAWNING: Mutex<()> = Mutex::new(());
        let _turn = SPAWNING.try_lock_for(Duration::from_secs(2));
        let mut child = match self.0.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start `{line}`: {error}"),
        };
        let streams = Some([drain(child.stdout.take()), drain(child.stderr.take())]);
        Running { line, child, streams }
    }

    #[track_caller]
    pub fn run(self) -> Outcome {
        self.spawn().wait()
    }

    /// Expects success, and returns stdout.
    #[track_caller]
    pub fn ok(self) -> String {
        self.run().expect(0).text()
    }

    /// Expects success, and returns stdout's exact bytes.
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        self.run().expect(0).stdout
    }

    /// Expects success and one line of output, and returns that line.
    #[track_caller]
    pub fn line(self) -> String {
        let outcome = self.run().expect(0);
        let text = outcome.text();
        assert!(text.lines().count() == 1, "expected one line: {outcome}");
        text.trim_end().to_owned()
    }

    /// Adds `--json`, expects success, and returns the one value printed.
    #[track_caller]
    pub fn json(self) -> Value {
        self.arg("--json").run().expect(0).json()
    }

    /// Expects the exit code, and returns stderr.
    #[track_caller]
    pub fn fails(self, code: i32) -> String {
        self.run().expect(code).stderr
    }
}

fn drain(stream: Option<impl Read + Send + 'static>) -> JoinHandle<Vec<u8>> {
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        if let Some(mut stream) = stream {
            stream.read_to_end(&mut bytes).unwrap();
        }
        bytes
    })
}

/// A started command. Dropping it kills it.
pub struct Running {
    line: String,
    child: Child,
    streams: Option<[JoinHandle<Vec<u8>>; 2]>,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once it is reaped, its id may be another process's.
        if !self.has_exited() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn kill(mut self) -> Outcome {
        self.signal(Signal::KILL);
        self.wait()
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        let line = self.line.clone();
        wait_until(&format!("`{line}` to end"), || self.has_exited());
        let streams = self.streams.take().unwrap();
        wait_until(&format!("the children of `{line}` to close its output"), || {
            streams.iter().all(JoinHandle::is_finished)
        });
        let [stdout, stderr] = streams.map(|stream| stream.join().unwrap());
        Outcome {
            line,
            status: self.child.wait().unwrap(),
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into_owned(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// How a command ended. Its `Display` is a whole failure report.
pub struct Outcome {
    line: String,
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        let as_expected = self.status.code() == Some(code);
        assert!(as_expected, "expected exit code {code}: {self}");
        assert!(!self.stderr.contains("panicked at"), "{self}");
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        match serde_json::from_slice(&self.stdout) {
            Ok(value) => value,
            Err(error) => panic!("stdout is not one JSON value ({error}): {self}"),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "`{}` ended with {}\n--- stdout\n{:.4000}\n--- stderr\n{}",
            self.line,
            self.status,
            self.text(),
            self.stderr
        )
    }
}
