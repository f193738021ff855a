//! What only root can set up: limits on memory, several users, and a network of the test's own.

use nix::sched::{CloneFlags, unshare};

use crate::common::{TestEnv, assert_contains};
use crate::container;

/// Runs `test` in a mount namespace of its own, whose `/dev/fuse` has its usual mode.
pub fn as_a_plain_user(test: fn(&TestEnv)) {
    let in_namespace = move || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        let devices = TestEnv::direct();
        devices.sh("mount --make-rslave /; mkdir dev; mount -t tmpfs dev dev
            mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse; umount dev");
        test(&TestEnv::unprivileged());
    };
    std::thread::spawn(in_namespace).join().unwrap();
}

#[test]
#[ignore = "needs root"]
fn memory_is_limited_and_the_sandbox_survives() {
    let env = TestEnv::new();
    let sandbox = container(&env, "--mem 32M");
    sandbox.exec("", "dd if=/dev/zero of=/dev/null bs=8M count=1").ok();
    sandbox.sbx("exec -- dd if=/dev/zero of=/dev/null bs=200M count=1").fails(137);
    assert_eq!(sandbox.exec("", "echo alive").line(), "alive");
}

#[test]
#[ignore = "needs root"]
fn owners_are_kept_and_the_hosts_kernel_is_read_only() {
    let env = TestEnv::new();
    let sandbox = container(&env, "");
    sandbox.exec("-u app", "touch /etc/mine").fails(1);
    sandbox.exec("-u app", "touch ~/mine").ok();
    sandbox.sbx("fork --to ../try").ok();
    assert_eq!(
        env.existing_workspace("try/1").exec("", "stat -c %u /home/app/mine").line(),
        "1000"
    );
    sandbox.exec("", "grep ' /proc/sys proc ro,' /proc/mounts").ok();
    assert_contains(&sandbox.exec("", "mknod /work/null c 1 3").fails(1), "not permitted");
}

#[test]
#[ignore = "needs root"]
fn a_published_port_is_served_and_wakes_it() {
    let env = TestEnv::direct();
    env.image();
    let script = r#"
        ip link set lo up
        sbx run image.tar --to box --kind container -p 8080:80 >&2; cd box
        sbx exec -- sh -c 'echo served >/work/index.html; httpd -h /work'
        busybox wget -qO- http://127.0.0.1:8080/
        sbx sandbox suspend >&2
        busybox wget -qO- http://127.0.0.1:8080/ || sbx status --json | grep -o running
        sbx sandbox stop >&2
        ss -Hltn"#;
    assert_eq!(
        env.call("unshare").args(["--net", "bash", "-euc", script]).ok(),
        "served\nrunning\n"
    );
}
