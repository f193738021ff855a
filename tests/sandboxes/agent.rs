//! The agent's protocol: the real agent behind connections that break, and agents that misbehave.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use sbx_guest::protocol::{Chunk, Command, Exit, Job, MAX_CHUNK_BYTES, Reply, Request};
use sbx_guest::{Agent, Error, Output, wire};

use crate::common::{MIB, Running, TestEnv, noise, wait_until};

/// The agent as a plain process, whose commands run in the test's directory.
fn start(env: &TestEnv) -> Running {
    env.call("sh").args(["-c", "cat >agent; chmod +x agent"]).stdin(sbx_guest::PROGRAM).ok();
    let agent = env.call(env.join("agent")).arg("unix:socket").spawn();
    wait_until("the agent to listen", || UnixStream::connect(env.join("socket")).is_ok());
    agent
}

fn script(env: &TestEnv, script: &str) -> Job {
    let (words, dir) = (["sh", "-ec", script].map(Into::into).into(), env.path().to_str().unwrap());
    Job::Run { command: Command { words, dir: dir.into(), stdin: true, ..Command::default() } }
}

fn read_all(mut output: Output) -> (Vec<u8>, u8) {
    let mut all = Vec::new();
    loop {
        let (chunks, exit) = output.read().unwrap();
        all.extend(chunks.into_iter().flat_map(|chunk| chunk.data.0));
        if let Some(exit) = exit {
            return (all, exit.code);
        }
    }
}

/// Each connection is cut after a seeded number of bytes, as a snapshot would cut it.
fn breaking(env: &TestEnv, dials: Arc<AtomicU64>) -> Agent {
    let socket = env.join("socket");
    Agent::new(move || {
        let mut random = fastrand::Rng::with_seed(dials.fetch_add(1, Relaxed));
        let ((ours, near), far) = (UnixStream::pair()?, UnixStream::connect(&socket)?);
        for (from, mut to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
            let most = *random.choice(&[8, 100, 600_000, 600_000]).unwrap();
            let bytes = random.u64(..most);
            thread::spawn(move || {
                let _ = std::io::copy(&mut (&from).take(bytes), &mut to);
                [from, to].iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
            });
        }
        Ok(ours)
    })
}

#[test]
fn no_byte_is_lost_or_repeated_when_connections_break() {
    let (env, dials) = (TestEnv::direct(), Arc::default());
    let (_agent, data) = (start(&env), noise(3, 4 * MIB));
    let agent = breaking(&env, Arc::clone(&dials));
    let (process, output) = agent.start(script(&env, "echo >>starts; cat; exit 5"), false).unwrap();
    thread::scope(|threads| {
        threads.spawn(|| process.input(0).send(&data, true).unwrap());
        let (echoed, code) = read_all(output);
        assert!(echoed == data);
        assert_eq!(code, 5);
    });
    for _ in 0..20 {
        read_all(agent.start(script(&env, "echo >>starts"), false).unwrap().1);
    }
    assert_eq!(env.read("starts").len(), 21);
    assert!(dials.load(Relaxed) > 50);
}

#[test]
fn a_start_and_a_last_read_can_be_repeated() {
    let env = TestEnv::direct();
    let (_running, agent) = (start(&env), Agent::unix(env.join("socket")));
    for _ in 0..2 {
        let job = script(&env, "echo >>starts; exit 3");
        assert_eq!(read_all(agent.start_as(7, job, false).unwrap().1).1, 3);
    }
    assert_eq!(env.read("starts"), "\n");
}

#[test]
fn a_restore_forgets_all_but_detached_commands() {
    let env = TestEnv::direct();
    let (running, agent) = (start(&env), Agent::unix(env.join("socket")));
    let (_, mut attached) = agent.start(script(&env, "cat"), false).unwrap();
    let (detached, _) = agent.start(script(&env, "seq 200000; touch done"), true).unwrap();
    agent.restored().unwrap();
    assert!(matches!(attached.read(), Err(Error::Lost)));
    wait_until("it to end with no reader", || env.has("done"));
    let (tail, code) = read_all(detached.output(0));
    assert!(code == 0 && tail.ends_with(b"\n200000\n") && tail.len() < 2 * MAX_CHUNK_BYTES);
    running.kill();
    assert!(matches!(agent.restored(), Err(Error::Gone)));
}

#[test]
fn the_agent_refuses_nonsense_and_goes_on() {
    let env = TestEnv::direct();
    let (_running, agent) = (start(&env), Agent::unix(env.join("socket")));
    let mut stream = UnixStream::connect(env.join("socket")).unwrap();
    stream.write_all(&[1, 0, 0, 0, 200]).unwrap();
    assert!(matches!(wire::receive(&mut stream), Ok(Reply::Failed { .. })));
    assert!(agent.process(1).signal(9).is_err());
    assert_eq!(read_all(agent.start(script(&env, "echo on"), false).unwrap().1).0, b"on\n");
}

/// One that answers every request with these bytes.
fn answering(answer: Vec<u8>) -> Agent {
    let agent = Agent::new(move || {
        let ((ours, mut theirs), answer) = (UnixStream::pair()?, answer.clone());
        thread::spawn(move || {
            while wire::receive::<Request>(&mut theirs).is_ok() && theirs.write_all(&answer).is_ok()
            {
            }
        });
        Ok(ours)
    });
    agent.with_patience(Duration::from_secs(60))
}

fn framed(reply: &Reply) -> Vec<u8> {
    let mut frame = Vec::new();
    wire::send(&mut frame, reply).map(|()| frame).unwrap()
}

#[test]
fn the_host_trusts_nothing_that_an_agent_sends() {
    let read = |agent: Agent| agent.process(1).output(10).read();
    let output = |from, bytes: usize, count| {
        let chunks = vec![Chunk { is_stderr: false, data: (&vec![0; bytes]).into() }; count];
        let exit = Some(Exit { code: 0, timed_out: false });
        framed(&Reply::Output { from, chunks, exit, is_detached: false })
    };
    assert_eq!(read(answering(output(10, 5, 1))).unwrap().0.len(), 1);
    let too_much = [output(10, MAX_CHUNK_BYTES + 1, 1), output(10, 0, 1000), vec![255; 4]];
    for answer in too_much.into_iter().chain([framed(&Reply::Done), vec![1, 0, 0, 0, 200]]) {
        assert!(matches!(read(answering(answer)), Err(Error::Malformed)));
    }
    for from in [9, 11] {
        assert!(matches!(read(answering(output(from, 5, 1))), Err(Error::Lost)));
    }
    let message = "\x1b[2J".repeat(10_000);
    let said =
        read(answering(framed(&Reply::Failed { errno: 0, message }))).unwrap_err().to_string();
    assert!(!said.contains('\x1b') && said.len() < 2000);
    let silent = answering(vec![9]).with_patience(Duration::from_millis(300));
    assert!(matches!(read(silent), Err(Error::Silent(_))));
}

#[test]
fn a_damaged_frame_is_refused_or_decoded_whole() {
    let chunks = vec![Chunk { is_stderr: true, data: "text".into() }; 3];
    let good = framed(&Reply::Output { from: 7, chunks, exit: None, is_detached: true });
    let (mut random, mut refused) = (fastrand::Rng::with_seed(4), 0);
    for _ in 0..2000 {
        let mut frame = good.clone();
        frame[random.usize(4..good.len())] = random.u8(..);
        match wire::receive::<Reply>(&mut frame.as_slice()) {
            Ok(reply) => assert_eq!(framed(&reply).len(), frame.len()),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 100);
}
