//! One SeaweedFS for all the tests, on loopback, which ends with their process.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::common::tool;

pub const BUCKET: &str = "sbx";
pub const KEY_ID: &str = "SBXTESTKEYID";
/// Another with the same secret and rights.
pub const LATER_KEY_ID: &str = "SBXTESTLATER";
pub const SECRET: &str = "sbx-test-secret-0123456789";

/// Statics are never dropped, so a shell waits for our end of its stdin to close.
const GUARD: &str = r#"dir=$1; shift; "$@" >"$dir/log" 2>&1 </dev/null & read -r _; kill -9 $!; wait; rm -rf "$dir""#;

/// The S3 port.
pub fn port() -> u16 {
    static SERVER: LazyLock<(u16, Child)> = LazyLock::new(start);
    SERVER.0
}

/// Below the range that the kernel hands out, so that no other test's connection takes one meanwhile.
fn free_ports<const N: usize>() -> [u16; N] {
    let mut free = (fastrand::u16(12_000..30_000)..)
        .filter(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
    std::array::from_fn(|_| free.next().unwrap())
}

fn start() -> (u16, Child) {
    let dir = tempfile::Builder::new().prefix("sbx-weed-").tempdir().unwrap().keep();
    let identity = serde_json::json!({"identities": [{
        "name": "tests",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}, {"accessKey": LATER_KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }]});
    fs::write(dir.join("s3.json"), identity.to_string()).unwrap();
    let ports: [u16; 8] = free_ports();
    let names = ["s3", "filer", "master", "volume"]
        .into_iter()
        .flat_map(|name| [format!("-{name}.port"), format!("-{name}.port.grpc")]);
    let guard = Command::new("sh")
        .args(["-c", GUARD, "sh"])
        .arg(&dir)
        .arg(tool("weed"))
        .args(["server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"])
        .args(["-s3.port.iceberg=0", "-dir=.", "-s3.config=s3.json", "-master.raftHashicorp"])
        .args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"])
        .args(["-volume.max=64", "-volume.minFreeSpace=64MiB", "-master.volumeSizeLimitMB=1024"])
        .args(names.zip(ports).map(|(name, port)| format!("{name}={port}")))
        .current_dir(&dir)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", &dir)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let (s3, filer, deadline) = (ports[0], ports[2], Instant::now() + Duration::from_secs(180));
    // A file that is too large to live in the filer's own database proves that a volume is up.
    while !(put(filer, &format!("/buckets/{BUCKET}/ready"), &[1; 8192])
        && TcpStream::connect(("127.0.0.1", s3)).is_ok())
    {
        assert!(
            Instant::now() < deadline,
            "SeaweedFS did not start: {}",
            fs::read_to_string(dir.join("log")).unwrap_or_default()
        );
        std::thread::sleep(Duration::from_millis(200));
    }
    (s3, guard)
}

fn put(port: u16, path: &str, body: &[u8]) -> bool {
    let exchange = || -> std::io::Result<String> {
        let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", port))?, String::new());
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        write!(stream, "PUT {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len())?;
        stream.write_all(body)?;
        stream.read_to_string(&mut reply).map(|_| reply)
    };
    exchange().is_ok_and(|reply| reply.starts_with("HTTP/1.0 20"))
}
