//! One job's streams and its end, kept apart from any connection.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::termios::{Winsize, tcsetwinsize};

use super::lock;
use crate::protocol::{Chunk, Exit, MAX_CHUNK_BYTES, MAX_KEPT_BYTES, Reply, Size};

/// A request that would wait longer is answered with nothing, which shows that the agent lives.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// How long after a command's end the children that share its streams are still listened to.
const GRACE: Duration = Duration::from_millis(100);
/// Two full pipes of the largest size. More than that was written after the command's end.
const MAX_BYTES_AFTER_END: usize = 2 << 20;
const END_OF_FILE_KEY: u8 = 4;

pub struct Process {
    state: Mutex<State>,
    changed: Condvar,
    input: Mutex<Input>,
    /// Readable once it has ended.
    end: OwnedFd,
    terminal: Option<File>,
}

#[derive(Default)]
struct State {
    chunks: VecDeque<Chunk>,
    /// The numbers of the first byte that is kept, and of the one after the last.
    first: u64,
    next: u64,
    /// While it runs.
    group: Option<Pid>,
    code: Option<u8>,
    timed_out: bool,
    is_drained: bool,
    is_detached: bool,
    last_nonce: Option<u64>,
}

struct Input {
    /// It does not block.
    file: Option<File>,
    total: u64,
}

impl State {
    fn give_up_before(&mut self, number: u64) {
        while let Some(chunk) = self.chunks.front_mut().filter(|_| self.first < number) {
            let count = chunk.data.0.len().min((number - self.first) as usize);
            chunk.data.0.drain(..count);
            self.first += count as u64;
            if chunk.data.0.is_empty() {
                self.chunks.pop_front();
            }
        }
    }
}

impl Process {
    pub fn new(input: Option<File>, terminal: Option<File>, is_detached: bool) -> io::Result<Self> {
        input.iter().try_for_each(|file| rustix::io::ioctl_fionbio(file, true))?;
        Ok(Self {
            state: Mutex::new(State { is_detached, ..State::default() }),
            changed: Condvar::new(),
            input: Mutex::new(Input { file: input, total: 0 }),
            end: eventfd(0, EventfdFlags::CLOEXEC)?,
            terminal,
        })
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    fn wait(&self, longest: Duration, until: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(lock(&self.state), longest, |it| !until(it));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn started(&self, group: Pid) {
        self.change(|state| state.group = Some(group));
    }

    pub fn ended(&self, code: u8) {
        self.change(|state| (state.group, state.code) = (None, Some(code)));
        let _ = rustix::io::write(&self.end, &1u64.to_ne_bytes());
    }

    /// It runs on with nobody to wait for.
    pub fn detach(&self) {
        self.change(|state| state.is_detached = true);
        lock(&self.input).file = None;
    }

    pub fn is_detached(&self) -> bool {
        lock(&self.state).is_detached
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.state).is_drained
    }

    pub fn kill_after(&self, timeout: Duration) {
        let mut state = self.wait(timeout, |state| state.code.is_some());
        if let Some(group) = state.group {
            state.timed_out = true;
            let _ = kill_process_group(group, Signal::KILL);
        }
    }

    pub fn signal(&self, number: i32, nonce: u64) -> io::Result<()> {
        let signal = Signal::from_named_raw(number).ok_or(rustix::io::Errno::INVAL)?;
        let mut state = lock(&self.state);
        if state.last_nonce.replace(nonce) != Some(nonce) {
            // It may have ended this instant.
            let _ = state.group.map(|group| kill_process_group(group, signal));
        }
        Ok(())
    }

    pub fn resize(&self, size: Size) -> io::Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(self.terminal.iter().try_for_each(|terminal| tcsetwinsize(terminal, size))?)
    }

    pub fn read(&self, from: u64) -> io::Result<Reply> {
        if from > lock(&self.state).next {
            return Err(rustix::io::Errno::SRCH.into());
        }
        self.change(|state| state.give_up_before(if state.is_detached { 0 } else { from }));
        let state = self.wait(LONGEST_WAIT, |state| state.next > from || state.is_drained);
        let from = from.max(state.first);
        let (mut skip, mut bytes, mut chunks) = ((from - state.first) as usize, 0, Vec::new());
        for Chunk { is_stderr, data } in &state.chunks {
            let rest = data.0.get(skip..).unwrap_or_default();
            if bytes + rest.len() > MAX_CHUNK_BYTES {
                break;
            }
            (skip, bytes) = (skip.saturating_sub(data.0.len()), bytes + rest.len());
            chunks.extend(
                (!rest.is_empty()).then(|| Chunk { is_stderr: *is_stderr, data: rest.into() }),
            );
        }
        let code = state.code.filter(|_| state.is_drained && from + bytes as u64 == state.next);
        let exit = code.map(|code| Exit { code, timed_out: state.timed_out });
        Ok(Reply::Output { from, chunks, exit, is_detached: state.is_detached })
    }

