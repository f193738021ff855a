//! Passing a command's output on, and keeping an excerpt of it.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sbx_server::Excerpt;

/// A stream that is a terminal stays the command's own: editors and pagers need the real one.
pub struct Tee {
    /// For the command's stdout and stderr.
    inlets: [Option<PipeWriter>; 2],
    /// Closed once the command has ended.
    running: PipeWriter,
    relays: Vec<JoinHandle<()>>,
    excerpt: Arc<Mutex<Excerpt>>,
}

impl Tee {
    pub fn start() -> io::Result<Self> {
        let (ended, running) = io::pipe()?;
        let (excerpt, mut relays) = (Arc::<Mutex<Excerpt>>::default(), Vec::new());
        let mut inlet = |own: BorrowedFd| -> io::Result<_> {
            if own.is_terminal() {
                return Ok(None);
            }
            let ((from, inlet), to) = (io::pipe()?, File::from(own.try_clone_to_owned()?));
            let (ended, excerpt) = (ended.try_clone()?, Arc::clone(&excerpt));
            // After an error the pipe closes, and the command learns that as it would have.
            relays.push(thread::spawn(move || drop(relay(from, to, &ended, &excerpt))));
            Ok(Some(inlet))
        };
        let identity = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let out = inlet(stdout.as_fd())?;
        // One pipe for both keeps their order.
        let err = match identity(stdout.as_fd()) == identity(stderr.as_fd()) {
            true => out.as_ref().map(PipeWriter::try_clone).transpose()?,
            false => inlet(stderr.as_fd())?,
        };
        Ok(Self { inlets: [out, err], running, relays, excerpt })
    }

    pub fn attach(&self, command: &mut Command) {
        let [out, err] = self.inlets.each_ref().map(|inlet| inlet.as_ref()?.try_clone().ok());
        command.stdout(out.map_or_else(Stdio::inherit, Stdio::from));
        command.stderr(err.map_or_else(Stdio::inherit, Stdio::from));
    }

    /// Call it once the command has ended. `None` if all went to a terminal.
    pub fn finish(self) -> Option<Vec<u8>> {
        drop((self.inlets, self.running));
        let is_recorded = !self.relays.is_empty();
        self.relays.into_iter().for_each(|relay| drop(relay.join()));
        let mut excerpt = self.excerpt.lock().unwrap_or_else(PoisonError::into_inner);
        is_recorded.then(|| std::mem::take(&mut *excerpt).finish())
    }
}

fn relay(
    mut from: PipeReader,
    mut to: File,
    ended: &PipeReader,
    excerpt: &Mutex<Excerpt>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    let mut pass = |from: &mut PipeReader| -> io::Result<usize> {
        let count = from.read(&mut buffer)?;
        excerpt.lock().unwrap_or_else(PoisonError::into_inner).push(&buffer[..count]);
        let mut rest = &buffer[..count];
        while !rest.is_empty() {
            match to.write(rest) {
                // Node.js leaves the pipes of its children so.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait(&mut [PollFd::new(&to, PollFlags::OUT)], None)?;
                }
                written => rest = &rest[written?..],
            }
        }
        Ok(count)
    };
    loop {
        let mut fds = [PollFd::new(ended, PollFlags::IN), PollFd::new(&from, PollFlags::IN)];
        wait(&mut fds, None)?;
        if !fds[0].revents().is_empty() {
            break;
        } else if pass(&mut from)? == 0 {
            return Ok(());
        }
    }
    let mut left = rustix::io::ioctl_fionread(&from)?;
    while left > 0 {
        left = left.saturating_sub(pass(&mut from)?.max(1) as u64);
    }
    let mut fds = [PollFd::new(&from, PollFlags::IN)];
    wait(&mut fds, Some(&Timespec::default()))?;
    // Something that the command left running has the pipe, and must not die of our leaving.
    if fds[0].revents() != PollFlags::HUP {
        let mut cat = Command::new("cat");
        cat.stdin(from)
            .stdout(to)
            .stderr(Stdio::null())
            .current_dir("/")
            .process_group(0)
            .spawn()?;
    }
    Ok(())
}

fn wait(fds: &mut [PollFd], timeout: Option<&Timespec>) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| poll(fds, timeout)).map(drop)?)
}
