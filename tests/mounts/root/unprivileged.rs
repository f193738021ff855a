//! Mounts of a plain user. Root is needed to become one, and to give it `/dev/fuse`.

use crate::common::*;
use crate::fixtures::*;

/// Runs `script` as a plain user, in a mount namespace whose `/dev/fuse` has this mode.
fn as_user(env: &TestEnv, device_mode: &str, script: &str) -> String {
    const SET_UP: &str = r#"
        mkdir -p dev; mount -t tmpfs dev dev; mknod -m "$1" dev/fuse c 10 229
        mount --bind dev/fuse /dev/fuse
        exec setpriv --reuid 65534 --regid 65534 --clear-groups bash -euo pipefail -c "$2""#;
    let (root, user) = (TestEnv::direct(), env.call("true").into_command());
    let mut call = root.call("unshare").cwd(env.path());
    for (name, value) in user.get_envs() {
        call = call.env(name.to_str().unwrap(), value.unwrap());
    }
    call.args(["--mount", "bash", "-euc", SET_UP, "-", device_mode])
        .arg(format!("{SERVER}\n{script}"))
        .ok()
}

/// The server must share the namespace.
const SERVER: &str = r#"
    serve() {
        sbx serve 2>> log & server=$!
        until test -S own/sbx.sock; do read -rt 0.01 <> <(:) || kill -0 $server; done
        sbx repo list > /dev/null
    }
    trap 'sbx serve --stop --all -q; wait' EXIT"#;

fn user_env() -> TestEnv {
    let maker = TestEnv::direct();
    maker.sh("mkdir -p src/dir; echo old > src/dir/file; echo gone > src/gone; echo disk > disk
              chown -R 65534:65534 src; sbx commit --repo src --branch main --dir src");
    commit_vm(&maker);
    let env = TestEnv::unprivileged();
    maker.sh(&format!("cp -a store {0}/own; chown -R 65534:65534 {0}/own", env.path().display()));
    env.with_store("own")
}

#[test]
#[ignore = "needs root"]
fn views_lazy_workspaces_and_disks_work_and_outlast_a_kill() {
    let output = as_user(
        &user_env(),
        "666",
        "serve
         { sbx mount main view --repo src
           sbx checkout main --repo src --lazy --to ws
           sbx checkout main --repo vm --lazy --to guest; } > /dev/null
         findmnt -no FSTYPE ws
         echo new >> ws/dir/file; rm ws/gone; mkdir ws/locked; touch ws/locked/f; chmod 555 ws/locked
         printf D | dd of=guest/disks/root conv=notrunc status=none
         exec 3>> ws/dir/file; kill -KILL $server; wait $server || true
         sbx -C ws status > /dev/null; echo newer >&3; exec 3>&-
         sbx serve --stop --all -q; if touch ws/hidden 2> /dev/null; then exit 1; fi
         sbx repo list > /dev/null
         cat view/gone ws/dir/file
         id=$(sbx -C ws commit -q); sbx ls -q $id; sbx cat $id:dir/file
         sbx cat $(sbx -C guest commit -q):disks/root
         sbx -C ws rollback -q HEAD~1 > /dev/null; diff -r ws view
         for dir in view ws guest; do sbx unmount -q $dir; test ! -e $dir; done
         ls own/lazy",
    );
    assert_eq!(output, "fuse\ngone\nold\nnew\nnewer\ndir\nlocked\nold\nnew\nnewer\nDisk\n");
}

#[test]
#[ignore = "needs root"]
fn what_is_missing_is_named() {
    let lazy = "sbx checkout main --repo src --lazy --to ws 2>&1 || test ! -e ws";
    assert_contains(&as_user(&user_env(), "600", &format!("serve; {lazy}")), "/dev/fuse");
    let no_programs = "mkdir few; ln -s $(type -P sbx) few; PATH=$PWD/few serve";
    let output = as_user(&user_env(), "666", &format!("{no_programs}; {lazy}"));
    assert_contains(&output, "fusermount3 is not installed");
}

#[test]
#[ignore = "needs root"]
fn random_calls_act_as_in_a_plain_directory() {
    let env = user_env();
    env.write("twin.py", TWIN);
    for seed in seeds(2) {
        as_user(&env, "666", &format!("/usr/bin/python3 twin.py {seed}"));
    }
}
