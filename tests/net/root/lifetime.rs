use std::fs;
use std::io::Read;
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, Signal, kill_process};
use sbx_net::Link;

use crate::common::{assert_contains, wait_until};
use crate::world::{World, exchange, spec};

/// The processes that this test's `connect` started for the directory `name`.
fn gateways(world: &World, name: &str) -> Vec<Pid> {
    let ending = format!("gateway\0--store\0/\0{}\0", world.env.join(name).display());
    let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
        fs::read_to_string(entry.path().join("cmdline")).ok().filter(|it| it.ends_with(&ending))?;
        Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)
    });
    pids.collect()
}

#[test]
#[ignore = "needs root"]
fn a_crash_leaves_nothing_on_the_host() {
    let world = World::new();
    let host = || world.env.sh("ls /proc/sys/net/ipv4/conf; ip -4 route show table all; ss -Hltn");
    let before = host().replace(" linkdown", "");
    let name = "long/".repeat(40);
    let sandbox = world.sandbox(&name, "--net public -p 8001:7");
    assert_eq!(gateways(&world, &name).len(), 1);
    let listener = sandbox.run(|| TcpListener::bind("0.0.0.0:7").unwrap());
    let mut client = TcpStream::connect("127.0.0.1:8001").unwrap();
    let _accepted = listener.accept().unwrap();
    drop(sandbox);
    assert_eq!(client.read(&mut [0]).unwrap_or(0), 0);
    wait_until("the gateway's end", || gateways(&world, &name).is_empty());
    assert_eq!(host(), before);
    assert!(world.network(&name).status().unwrap().is_none());
}

#[test]
#[ignore = "needs root"]
fn held_ports_go_with_the_directory() {
    let world = World::new();
    let sandbox = world.sandbox("net", "-p 8001:7");
    world.network("net").hold(&[]).unwrap();
    drop(sandbox);
    fs::remove_dir_all(world.env.join("net")).unwrap();
    wait_until("the gateway's end", || gateways(&world, "net").is_empty());
}

#[test]
#[ignore = "needs root"]
fn a_gateway_that_ended_or_was_killed_is_replaced() {
    let world = World::new();
    for round in 0..10 {
        let sandbox = world.sandbox("net", "--net public -p 8001:7");
        if round == 9 {
            let gateway = *gateways(&world, "net").last().unwrap();
            kill_process(gateway, Signal::KILL).unwrap();
            wait_until("its end", || fs::metadata(format!("/proc/{gateway}")).is_err());
            let spec = spec("--net public");
            world.network("net").connect(&spec, sandbox.pid(), Link::Interface).unwrap();
        }
        assert_eq!(exchange(&sandbox.connect("11.0.0.1:7").unwrap(), b"x"), b"x");
    }
}

#[test]
#[ignore = "needs root"]
fn the_hosts_own_namespace_is_never_changed() {
    let world = World::new();
    let beside = world.env.call("sleep").arg("1000").spawn();
    let result = world.network("net").connect(&spec("--net public"), beside.pid(), Link::Interface);
    assert_contains(&result.unwrap_err().to_string(), "it is the host's");
    wait_until("the gateway's end", || gateways(&world, "net").is_empty());
}
