//! About the server and its running calls.

use std::thread;
use std::time::{Duration, Instant};

use sbx_proto::{InfoReply, InfoRequest, Progress, WatchProgressRequest};

use crate::call::Call;
use crate::client::PROGRESS_INTERVAL;
use crate::rpc::Sink;
use crate::service::{RunningCall, Service};
use crate::{Error, Result, VERSION};

/// How long to wait for a call that has not started yet.
const START_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn info(service: &Service, call: &Call, _: InfoRequest) -> Result<InfoReply> {
    let owner = call.token_name().is_none();
    let addresses = service.addresses.get().filter(|_| owner).cloned().unwrap_or_default();
    Ok(InfoReply {
        tcp_addresses: addresses.grpc,
        metrics_address: addresses.metrics.unwrap_or_default(),
        version: VERSION.to_owned(),
        pid: if owner { std::process::id() } else { 0 },
        actor: call.task.actor().to_owned(),
    })
}

pub(super) fn watch_progress(
    service: &Service,
    call: &Call,
    request: WatchProgressRequest,
    sink: Sink<Progress>,
) -> Result<()> {
    if request.call_id.is_empty() {
        return Err(Error::invalid("call_id is empty"));
    }
    let is_it = |other: &RunningCall| {
        other.id == request.call_id && other.call.token_name() == call.token_name()
    };
    let started = Instant::now();
    let mut last = None;
    loop {
        call.task.check()?;
        match service.calls(is_it).first().map(Call::progress) {
            Some(progress) if last.as_ref() != Some(&progress) => {
                sink(last.insert(progress).clone())?
            }
            None if last.is_some() || started.elapsed() > START_TIMEOUT => return Ok(()),
            _ => {}
        }
        thread::sleep(if last.is_some() { PROGRESS_INTERVAL } else { PROGRESS_INTERVAL / 10 });
    }
}
