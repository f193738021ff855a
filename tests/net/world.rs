//! A host and an internet, each a network namespace of the test's own. One cable joins them, and
//! neither has another route, so no packet reaches a real machine.

#![allow(dead_code, reason = "each test binary uses a part")]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sched::{CloneFlags, setns, unshare};
use sbx_net::{Link, Network, RESOLV_CONF, Spec};

use crate::common::{Call, Running, TestEnv, wait_until};

/// Sends back what it gets, over TCP and UDP.
pub const ECHO: u16 = 7;

const HOSTS: &str = "\
11.0.0.1 one.example sub.one.example neighbour.example
11.0.0.2 two.example
11.0.1.2 own.example
192.168.5.5 private.example mixed.example
11.0.0.3 mixed.example
127.0.0.1 localhost loop.example
";

/// The calling thread, and all that it starts, is on the host from then on.
pub struct World {
    pub internet: Namespace,
    /// The addresses at which connections and datagrams arrived, on the internet or the host.
    reached: Arc<Mutex<Vec<SocketAddr>>>,
    pub env: TestEnv,
    /// Root's, with the files that stand in `/etc`.
    _setup: TestEnv,
}

impl World {
    pub fn new() -> Self {
        Self::around(TestEnv::direct)
    }

    pub fn around(env: fn() -> TestEnv) -> Self {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
        let setup = TestEnv::direct();
        setup.write("hosts", HOSTS);
        setup.write("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n");
        setup.sh("mount --make-rprivate /
            for file in hosts nsswitch.conf; do mount --bind $file /etc/$file; done");
        let env = env();
        let internet = Namespace::new(&setup, "true");
        setup.sh(&format!(
            "ip link set lo up
            ip link add wan type veth peer name wan netns {}
            ip addr add 11.0.1.2/24 dev wan; ip link set wan up
            ip route add default via 11.0.1.1
            ip route add local 11.0.2.0/24 dev lo",
            internet.pid()
        ));
        let script = "ip addr add 11.0.1.1/24 dev wan; ip link set wan up
            for ip in 11.0.0.{1,2,3} 192.168.5.5 10.9.9.9 169.254.7.7; do
                ip addr add $ip/32 dev lo
            done";
        internet.run(|| setup.sh(script));
        let world = Self { internet, reached: Arc::default(), env, _setup: setup };
        world.internet.run(|| world.serve(&["11.0.0.1", "192.168.5.5"]));
        world.serve(&["11.0.1.2"]);
        world
    }

    /// Every address has an echo and a web server. Those named have an echo for datagrams too.
    fn serve(&self, udp: &[&str]) {
        for (port, answer) in [(ECHO, echo as fn(TcpStream) -> _), (80, say_host), (443, say_hello)]
        {
            let (listener, reached) = (TcpListener::bind(("0.0.0.0", port)), self.reached.clone());
            accept_all(listener.unwrap(), move |client| {
                reached.lock().unwrap().push(client.local_addr()?);
                answer(client)
            });
        }
        for &address in udp {
            let (socket, reached) =
                (UdpSocket::bind((address, ECHO)).unwrap(), self.reached.clone());
            thread::spawn(move || {
                let mut bytes = [0; 1 << 16];
                while let Ok((length, from)) = socket.recv_from(&mut bytes) {
                    reached.lock().unwrap().push(socket.local_addr().unwrap());
                    socket.send_to(&bytes[..length], from).unwrap();
                }
            });
        }
    }

    /// Since the last call, each once.
    pub fn reached(&self) -> Vec<String> {
        let mut reached = std::mem::take(&mut *self.reached.lock().unwrap());
        reached.sort();
        reached.dedup();
        reached.iter().map(ToString::to_string).collect()
    }

    pub fn network(&self, name: &str) -> Network {
        Network::at(self.env.join(name)).run_by(env!("CARGO_BIN_EXE_sbx"))
    }

    /// A namespace that knows only the gateway's name server, and is not connected yet.
    pub fn empty_sandbox(&self) -> Namespace {
        let etc = self.env.spare();
        etc.write("resolv.conf", RESOLV_CONF);
        etc.write("nsswitch.conf", "passwd: files\nhosts: dns\n");
        let dir = etc.path().display();
        Namespace::new(
            &self.env,
            &format!("for f in {dir}/*; do mount --bind $f /etc/${{f##*/}}; done"),
        )
    }

    /// `options` are those of `sbx run`, as in `--net public -p 80`.
    pub fn sandbox(&self, name: &str, options: &str) -> Namespace {
        let sandbox = self.empty_sandbox();
        self.network(name).connect(&spec(options), sandbox.pid(), Link::Interface).unwrap();
        sandbox
    }

    pub fn curl(&self, sandbox: &Namespace, arguments: &str) -> Call {
        let enter = ["-t", &sandbox.pid().to_string(), "-n", "-m", "curl", "-sS"];
        self.env.call("nsenter").args(enter).args(arguments.split(' '))
    }
}

pub fn spec(options: &str) -> Spec {
    let words = Vec::from_iter(options.split_whitespace());
    let values = |flag: &str| {
        Vec::from_iter(
            words.chunks(2).filter(|pair| pair[0] == flag).map(|pair| pair[1].to_owned()),
        )
    };
    let net = values("--net").pop();
    Spec::parse(net.as_deref(), &values("--allow"), &values("-p")).unwrap()
}

/// A process with a network and mounts of its own. Dropping it kills it.
pub struct Namespace(Running);

impl Namespace {
    fn new(env: &TestEnv, setup: &str) -> Self {
        let script = format!("ip link set lo up; {setup}; exec sleep 1000");
        let process = env.call("unshare").args(["-nm", "bash", "-ec", &script]).spawn();
        let name = format!("/proc/{}/comm", process.pid());
        wait_until("a namespace", || std::fs::read_to_string(&name).unwrap() == "sleep\n");
        Self(process)
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Sockets that `work` makes stay in this network.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let network = File::open(format!("/proc/{}/ns/net", self.pid())).unwrap();
        let inside = || {
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join().unwrap())
    }

