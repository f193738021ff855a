//! A remote, and the hosts that use it.

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use crate::common::{Call, Dir, MIB, Server, TestEnv, Workspace, noise, write_at};
use crate::proxy::Proxy;
use crate::seaweed::{self, BUCKET, KEY_ID, SECRET};

pub struct Place {
    scratch: TempDir,
    /// The prefix, and the way to the server.
    bucket: Option<(String, Proxy)>,
    /// For `remote add`.
    options: String,
}

impl Place {
    pub fn directory() -> Self {
        Self { scratch: tempfile::tempdir().unwrap(), bucket: None, options: String::new() }
    }

    pub fn bucket() -> Self {
        let prefix = format!("tests/{:016x}", fastrand::u64(..));
        Self { bucket: Some((prefix, Proxy::start(seaweed::port()))), ..Self::directory() }
    }

    pub fn is_shared(&self) -> bool {
        self.options.contains("--shared")
    }

    pub fn shared(self) -> Self {
        Self { options: format!("{} --shared", self.options), ..self }
    }

    pub fn encrypted(self) -> Self {
        TestEnv::direct().sbx("key new").arg(self.key()).ok();
        Self { options: format!("{} --key {}", self.options, self.key().display()), ..self }
    }

    pub fn key(&self) -> PathBuf {
        self.scratch.path().join("key")
    }

    pub fn proxy(&self) -> &Proxy {
        &self.bucket.as_ref().expect("a directory has no proxy").1
    }

    /// The server's own listing of a bucket, as XML.
    pub fn keys(&self) -> String {
        let (prefix, proxy) = self.bucket.as_ref().unwrap();
        let script = r#"curl -sS --aws-sigv4 aws:amz:us-east-1:s3 -H x-amz-content-sha256:UNSIGNED-PAYLOAD \
            -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" "$0""#;
        let (port, prefix) = (proxy.port, prefix.replace('/', "%2F"));
        let listing = format!("http://127.0.0.1:{port}/{BUCKET}?list-type=2&prefix={prefix}");
        let env = TestEnv::direct();
        keyed(env.call("sh")).args(["-c", script, &listing]).ok()
    }

    pub fn is_plain_directory(&self) -> bool {
        self.bucket.is_none() && self.options.is_empty()
    }

    pub fn path(&self) -> PathBuf {
        assert!(self.bucket.is_none(), "a bucket has no path");
        self.scratch.path().join("remote")
    }

    /// With neither `--shared` nor `--key`.
    pub fn url(&self) -> String {
        match &self.bucket {
            None => format!("file://{}", self.path().display()),
            Some((prefix, proxy)) => {
                format!("s3://{BUCKET}/{prefix} --endpoint http://127.0.0.1:{}", proxy.port)
            }
        }
    }

    /// What follows the name in `remote add`.
    pub fn address(&self) -> String {
        self.url() + &self.options
    }

    /// A host whose repo `ws` has this remote as `origin`.
    pub fn host(&self) -> Host {
        self.host_in(TestEnv::new())
    }

    pub fn host_in(&self, env: TestEnv) -> Host {
        self.host_of(env, "ws")
    }

    pub fn host_of(&self, env: TestEnv, repo: &str) -> Host {
        let ws = env.workspace(repo);
        ws.sbx(&format!("remote add origin {}", self.address())).ok();
        Host { ws, env }
    }

    /// A new host that has pulled `main` and checked it out.
    pub fn cloned(&self) -> Host {
        let host = self.host();
        host.keyed("pull").ok();
        host.sbx("checkout main").ok();
        host
    }
}

/// Derefs to its workspace.
pub struct Host {
    pub ws: Workspace,
    pub env: TestEnv,
}

impl Deref for Host {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.ws
    }
}

impl Host {
    /// `sbx` with the test server's keys.
    pub fn keyed(&self, args: &str) -> Call {
        keyed(self.sbx(args))
    }

