//! The API socket that `vm list` shows. Calls take turns with sbx's own work, and none may take a
//! snapshot: that would clear the record of dirty pages, and leave them out of the next commit.

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::sync::Weak;

use rustix::process::Pid;
use sbx_store::history::Workspace;
use sbx_store::{Result, Task};
use serde_json::json;

use super::supervisor::ACTOR;
use super::working_copy::LiveVm;
use crate::error::Error;
use crate::firecracker::http::{self, Reply};
use crate::vms::Vms;

/// Answers one client, until it leaves or the process `pid` has ended.
pub(super) fn serve(
    vms: &Weak<Vms>,
    workspace: &Workspace,
    pid: Pid,
    client: &UnixStream,
) -> io::Result<()> {
    let mut input = BufReader::new(client);
    loop {
        let (line, body) = http::read_message(&mut input)?;
        let Some(vms) = vms.upgrade() else { return Ok(()) };
        let reply = vms.with_vm(&Task::new(ACTOR), workspace, |vm| relay(vm, pid, &line, &body));
        let fault =
            |error: sbx_store::Error| json!({ "fault_message": error.to_string() }).to_string();
        reply
            .unwrap_or_else(|error| Reply { status: 400, body: fault(error).into() })
            .send(client)?;
    }
}

fn relay(vm: &mut LiveVm, pid: Pid, line: &str, body: &[u8]) -> Result<Reply> {
    let (method, path) = admit(line)?;
    let body = str::from_utf8(body).map_err(|error| Error::invalid("request", error))?;
    let run = vm.run.as_mut().filter(|run| run.process.pid() == pid);
    let run =
        run.ok_or_else(|| Error::Unsupported("this socket's Firecracker has ended".into()))?;
    let reply =
        run.api.relay(&format!("{method} /{path}"), Some(body).filter(|it| !it.is_empty()))?;
    if path.starts_with("mmds") && method != "GET" && reply.status == 204 {
        vm.record.settings.metadata = Some(run.api.metadata()?);
        vm.vms.write_record(ACTOR, &vm.workspace, &vm.record)?;
    }
    Ok(reply)
}

/// A request's method and path, in a form that Firecracker cannot read another way.
fn admit(line: &str) -> Result<(&str, &str), Error> {
    let is_plain = |word: &str| {
        word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/_-".contains(&byte))
    };
    let mut words = line.split(' ');
    let (method, target) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let path = match target.strip_prefix("http://") {
        Some(rest) => rest.split_once('/').unwrap_or_default().1,
        None => target,
    };
    let path = path.trim_start_matches('/');
    if !is_plain(method) || !is_plain(path) {
        Err(Error::invalid("request", line))
    } else if path.starts_with("snapshot") {
        Err(Error::Unsupported("sbx takes this VM's snapshots; use `sbx commit`".into()))
    } else {
        Ok((method, path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_snapshot_gets_through() {
        for target in [
            "/snapshot/create",
            "//snapshot/create",
            "snapshot/load",
            "http://x//snapshot/create",
            "/\nPUT",
        ] {
            assert!(admit(&format!("PUT {target} HTTP/1.1")).is_err(), "{target}");
        }
        assert_eq!(admit("PUT http://localhost/mmds HTTP/1.1").unwrap(), ("PUT", "mmds"));
        assert_eq!(admit("GET / HTTP/1.1").unwrap(), ("GET", ""));
    }
}
