use std::fs::File;
use std::io::{self, BufReader, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use crate::mux::{Mux, skip_to_answer};

const ECHO: u16 = 7;

fn file(pipe: PipeWriter) -> File {
    OwnedFd::from(pipe).into()
}

fn accept(port: u16) -> io::Result<OwnedFd> {
    if port != ECHO {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let (ours, theirs) = UnixStream::pair()?;
    thread::spawn(move || io::copy(&mut &ours, &mut &ours));
    Ok(theirs.into())
}

/// A sandbox that has `unread` left to read, and has written `unheard`.
fn sandbox(unread: Vec<u8>, unheard: &[u8]) -> (PipeWriter, PipeReader) {
    let ((input, to_sandbox), (from_sandbox, mut out)) = (io::pipe().unwrap(), io::pipe().unwrap());
    out.write_all(unheard).unwrap();
    let input = BufReader::new(io::Cursor::new(unread).chain(input));
    thread::spawn(move || Mux::for_sandbox(file(out)).serve(input, accept));
    (to_sandbox, from_sandbox)
}

fn host((out, input): (PipeWriter, PipeReader)) -> Arc<Mux> {
    let mux = Mux::for_host(file(out), &[9; 16]).unwrap();
    let (serving, mut input) = (mux.clone(), BufReader::new(input));
    thread::spawn(move || {
        let _ = skip_to_answer(&mut input, &[9; 16]).and_then(|()| serving.serve(input, accept));
        serving.shut_down();
    });
    mux
}

fn echoed(mux: &Mux, bytes: &[u8]) -> Vec<u8> {
    let ((ours, theirs), mut reply) = (UnixStream::pair().unwrap(), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| mux.carry(ECHO, theirs.into()).unwrap());
        scope.spawn(|| (&ours).write_all(bytes).and_then(|()| ours.shutdown(Shutdown::Write)));
        (&ours).read_to_end(&mut reply).unwrap();
    });
    reply
}

#[test]
fn a_stream_that_nobody_reads_holds_up_no_other() {
    let mux = host(sandbox(Vec::new(), &[]));
    let ((mut stalled, theirs), carrier) = (UnixStream::pair().unwrap(), mux.clone());
    thread::spawn(move || carrier.carry(ECHO, theirs.into()));
    thread::spawn(move || stalled.write_all(&vec![1; 8 << 20]));
    thread::scope(|scope| {
        for seed in 0..8 {
            let (mux, mut bytes) = (&mux, vec![0; seed * 150_001]);
            fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
            scope.spawn(move || assert!(echoed(mux, &bytes) == bytes));
        }
    });
}

#[test]
fn a_refusal_is_told_from_a_lost_link() {
    let socket = || UnixStream::pair().unwrap().0.into();
    let mux = host(sandbox(Vec::new(), &[]));
    assert_eq!(mux.carry(1, socket()).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    mux.shut_down();
    assert_eq!(mux.carry(ECHO, socket()).unwrap_err().kind(), ErrorKind::NotConnected);
}

#[test]
fn a_sandbox_that_was_cut_off_at_any_byte_starts_afresh() {
    let open = [2, 0, 0, 0, 2, 0, 2, 0, 7, 0xa5];
    let earlier = [&open[..], &[3, 0, 0, 0, 2, 0x80, 0], b"stale"].concat();
    for cut in 0..=earlier.len() {
        let mux = host(sandbox(earlier[..cut].to_vec(), &earlier[cut..]));
        assert_eq!(echoed(&mux, b"fresh"), b"fresh", "{cut}");
    }
}