    pub fn commit_noise(&self, name: &str, seed: u64, bytes: u64) -> String {
        self.write(name, noise(seed, bytes));
        self.commit(name)
    }

    /// A running server, with the test's keys, that pushes this repo by itself.
    pub fn auto_pushing(&self) -> Server {
        self.sbx("config set auto-push origin").ok();
        Server::start(self.keyed("serve"), self.env.store())
    }

    /// Where the remote's branch is, or nothing.
    pub fn remote_tip(&self, branch: &str) -> String {
        let shown = self.keyed("remote show").json();
        let found = shown["refs"].as_array().unwrap().iter().find(|found| found["name"] == branch);
        found.map_or("", |found| found["id"].as_str().unwrap()).into()
    }

    pub fn tip(&self, rev: &str) -> String {
        self.sbx(&format!("log {rev} -n 1 -q")).line()
    }

    pub fn checked_out(&self, rev: &str) -> Dir {
        let out = self.env.spare();
        self.keyed(&format!("checkout {rev} --to")).arg(out.path()).ok();
        out
    }

    pub fn pack_bytes(&self) -> u64 {
        bytes_under(&self.env.store().join("packs"))
    }

    /// Commits the next state of a small VM to the branch `vm`: a few bytes of many pages change.
    pub fn commit_vm(&self, step: u64) -> Vec<u8> {
        let memory = self.env.join("memory");
        if !memory.exists() {
            fs::write(&memory, noise(77, 2 * MIB)).unwrap();
        }
        (0..200).for_each(|page| {
            write_at(&memory, page * 8192 + step * 16, &noise(step * 1000 + page, 8))
        });
        self.env.write("vmstate", format!("state {step}"));
        self.env.sbx("commit --repo ws --branch vm --memory memory --vmstate vmstate").ok();
        fs::read(memory).unwrap()
    }
}

pub fn keyed(call: Call) -> Call {
    call.env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", SECRET)
}

/// A number in a reply, in which 64-bit ones may be strings.
pub fn number(value: &Value) -> u64 {
    value
        .as_u64()
        .or_else(|| value.as_str()?.parse().ok())
        .unwrap_or_else(|| panic!("{value} is no number"))
}

pub fn sent(call: Call) -> u64 {
    number(&call.json()["traffic"]["sent_bytes"])
}

pub fn received(call: Call) -> u64 {
    number(&call.json()["traffic"]["received_bytes"])
}

/// Sorted.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = paths
        .flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] })
        .collect();
    files.retain(|path| path.is_file());
    files.sort();
    files
}

pub fn bytes_under(dir: &Path) -> u64 {
    files_under(dir).iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

pub fn any_file_holds(dir: &Path, needle: &[u8]) -> bool {
    let holds = |bytes: Vec<u8>| bytes.windows(needle.len()).any(|window| window == needle);
    files_under(dir).iter().filter_map(|path| fs::read(path).ok()).any(holds)
}

pub fn flip_byte(path: &Path, offset: u64) {
    write_at(path, offset, &[!crate::common::read_at(path, offset, 1)[0]]);
}

/// Names, links, modes, an xattr and holes.
pub fn fill(dir: &Dir) {
    dir.write("big", noise(1, MIB));
    dir.sh(r#"
        mkdir -p a/b empty; echo one > a/b/file; ln a/b/file a/twin; ln -s b/file a/link; mkfifo pipe
        long=$(printf 'n%.0s' $(seq 120)); mkdir $long; echo long > $long/$long; ln -s $long/$long far
        echo odd > $'bad\xff name\n'; : > nothing; chmod 4750 big; chmod 1777 empty
        setfattr -n user.note -v 0x000a3dff a/b/file; setfattr -n 'user.a=b%' -v x a
        truncate -s 9M holes; echo middle | dd of=holes bs=1 seek=5000000 conv=notrunc status=none
        touch -d '1960-01-02 03:04:05.25' nothing
    "#);
}
