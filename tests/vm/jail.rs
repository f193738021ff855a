//! Under the jailer, which ships with Firecracker.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::common::{mounts_under, wait_until};
use crate::lab::{Foreign, Lab, has_ended};

scenarios!(only_firecracker: [jailed_vms_fork_and_roll_back, a_jailed_foreign_vm_is_captured]);

const UID: u32 = 54321;

fn jailer(lab: &Lab) -> String {
    lab.firecracker.with_file_name("jailer").display().to_string()
}

fn jailed_vms_fork_and_roll_back(lab: &Lab) {
    let jail = format!("--jailer {} --uid {UID} --gid {UID}", jailer(lab));
    let mut config = lab.config(64);
    config["vsock"] = json!({ "guest_cid": 3, "uds_path": "v.sock" });
    let mut guest = lab.boot_with(&config, &jail);
    guest.work(1);
    let saved = guest.commit();
    guest.sbx("fork -n 1 --to ../forks").ok();
    let mut fork = lab.guest("forks/1", &saved.model);
    fork.work(2);
    guest.work(3);
    guest.sbx("rollback").ok();
    guest.assert_back_at(&saved);
    let flags = format!("{jail} --uid-per-vm --memory uffd --copy-disks");
    for (number, dir) in [(0, "paged"), (1, "next")] {
        let mut own = lab.restore(&fork.commit(), dir, &flags);
        own.work(4);
        assert_eq!(fs::metadata(format!("/proc/{}", lab.pid(&own))).unwrap().uid(), UID + number);
    }

    let process = lab.pid(&fork);
    assert_eq!(fs::metadata(format!("/proc/{process}")).unwrap().uid(), UID);
    assert!(!fs::exists(format!("/proc/{process}/root/etc")).unwrap());
    assert_eq!(mounts_under(&lab.store().join("vms/runs")).len(), 0);
    let id = |guest| lab.api(guest, "GET /", json!(null))["id"].clone();
    assert_ne!(id(&guest), id(&fork), "the jailer names cgroups by id");

    rustix::process::kill_process(lab.holder(), rustix::process::Signal::KILL).unwrap();
    wait_until("the jailed VM to end with the holder", || has_ended(process));
}

fn a_jailed_foreign_vm_is_captured(lab: &Lab) {
    let name = lab.firecracker.file_name().unwrap().to_str().unwrap();
    let root = format!("{name}/one/root");
    let mut config = lab.config(64);
    config["boot-source"]["kernel_image_path"] = json!("/guest");
    config["drives"][0]["path_on_host"] = json!("/disk.img");
    lab.write(format!("jail/{root}/vm.json"), config.to_string());
    lab.sh(&format!("cp guest disk.img jail/{root}; cd jail/{root}; touch log; chown {UID} *"));

    // The binds let a Firecracker that was not linked statically find its libraries.
    let script = format!(
        "for dir in usr lib lib64; do mkdir {root}/$dir; mount --bind -o ro /$dir {root}/$dir; done
         exec {} --id one --exec-file {} --uid {UID} --gid {UID} --chroot-base-dir . \
         -- --api-sock api.sock --config-file vm.json --log-path log",
        jailer(lab),
        lab.firecracker.display()
    );
    let call = lab.dir("jail").call("unshare").args(["--mount", "sh", "-ec", &script]);
    let mut vm = Foreign::spawn(call.into_command(), lab.dir("jail"), &format!("{root}/api.sock"));
    vm.guest.work(1);
    vm.commit("--diff");
    vm.guest.work(2);
    lab.restore(&vm.commit("--diff"), "restored", "");
    assert!(!lab.sh(&format!("ls -A jail/{root}")).contains("sbx"));
}
