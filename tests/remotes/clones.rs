//! `clone`.

use crate::common::{TestEnv, assert_contains, exit};
use crate::place::{Place, fill};

#[test]
fn one_command_gives_a_workspace_that_can_push() {
    let (place, env) = (Place::directory(), TestEnv::new());
    let a = place.host();
    assert_contains(&env.sbx("clone").arg(place.path()).fails(exit::NOT_FOUND), "has no branch");
    fill(&a);
    a.sh("sbx commit; sbx branch side; sbx push --all");
    env.write("taken/file", "mine");
    env.sbx("clone").arg(place.path()).arg("taken").fails(exit::REFUSED);
    env.sbx("clone --branch absent").arg(place.path()).fails(exit::NOT_FOUND);
    assert_eq!(env.sbx("repo list -q").ok(), "");

    assert_eq!(env.sbx("clone -q").arg(place.path()).line(), a.tip("main"));
    let ws = env.existing_workspace("remote");
    ws.snapshot().assert_eq(&a.snapshot());
    assert_eq!(ws.sbx("branch -q").ok(), "main\nside\n");
    ws.sh("echo more > more; sbx commit; sbx push");
    assert_eq!(a.sbx("pull -q").line(), ws.sbx("log -n 1 -q").line());

    let cloned = env.sbx("clone --repo second --branch side").arg(place.path()).arg("two").json();
    assert_eq!([&cloned["workspace"]["repo"], &cloned["workspace"]["branch"]], ["second", "side"]);
    env.workspace("other");
    assert_contains(
        &env.sbx("clone --repo other").arg(place.path()).arg("three").fails(exit::REFUSED),
        "--repo",
    );
}

#[test]
fn a_shared_and_encrypted_remote_is_recognised() {
    let (place, env) = (Place::directory().shared().encrypted(), TestEnv::new());
    let clone =
        |args: &str| env.sbx(&format!("clone {} {args} --key", place.url())).arg(place.key());
    let push = |repo: &str| {
        place
            .host_of(TestEnv::direct(), repo)
            .sh(&format!("echo {repo} > name; sbx commit; sbx push"))
    };
    push("one");
    assert_contains(&env.sbx("clone").arg(place.url()).fails(exit::FAILED), "--key");
    clone("").ok();
    push("two");
    assert_contains(&clone("").fails(exit::USAGE), r#"["one", "two"]"#);
    clone("--repo three").fails(exit::NOT_FOUND);
    clone("dir --repo two").ok();
    assert_eq!([env.read("one/name"), env.read("dir/name")], ["one\n", "two\n"]);
    assert_eq!(env.sbx("repo list -q").ok(), "one\ntwo\n");
}

mod root {
    use super::*;
    use crate::common::{MIB, disk_usage, noise};

    #[test]
    #[ignore = "needs root, for FUSE"]
    fn a_lazy_clone_is_usable_before_its_data_has_come() {
        let (place, env) = (Place::directory().encrypted(), TestEnv::new());
        let a = place.host();
        a.write("small", "text");
        a.commit_noise("big", 1, 8 * MIB);
        a.sbx("push").ok();
        env.sbx(&format!("clone {} dir --lazy", place.address())).ok();
        assert_eq!(env.read("dir/small"), "text");
        assert!(disk_usage(&env.store().join("remotes")) < 2 * MIB);
        assert!(std::fs::read(env.join("dir/big")).unwrap() == noise(1, 8 * MIB));
    }

    #[test]
    #[ignore = "needs root, for FUSE"]
    fn a_sandbox_runs_if_the_host_allows_its_kind() {
        let (place, first, second) = (Place::directory(), TestEnv::new(), TestEnv::new());
        let sandbox = first.sandbox("box", "--kind container -w /work");
        sandbox.exec("", "echo first >f").ok();
        sandbox.sh(&format!("sbx remote add origin {}; sbx push", place.address()));
        let clone =
            |options: &str| second.sbx(&format!("clone {} twin --lazy {options}", place.url()));
        assert_contains(&clone("").fails(exit::REFUSED), "--kind container");
        assert_contains(&clone("--kind container").ok(), "Started");
        let twin = second.existing_workspace("twin");
        twin.exec("", "cat f f >g").ok();
        twin.sbx("push").ok();
        sandbox.sbx("pull").ok();
        assert_eq!(sandbox.sbx("cat main:/work/g").ok(), "first\nfirst\n");
    }
}
