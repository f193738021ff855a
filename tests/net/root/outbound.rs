use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use sbx_net::{Link, SANDBOX_MAC_TEXT, TAP, inside};

use crate::common::{MIB, assert_contains, noise, wait_until};
use crate::world::{ECHO, Namespace, World, exchange, spec};

const CURL_NO_SUCH_HOST: i32 = 6;

#[track_caller]
fn assert_refused(sandbox: &Namespace, to: &str) {
    assert_eq!(sandbox.connect(to).expect_err(to).kind(), ErrorKind::ConnectionRefused, "{to}");
}

#[test]
#[ignore = "needs root"]
fn sandboxes_with_one_address_move_data_at_once() {
    let world = World::new();
    let sandboxes = ["a", "b", "c"].map(|name| world.sandbox(name, "--net public"));
    thread::scope(|scope| {
        for (seed, sandbox) in sandboxes.iter().cycle().take(12).enumerate() {
            scope.spawn(move || {
                let bytes = noise(seed as u64, seed as u64 * MIB / 4);
                let stream = sandbox.connect("11.0.0.1:7").unwrap();
                assert!(exchange(&stream, &bytes) == bytes);
            });
        }
    });
    assert_eq!(world.curl(&sandboxes[0], "http://two.example/").ok(), "two.example");
    assert_refused(&sandboxes[0], "11.0.0.1:9");
}

#[test]
#[ignore = "needs root"]
fn the_host_and_private_addresses_are_out_of_reach() {
    let world = World::new();
    let sandbox = world.sandbox("net", "--net public");
    world.env.sh("ip addr add 11.0.1.3/24 dev wan");
    let own = ["11.0.1.2", "11.0.1.3", "11.0.2.9"];
    let closed = [&own[..], &["192.168.5.5", "10.9.9.9", "169.254.7.7"]].concat();
    for &address in &closed {
        assert_eq!(exchange(&TcpStream::connect((address, ECHO)).unwrap(), b"host"), b"host");
    }
    assert_eq!(world.reached().len(), closed.len());

    let datagrams = sandbox.run(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    for address in closed.into_iter().chain(["10.0.2.2"]) {
        assert_refused(&sandbox, &format!("{address}:7"));
        datagrams.send_to(b"closed", (address, ECHO)).unwrap();
    }
    for name in ["own", "private", "loop", "missing"] {
        world.curl(&sandbox, &format!("http://{name}.example/")).fails(CURL_NO_SUCH_HOST);
    }
    assert_eq!(world.curl(&sandbox, "http://mixed.example/").ok(), "mixed.example");
    let (sent, mut reply) = (noise(1, 9000), [0; 10_000]);
    datagrams.send_to(&sent, ("11.0.0.1", ECHO)).unwrap();
    datagrams.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let length = datagrams.recv(&mut reply).unwrap();
    assert!(reply[..length] == sent);
    assert_eq!(world.reached(), ["11.0.0.1:7", "11.0.0.3:80"]);
}

#[test]
#[ignore = "needs root"]
fn a_published_port_gives_no_way_out() {
    let world = World::new();
    let sandbox = world.sandbox("net", "-p 80");
    assert_refused(&sandbox, "11.0.0.1:7");
    world.curl(&sandbox, "http://one.example/").fails(CURL_NO_SUCH_HOST);
}

#[test]
#[ignore = "needs root"]
fn allow_keeps_out_other_hosts_even_at_the_same_address() {
    let world = World::new();
    let rules = "--allow one.example --allow *.one.example:80 --allow private.example";
    let sandbox = world.sandbox("net", rules);
    // As a restored process would, with an address that this gateway has not given out.
    assert_eq!(exchange(&sandbox.connect("11.0.0.1:7").unwrap(), b"known"), b"known");
    for name in ["one.example", "sub.one.example"] {
        assert_eq!(world.curl(&sandbox, &format!("http://{name}/")).ok(), name);
    }
    for name in ["two", "neighbour", "private"] {
        world.curl(&sandbox, &format!("http://{name}.example/")).fails(CURL_NO_SUCH_HOST);
    }
    assert_refused(&sandbox, "11.0.0.2:80");
    assert_contains(&world.curl(&sandbox, "https://one.example/").run().stderr, "access denied");
    for (scheme, name, port) in
        [("http", "neighbour", 80), ("https", "neighbour", 443), ("https", "sub.one", 443)]
    {
        let pinned = format!("--resolve {name}.example:{port}:11.0.0.1 {scheme}://{name}.example/");
        assert_contains(&world.curl(&sandbox, &pinned).run().stderr, "reset");
    }
}

#[test]
#[ignore = "needs root"]
fn a_reset_is_not_passed_on_as_a_clean_end() {
    let world = World::new();
    let sandbox = world.sandbox("net", "--net public");
    let listener = world.internet.run(|| TcpListener::bind("11.0.0.1:99").unwrap());
    for inside_resets in [false, true] {
        let (inside, outside) = (sandbox.connect("11.0.0.1:99"), listener.accept().unwrap().0);
        let mut ends = [inside.unwrap(), outside];
        ends.rotate_left(inside_resets.into());
        let [mut stays, leaves] = ends;
        // Closing with bytes unread sends a reset.
        stays.write_all(b"unread").unwrap();
        leaves.peek(&mut [0]).unwrap();
        drop(leaves);
        assert_eq!(stays.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    }
}

#[test]
#[ignore = "needs root"]
fn ended_connections_do_not_count_towards_the_limit() {
    let world = World::new();
    let sandbox = world.sandbox("net", "--net public");
    sandbox.run(|| {
        for _ in 0..1200 {
            assert_eq!(exchange(&TcpStream::connect("11.0.0.1:7").unwrap(), b"x"), b"x");
        }
    });
}

/// socat stands where a VMM does, between the device and a guest's card.
#[test]
#[ignore = "needs root"]
fn a_guest_behind_a_tap_has_the_same_network() {
    let world = World::new();
    let (vmm, guest) = (world.empty_sandbox(), world.empty_sandbox());
    // The kernel's own greetings would reach the card while it is down, and that ends socat.
    let _ = vmm.run(|| std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1"));
    world.network("net").connect(&spec("--net public"), vmm.pid(), Link::Tap).unwrap();
    let device = |name| format!("TUN,tun-name={name},tun-type=tap,iff-no-pi,iff-up");
    let socat = world.env.call("socat").args(["-d", "-d", "-lf", "socat.log", "-b", "65536"]);
    let socat = socat.args([device(TAP), device("eth0")]);
    world.env.write("socat.log", "");
    let _socat = vmm.run(|| socat.spawn());
    let hand_over = format!("link set eth0 address {SANDBOX_MAC_TEXT} netns {}", guest.pid());
    let ip = |arguments: &str| vmm.run(|| world.env.call("ip").args(arguments.split(' ')).run());
    // It gives up if the card leaves while it still sets it up.
    wait_until("the card", || world.env.read("socat.log").contains("data transfer loop"));
    ip(&hand_over).expect(0);
    guest.run(inside::configure).unwrap();

    let bytes = noise(1, 3 * MIB);
    assert!(exchange(&guest.connect("11.0.0.1:7").unwrap(), &bytes) == bytes);
    assert_eq!(world.curl(&guest, "http://one.example/").ok(), "one.example");
    assert_refused(&guest, "192.168.5.5:7");
}
