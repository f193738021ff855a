//! A stand-in for Firecracker that needs no KVM. It speaks the API, maps or faults in its memory,
//! writes Full and Diff files, and answers the guest's commands on its console.
//!
//! It is this test binary, started under a name that begins with [`NAME`]. Whatever follows the
//! name is the release that it claims to be.
#![allow(unsafe_code)]

mod machine;
mod memory;

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Condvar, Mutex};
use std::{env, fs, process, thread};

use serde_json::{Value, json};

use self::machine::Machine;

pub const NAME: &str = "firecracker-double-";

/// Runs before the test harness's `main`, which would reject Firecracker's arguments.
#[used]
// SAFETY: the loader calls each entry of this section once, as a C function.
#[unsafe(link_section = ".init_array")]
static TAKE_OVER: extern "C" fn() = take_over;

extern "C" fn take_over() {
    let args: Vec<String> = env::args_os().map(|a| a.to_string_lossy().into()).collect();
    let program = Path::new(&args[0]).file_name().unwrap().to_str().unwrap();
    if let Some(version) = program.strip_prefix(NAME) {
        run(version, &args);
        process::exit(0);
    }
}

static MACHINE: Mutex<Option<Machine>> = Mutex::new(None);
static RESUMED: Condvar = Condvar::new();

fn run(version: &str, args: &[String]) {
    let value = |flag| args.iter().skip_while(|arg| *arg != flag).nth(1);
    match args[1].as_str() {
        "--version" => return println!("Firecracker v{version}\n"),
        "--snapshot-version" => return println!("v{}", snapshot_format(version)),
        _ => {}
    }
    let listener = UnixListener::bind(value("--api-sock").unwrap()).unwrap();
    if let Some(path) = value("--config-file") {
        let mut config: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        // Firecracker never reports a custom template.
        config["cpu-config"] = Value::Null;
        let machine = Machine::boot(config).unwrap_or_else(|error| die(&error));
        *MACHINE.lock().unwrap() = Some(machine);
    }
    thread::spawn(console);
    thread::scope(|scope| {
        for stream in listener.incoming() {
            scope.spawn(|| serve(stream.unwrap(), version));
        }
    });
}

fn snapshot_format(version: &str) -> &'static str {
    match &version[..4] {
        "1.13" | "1.14" => "8.0.0",
        "1.15" => "9.0.0",
        _ => "10.0.0",
    }
}

fn die(error: &str) -> ! {
    eprintln!("Error: {error}");
    process::exit(1)
}

/// Takes input only while the guest runs, and leaves the rest in the pipe for a later process.
fn console() {
    use rustix::event::{PollFd, PollFlags, poll};
    let stdin = rustix::stdio::stdin();
    loop {
        poll(&mut [PollFd::new(&stdin, PollFlags::IN)], None).unwrap();
        let stopped = |machine: &mut Option<Machine>| !machine.as_ref().is_some_and(|m| m.running);
        let machine = RESUMED.wait_while(MACHINE.lock().unwrap(), stopped);
        let mut bytes = [0; 4096];
        let count = match rustix::io::read(stdin, &mut bytes) {
            Ok(0) => return,
            read => read.unwrap_or(0),
        };
        let mut machine = machine.unwrap();
        for line in str::from_utf8(&bytes[..count]).unwrap().lines() {
            println!("={:x}", machine.as_mut().unwrap().obey(line));
        }
    }
}

fn serve(mut stream: UnixStream, version: &str) -> Option<()> {
    let mut input = BufReader::new(stream.try_clone().ok()?);
    loop {
        let lines = input.by_ref().lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let request = head.first()?.trim_end_matches(" HTTP/1.1");
        let length = head.iter().find_map(|h| h.strip_prefix("Content-Length: "));
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        input.read_exact(&mut body).ok()?;
        let body = serde_json::from_slice(&body).unwrap_or_default();

        let answer = answer(request, &body, version);
        let (status, body) = match &answer {
            Ok(Value::Null) => (204, String::new()),
            Ok(value) => (200, value.to_string()),
            Err(message) => (400, json!({ "fault_message": message }).to_string()),
        };
        let length = match body.len() {
            0 => String::new(),
            length => format!("Content-Length: {length}\r\n"),
        };
        let reply = format!("HTTP/1.1 {status} \r\nConnection: keep-alive\r\n{length}\r\n{body}");
        stream.write_all(reply.as_bytes()).ok()?;
        if let ("PUT /snapshot/load", Err(error)) = (request, answer) {
            die(&error);
        }
    }
}

fn answer(request: &str, body: &Value, version: &str) -> Result<Value, String> {
    let mut slot = MACHINE.lock().unwrap();
    let format = snapshot_format(version);
    match (request, slot.as_mut()) {
        ("GET /", machine) => {
            let state = match machine {
                None => "Not started",
                Some(machine) if machine.running => "Running",
                Some(_) => "Paused",
            };
            return Ok(json!({ "id": "double", "state": state, "vmm_version": version }));
        }
        ("GET /vm/config", Some(machine)) => return Ok(machine.config.clone()),
        ("PATCH /vm", Some(machine)) => machine.set_running(body["state"] == "Resumed", version),
        ("PUT /snapshot/create", Some(machine)) => machine.snapshot(body, format)?,
        ("PUT /snapshot/load", None)
            if format != "10.0.0" && body["vsock_override"].is_object() =>
        {
            return Err("unknown field `vsock_override`".into());
        }
        ("PUT /snapshot/load", None) => *slot = Some(Machine::load(body, format)?),
        _ => return Err(format!("{request} is not allowed now")),
    }
    RESUMED.notify_all();
    Ok(Value::Null)
}