    pub fn write(&self, at: u64, data: &[u8], close: bool) -> io::Result<Reply> {
        let Input { file: slot, total } = &mut *lock(&self.input);
        let Some(mut file) = slot.as_ref() else { return Ok(Reply::Written { total: u64::MAX }) };
        let taken = total.checked_sub(at).ok_or(rustix::io::Errno::SRCH)?;
        let Some(mut rest) = data.get(taken as usize..) else {
            return Ok(Reply::Written { total: *total });
        };
        let deadline = Instant::now() + LONGEST_WAIT;
        let mut is_broken = false;
        while !rest.is_empty() && !is_broken && Instant::now() < deadline {
            match file.write(rest) {
                Ok(count) => (rest, *total) = (&rest[count..], *total + count as u64),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    wait_for(&mut [PollFd::new(file, PollFlags::OUT)], Some(deadline));
                }
                Err(_) => is_broken = true,
            }
        }
        if is_broken || (close && rest.is_empty()) {
            if self.terminal.is_some() {
                let _ = file.write(&[END_OF_FILE_KEY]);
            }
            *slot = None;
        }
        Ok(Reply::Written { total: if slot.is_some() { *total } else { u64::MAX } })
    }

    fn keep(&self, is_stderr: bool, data: &[u8]) {
        let has_room = |it: &State| it.is_detached || it.next - it.first < MAX_KEPT_BYTES as u64;
        let mut state = self.wait(Duration::MAX, has_room);
        state.next += data.len() as u64;
        match state.chunks.back_mut() {
            Some(last) if last.is_stderr == is_stderr && last.data.0.len() < 4096 => {
                last.data.0.extend(data);
            }
            _ => state.chunks.push_back(Chunk { is_stderr, data: data.into() }),
        }
        if state.is_detached {
            let oldest = state.next.saturating_sub(MAX_CHUNK_BYTES as u64);
            state.give_up_before(oldest);
        }
        self.changed.notify_all();
    }

    /// Keeps what comes from its stdout and stderr until it has ended. What its children write
    /// later is dropped, so that they neither wait nor die of a closed pipe.
    pub fn pump(&self, streams: Vec<File>) {
        let mut streams: Vec<_> = streams.into_iter().zip([false, true]).collect();
        let mut buffer = vec![0; 64 << 10];
        let (mut deadline, mut bytes_after_end, mut is_drained) = (None, 0, false);
        while !(is_drained && streams.is_empty()) {
            let mut fds: Vec<_> =
                streams.iter().map(|(file, _)| PollFd::new(file, PollFlags::IN)).collect();
            fds.extend(deadline.is_none().then(|| PollFd::new(&self.end, PollFlags::IN)));
            wait_for(&mut fds, deadline.filter(|_| !is_drained));
            let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            let mut flags = ready.iter().copied();
            streams.retain_mut(|(file, is_stderr)| {
                if flags.next() != Some(true) {
                    return true;
                }
                match file.read(&mut buffer) {
                    Ok(count) if count > 0 && !is_drained => {
                        bytes_after_end += deadline.map_or(0, |_| count);
                        self.keep(*is_stderr, &buffer[..count]);
                        true
                    }
                    Ok(count) => count > 0,
                    Err(error) => error.kind() == io::ErrorKind::WouldBlock,
                }
            });
            if flags.next() == Some(true) {
                deadline = Some(Instant::now() + GRACE);
            }
            let is_quiet = |deadline| Instant::now() >= deadline && !ready.contains(&true);
            if !is_drained
                && deadline.is_some_and(|deadline| {
                    streams.is_empty()
                        || is_quiet(deadline)
                        || bytes_after_end > MAX_BYTES_AFTER_END
                })
            {
                is_drained = true;
                self.change(|state| state.is_drained = true);
            }
        }
    }
}

fn wait_for(fds: &mut [PollFd], deadline: Option<Instant>) {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    let _ = rustix::io::retry_on_intr(|| poll(fds, left.as_ref()));
}
