use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use sbx_net::{Error, Link};

use crate::common::{MIB, noise, wait_until};
use crate::world::{World, accept_all, echo, exchange, hear, spec};

#[test]
#[ignore = "needs root"]
fn a_port_is_on_loopback_unless_named_and_reaches_any_listener_inside() {
    let world = World::new();
    let sandbox = world.sandbox("net", "-p 8001:1 -p 8002:2 -p 0.0.0.0:8003:1 -p 8004:4");
    accept_all(sandbox.run(|| TcpListener::bind("0.0.0.0:1").unwrap()), echo);
    sandbox.greet("127.0.0.1:2", "from loopback");

    let bytes = noise(1, 3 * MIB);
    assert!(exchange(&TcpStream::connect("127.0.0.1:8001").unwrap(), &bytes) == bytes);
    assert_eq!(hear("127.0.0.1:8002".parse().unwrap()), "from loopback");
    assert!(world.internet.connect("11.0.1.2:8001").is_err());
    assert_eq!(exchange(&world.internet.connect("11.0.1.2:8003").unwrap(), b"far"), b"far");
    assert_eq!(hear("127.0.0.1:8004".parse().unwrap()), "");
}

#[test]
#[ignore = "needs root"]
fn a_fork_gets_a_port_of_its_own_and_keeps_it() {
    let world = World::new();
    let (source, fork) = (world.sandbox("source", "-p 8001:1"), world.empty_sandbox());
    source.greet("0.0.0.0:1", "source");
    fork.greet("0.0.0.0:1", "fork");
    let (network, spec) = (world.network("fork"), spec("-p 8001:1"));
    let taken = network.connect(&spec, fork.pid(), Link::Interface);
    assert!(matches!(taken, Err(Error::PortInUse(_))), "{taken:?}");

    let ports = network.connect(&spec.for_fork(), fork.pid(), Link::Interface).unwrap();
    assert_eq!((hear(spec.publish[0].host), hear(ports[0].host)), ("source".into(), "fork".into()));
    network.close().unwrap();
    assert_eq!(network.connect(&spec.for_fork(), fork.pid(), Link::Interface).unwrap(), ports);
    assert_eq!(hear(ports[0].host), "fork");
}

#[test]
#[ignore = "needs root"]
fn connections_wake_a_suspended_sandbox_once_and_wait_for_it() {
    let world = World::new();
    let (network, sandbox) = (world.network("net"), world.sandbox("net", "-p 8001:1"));
    let script = r#"echo >>"$0/woken"; until [ -e "$0/awake" ]; do sleep 0.01; done"#;
    let wake = ["sh".into(), "-c".into(), script.into(), world.env.path().into()];
    network.hold(&wake).unwrap();
    drop(sandbox);
    wait_until("idleness", || network.status().unwrap().unwrap().idle > Duration::from_millis(50));

    let clients = [(); 5].map(|()| TcpStream::connect("127.0.0.1:8001").unwrap());
    wait_until("the command that wakes it", || world.env.has("woken"));
    assert_eq!(network.status().unwrap().unwrap().idle, Duration::ZERO);
    let resumed = world.empty_sandbox();
    resumed.greet("0.0.0.0:1", "awake");
    network.connect(&spec("-p 8001:1"), resumed.pid(), Link::Interface).unwrap();
    world.env.write("awake", "");
    for mut client in clients {
        let mut words = String::new();
        client.read_to_string(&mut words).unwrap();
        assert_eq!(words, "awake");
    }
    assert_eq!(world.env.read("woken"), "\n");
}
