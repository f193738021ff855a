//! `sbx run`.

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, disk_usage, exit};
use crate::{container, for_both_users, state};

for_both_users!(it_sees_nothing_of_the_host, the_images_configuration_is_honoured);

fn it_sees_nothing_of_the_host(env: &TestEnv) {
    let sandbox = container(env, "");
    assert_eq!(state(&sandbox), "running");
    assert_eq!(sandbox.sbx("log -q").ok().lines().count(), 1);
    assert_eq!(sandbox.sbx("status").json()["clean"], true);
    let script =
        format!("test ! -e {}; id -u; hostname; pwd; echo $SBX_STORE", env.path().display());
    assert_eq!(sandbox.exec("", &script).ok(), "0\nsandbox\n/\n\n");
    assert_eq!(sandbox.exec("", "grep -c : /proc/net/dev").line(), "1");
    assert_lacks(&sandbox.exec("", "ps").ok(), "serve");
    sandbox.exec("", "mount -t tmpfs none /work").fails(1);
    assert_eq!(sandbox.sbx("diff HEAD~4 HEAD").ok(), "");
}

/// As `docker save` writes it.
fn saved_image(env: &TestEnv, config: &str) {
    env.image();
    env.sh(&format!(
        r#"mkdir saved; cd saved
        layer=$(sha256sum ../image.tar | cut -c-64); arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
        mkdir $layer; cp ../image.tar $layer/layer.tar
        printf '{{"os":"linux","architecture":"%s","config":%s,"rootfs":{{"type":"layers","diff_ids":["sha256:%s"]}}}}' \
            $arch '{config}' $layer >config
        name=$(sha256sum config | cut -c-64).json; mv config $name
        echo "[{{\"Config\":\"$name\",\"Layers\":[\"$layer/layer.tar\"]}}]" >manifest.json
        tar -cf ../saved.tar *"#
    ));
}

fn the_images_configuration_is_honoured(env: &TestEnv) {
    saved_image(env, r#"{"Env":["A=image","B=image"],"User":"app","WorkingDir":"/home/app"}"#);
    env.sbx("run saved.tar --to box --kind container -e B=run -e C=run").ok();
    let (sandbox, script) = (env.existing_workspace("box"), "echo $A $B $C $(id -u) $PWD $HOME");
    assert_eq!(sandbox.exec("", script).line(), "image run run 1000 /home/app /home/app");
    assert_eq!(
        sandbox.exec("-e C=exec -u root -w /etc", script).line(),
        "image run exec 0 /etc /root"
    );
    sandbox.exec("", "echo mine >file").ok();
    sandbox.sbx("fork --to ../try").ok();
    let fork = env.existing_workspace("try/1");
    assert_eq!(fork.exec("", "cat file; echo $B $(id -u)").ok(), "mine\nrun 1000\n");
    assert_contains(&sandbox.exec("-u nobody", "true").fails(125), "no user \"nobody\"");
    assert_contains(&sandbox.exec("-w /absent", "true").fails(125), "no directory");
}

#[test]
fn later_sandboxes_of_an_image_cost_little() {
    let env = TestEnv::new();
    container(&env, "");
    let size = || disk_usage(&env.store().join("packs"));
    let before = size();
    env.sandbox("second", "--kind container").exec("", "true").ok();
    assert!(before > MIB / 2 && size() - before < MIB / 8, "{before}, {}", size());
}

#[test]
fn a_revision_is_an_image_too() {
    let env = TestEnv::new();
    let sandbox = container(&env, "-e A=1");
    sandbox.exec("", "echo old >/work/f").ok();
    sandbox.exec("", "echo new >/work/f").ok();
    sandbox.sbx("run HEAD~1 --to ../older --kind container").ok();
    let older = env.existing_workspace("older");
    assert_eq!(older.exec("", "cat /work/f; echo $A").ok(), "old\n1\n");
    assert_eq!(older.sbx("status").json()["workspace"]["repo"], "box");
    assert_eq!(sandbox.exec("", "cat /work/f").line(), "new");
}

#[test]
fn the_kind_is_never_weaker_than_what_was_asked_for() {
    let env = TestEnv::new();
    env.image();
    let run = || env.sbx("run image.tar --to box").env("SBX_FIRECRACKER", "/absent/firecracker");
    assert_contains(&run().run().stderr, "the kind vm");
    assert!(!env.has("box"));
    env.sbx("config set sandbox-kind container").ok();
    assert_eq!(run().json()["sandbox"]["workspace"]["kind"], "container");
}

#[test]
fn a_missing_program_is_named_by_run_and_by_doctor() {
    let env = TestEnv::direct();
    env.image();
    let without = |args| env.sbx(args).env("PATH", env.join("home/bin"));
    let refusal = without("run image.tar --to box --kind container").fails(exit::FAILED);
    assert_contains(&refusal, "install the package bubblewrap");
    assert_contains(&without("doctor").ok(), "no  bubblewrap");
    assert_contains(&env.sbx("doctor").ok(), "ok  namespaces");
}

#[test]
fn bad_requests_leave_nothing() {
    let env = TestEnv::new();
    env.image();
    env.sh("mkdir full; touch full/mine; echo text >junk.tar");
    for (args, code, words) in [
        ("image.tar --to box --kind jail", exit::USAGE, "the kinds are"),
        ("image.tar --to box --kind container --mem 512", exit::USAGE, "with its unit"),
        ("image.tar --to box --kind container -e NAME", exit::USAGE, "NAME=VALUE"),
        ("image.tar --to box --kind container --net all", exit::USAGE, "public"),
        ("image.tar --to box --kind container --idle soon", exit::USAGE, "soon"),
        ("image.tar --to box --kind container --disk-size 1G", exit::USAGE, "no disk"),
        ("image.tar --to box --kind container --kernel junk.tar", exit::USAGE, "no kernel"),
        ("image.tar --to full --kind container", exit::REFUSED, "not an empty"),
        ("absent.tar --to box --kind container", exit::NOT_FOUND, "absent.tar"),
        ("junk.tar --to box --kind container", exit::FAILED, "archive"),
    ] {
        assert_contains(&env.sbx(&format!("run {args}")).fails(code), words);
        assert!(!env.has("box") && env.has("full/mine"), "{args}");
    }
    assert_eq!(env.sbx("workspace list -q").ok(), "");
}

#[test]
fn it_keeps_to_its_cpus() {
    let env = TestEnv::new();
    let sandbox = container(&env, "--cpus 1");
    assert_eq!(sandbox.exec("", "nproc").line(), "1");
    sandbox.exec("", "taskset ffff true").fails(1);
}
