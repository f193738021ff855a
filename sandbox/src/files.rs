//! Files into and out of a running sandbox.

use std::io::{self, BufWriter, Write};

use sbx_guest::protocol::{Job, MAX_CHUNK_BYTES};
use sbx_guest::{Agent, Input, Output, printable};
use sbx_store::objects::Tree;
use sbx_store::storage::Objects;
use sbx_store::{Result, Task};
use sbx_sync::archive::write_layer;

use crate::from_agent;

/// Changes the sandbox's files as `to` differs from `from`. Other names are left alone.
pub fn apply(
    agent: &Agent,
    objects: &dyn Objects,
    task: &Task,
    from: Option<&Tree>,
    to: &Tree,
) -> Result<()> {
    feed(agent, Job::Apply { path: "/".into() }, |out| write_layer(objects, task, from, to, out))
}

/// Runs a job of the agent's own on what `write` gives it.
pub fn feed(
    agent: &Agent,
    job: Job,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let (process, output) = agent.start(job, false).map_err(from_agent)?;
    let mut feeder = Feeder { input: process.input(0), is_open: true, failure: None };
    let mut buffered = BufWriter::with_capacity(MAX_CHUNK_BYTES, &mut feeder);
    let written = write(&mut buffered);
    drop(buffered);
    let fed = match feeder.failure {
        Some(failure) => Err(from_agent(failure)),
        None => feeder.input.send(b"", true).map_err(from_agent),
    };
    // A job that stopped reading knows why.
    let ended = fed.and_then(|_| if feeder.is_open { written } else { Ok(()) });
    ended.and_then(|()| drain(output, |_| Ok(()))).inspect_err(|_| process.abandon())
}

/// Hands a job's stdout to `each`. If the job fails, its stderr is the error.
pub fn drain(mut output: Output, mut each: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
    let mut message = String::new();
    loop {
        let (chunks, exit) = output.read().map_err(from_agent)?;
        for chunk in chunks {
            match chunk.is_stderr {
                true => message = printable(&(message + &String::from_utf8_lossy(&chunk.data.0))),
                false => each(chunk.data.0)?,
            }
        }
        match exit {
            Some(exit) if exit.code == 0 => return Ok(()),
            Some(_) => return Err(from_agent(sbx_guest::Error::Failed { errno: 0, message })),
            None => {}
        }
    }
}

struct Feeder {
    input: Input,
    is_open: bool,
    failure: Option<sbx_guest::Error>,
}

impl Write for Feeder {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.is_open {
            let sent = self.input.send(data, false);
            self.is_open = sent.map_err(|failure| self.failure = Some(failure)) == Ok(true);
        }
        if self.is_open { Ok(data.len()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
