//! The API socket that `vm list` shows.

use serde_json::json;

use crate::common::assert_contains;
use crate::lab::Lab;

scenarios! {
    anywhere: [a_snapshot_through_it_is_refused_and_spoils_no_commit],
    as_root: [],
}

fn a_snapshot_through_it_is_refused_and_spoils_no_commit(lab: &Lab) {
    let mut guest = lab.boot("");
    guest.commit();
    guest.work(1);
    let (state, memory) = (lab.join("state"), lab.join("memory"));
    let snapshot =
        json!({ "snapshot_type": "Diff", "snapshot_path": state, "mem_file_path": memory });
    assert_eq!(lab.api(&guest, "PATCH /vm", json!({ "state": "Paused" })), json!(null));
    let refusal = lab.api(&guest, "PUT /snapshot/create", snapshot);
    assert_contains(&refusal["fault_message"].to_string(), "sbx commit");
    let process = format!("/proc/{}/cwd/", lab.pid(&guest));
    assert_eq!(
        lab.sh(&format!("find {process} -type s")),
        "",
        "Firecracker's own socket has a name"
    );

    // A pause that is its user's lasts through a commit, and through a change of server.
    let saved = guest.commit();
    lab.sbx("serve --stop").ok();
    assert_eq!(lab.api(&guest, "GET /", json!(null))["state"], "Paused");
    lab.restore(&saved, "again", "");
}

mod metadata {
    use super::*;

    scenarios!(only_firecracker: [it_is_there_before_a_restored_guest_runs]);

    fn it_is_there_before_a_restored_guest_runs(lab: &Lab) {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        let mut config = lab.config(64);
        config["network-interfaces"] = json!([{ "iface_id": "eth0", "host_dev_name": "tap" }]);
        config["mmds-config"] = json!({ "network_interfaces": ["eth0"] });
        let (guest, data) =
            (lab.boot_with(&config, "--net eth0=tap{n}"), json!({ "key": "hidden" }));
        lab.api(&guest, "PUT /mmds", data.clone());
        let saved = guest.commit();
        guest.sbx("fork --to ../forks").ok();
        guest.sbx("rollback").ok();
        for vm in ["vm", "forks/1"] {
            assert_eq!(lab.api(&lab.dir(vm), "GET /mmds", json!(null)), data);
        }
        assert!(!lab.machine_record(&saved.id).to_string().contains("hidden"));
    }
}