    pub fn connect(&self, to: &str) -> io::Result<TcpStream> {
        self.run(|| TcpStream::connect(to.parse::<SocketAddr>().unwrap()))
    }

    /// Gives every client `words`.
    pub fn greet(&self, address: &str, words: &'static str) {
        let listener = self.run(|| TcpListener::bind(address).unwrap());
        accept_all(listener, move |mut client| client.write_all(words.as_bytes()));
    }
}

pub fn accept_all(
    listener: TcpListener,
    answer: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
) {
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let answer = answer.clone();
            thread::spawn(move || answer(client));
        }
    });
}

pub fn echo(client: TcpStream) -> io::Result<()> {
    io::copy(&mut &client, &mut &client).map(drop)
}

fn say_host(mut client: TcpStream) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let host = head.iter().find_map(|line| line.strip_prefix("Host: ")).unwrap_or_default();
    write!(client, "HTTP/1.0 200 OK\r\n\r\n{host}")
}

/// Answers a TLS client with an alert that no other party would send.
fn say_hello(mut client: TcpStream) -> io::Result<()> {
    const ACCESS_DENIED: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];
    if client.read(&mut [0; 1 << 14])? > 0 { client.write_all(&ACCESS_DENIED) } else { Ok(()) }
}

/// Sends all of `bytes`, closes that direction, and returns all that comes back.
pub fn exchange(mut stream: &TcpStream, bytes: &[u8]) -> Vec<u8> {
    thread::scope(|scope| {
        scope.spawn(move || {
            stream.write_all(bytes).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).unwrap();
        reply
    })
}

pub fn hear(address: SocketAddr) -> String {
    io::read_to_string(TcpStream::connect(address).unwrap()).unwrap()
}
