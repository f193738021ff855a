//! Each VM's own vsock socket, tap device and drives.

use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::common::{assert_contains, exit};
use crate::lab::{Lab, double_of};

scenarios! {
    anywhere: [each_vm_has_its_own_vsock_socket, a_read_only_drive_is_kept_and_refuses_writes],
    as_root: [forks_get_their_own_taps],
}

fn with_vsock(lab: &Lab) -> serde_json::Value {
    let mut config = lab.config(64);
    config["vsock"] = json!({ "guest_cid": 3, "uds_path": lab.join("shared.sock") });
    config
}

fn each_vm_has_its_own_vsock_socket(lab: &Lab) {
    let guest = lab.boot_with(&with_vsock(lab), "");
    let saved = guest.commit();
    guest.sbx("fork -n 1 --to ../forks").ok();
    guest.sbx("rollback").ok();
    lab.mkdir("sockets");
    lab.restore(&saved, "named", "--vsock sockets/mine.sock");

    for socket in ["vm/vsock/v.sock", "forks/1/vsock/v.sock", "sockets/mine.sock"] {
        UnixStream::connect(lab.join(socket)).expect(socket);
    }
    assert!(!lab.has("shared.sock"));
    let taken = lab.sbx("vm start main --repo vm --to other --vsock sockets/mine.sock");
    assert_contains(&taken.fails(exit::USAGE), "in use");
}

#[test]
fn a_release_with_no_vsock_override_still_forks() {
    let lab = Lab::with(double_of("1.15.0"));
    lab.boot_with(&with_vsock(&lab), "").sbx("fork -n 1 --to ../forks").ok();
    UnixStream::connect(lab.join("forks/1/vsock/v.sock")).unwrap();
}

fn a_read_only_drive_is_kept_and_refuses_writes(lab: &Lab) {
    let mut config = lab.config(64);
    config["drives"][0]["is_read_only"] = json!(true);
    let guest = lab.boot_with(&config, "");
    let restored = lab.restore(&guest.commit(), "again", "");
    assert_eq!(restored.ask("W 0 1 1"), u64::MAX);
    restored.assert_intact();
}

mod many {
    use super::*;
    use crate::common::{MIB, noise};

    scenarios!(only_firecracker: [pmem_hotplug_and_a_balloon_are_carried_along]);

    fn pmem_hotplug_and_a_balloon_are_carried_along(lab: &Lab) {
        lab.write("pmem.img", noise(1, 2 * MIB));
        let mut config = lab.config(64);
        config["machine-config"]["vcpu_count"] = json!(2);
        config["pmem"] = json!([{ "id": "pm", "path_on_host": "pmem.img", "root_device": false }]);
        config["balloon"] = json!({ "amount_mib": 0, "deflate_on_oom": true });
        config["memory-hotplug"] = json!({ "total_size_mib": 128 });
        let mut guest = lab.boot_with(&config, "");
        guest.work(1);
        let mut restored = lab.restore(&guest.commit(), "again", "-b again");
        restored.work(2);
        lab.restore(&restored.commit(), "paged", "--memory uffd");

        assert!(restored.sbx("cat HEAD:disks/pm").bytes() == noise(1, 2 * MIB));
        assert_eq!(restored.sbx("cat HEAD:memory").bytes().len(), (64 + 128) << 20);
    }
}

fn forks_get_their_own_taps(lab: &Lab) {
    // Firecracker makes the taps, in a network namespace that ends with the test.
    let holder = lab.call("unshare").args(["--net", "sleep", "600"]).spawn();
    let netns = format!("/proc/{}/ns/net", holder.pid());
    let ours = std::fs::read_link("/proc/self/ns/net").unwrap();
    crate::common::wait_until("the namespace", || std::fs::read_link(&netns).unwrap() != ours);

    let mut config = lab.config(64);
    config["network-interfaces"] = json!([{ "iface_id": "eth0", "host_dev_name": "given" }]);
    let mut guest = lab.boot_with(&config, &format!("--net eth0=tap{{n}} --netns {netns}"));
    guest.work(1);
    let saved = guest.commit();
    guest.sbx("fork -n 2 --to ../forks").ok();
    guest.sbx("rollback").ok();

    for (dir, tap) in [("vm", "tap0"), ("forks/1", "tap1"), ("forks/2", "tap2")] {
        let guest = lab.guest(dir, &saved.model);
        guest.assert_intact();
        assert_eq!(lab.machine_record(&guest.commit().id)["interfaces"][0]["tap"], tap);
        let joined = std::fs::read_link(format!("/proc/{}/ns/net", lab.pid(&guest)));
        assert_eq!(joined.unwrap(), std::fs::read_link(&netns).unwrap());
    }
}
