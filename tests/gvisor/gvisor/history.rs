//! Processes through commits, forks, merges and other stores.

use crate::common::{MIB, TestEnv, assert_contains, assert_lacks, noise, wait_until};
use crate::{add, counting, inside};

#[test]
#[ignore = "needs root and runsc"]
fn processes_and_files_go_back_and_forth_together() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    add(&sandbox, 1);
    let script = "echo one >f; ln f twin; echo f >.sbxignore; echo kept >/tmp/t; sleep 1000 <f >/dev/null 2>&1 &";
    sandbox.exec("", script).ok();
    add(&sandbox, 10);
    inside(&sandbox, "echo two >f");
    assert_contains(&sandbox.sbx("diff").ok(), "-one\n+two\n");

    sandbox.sbx("rollback").ok();
    assert_eq!(
        (add(&sandbox, 0), inside(&sandbox, "cat twin /tmp/t; stat -c %h f")),
        (1, "one\nkept\n2\n".into())
    );
    assert_eq!(sandbox.sbx("cat HEAD:/tmp/t").line(), "kept");
    sandbox.sbx("undo").ok();
    assert_eq!((add(&sandbox, 0), inside(&sandbox, "cat twin")), (11, "two\n".into()));
    sandbox.sbx("rollback --discard").ok();
    assert_eq!((add(&sandbox, 0), inside(&sandbox, "cat f")), (1, "one\n".into()));
    sandbox.sbx("verify").ok();
}

#[test]
#[ignore = "needs root and runsc"]
fn forks_go_their_own_ways_and_are_merged_into_running_processes() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    sandbox.exec("", "seq 9 >f").ok();
    add(&sandbox, 5);
    sandbox.sbx("fork -n 2 --to ../try").ok();
    let [one, two] = ["try/1", "try/2"].map(|name| env.existing_workspace(name));
    assert_eq!([add(&one, 1), add(&two, 2), add(&sandbox, 3)], [6, 7, 8]);
    for script in ["head -c 16 /dev/urandom | md5sum", "hostname", "cat /etc/machine-id"] {
        assert_ne!(inside(&one, script), inside(&two, script), "{script}");
    }
    two.exec("", "sed -i s/1/one/ f; rm /bin/vi").ok();
    sandbox.exec("", "sed -i s/9/nine/ f").ok();
    sandbox.sbx("merge try/2").ok();
    assert_eq!(
        (add(&sandbox, 0), inside(&sandbox, "test ! -e /bin/vi; grep n f")),
        (8, "one\nnine\n".into())
    );
    assert_contains(&sandbox.sbx("blame /work/f").ok(), "nine");
}

#[test]
#[ignore = "needs root and runsc"]
fn streams_lose_nothing_across_commits() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    let bytes = noise(1, 8 * MIB);
    let script = "touch begun; until test -e enough; do dd bs=4k count=16 2>/dev/null; sleep 0.02; done; cat";
    let running = sandbox.exec("-i --no-commit", script).stdin(&bytes).spawn();
    wait_until("it to begin", || sandbox.has("work/begun"));
    (0..3).for_each(|_| drop(sandbox.commit("meanwhile")));
    sandbox.write("work/enough", "");
    assert!(running.wait().expect(0).stdout == bytes);

    env.write("file", &bytes);
    sandbox.sbx("cp ../file :/work/copy").ok();
    sandbox.sbx("cp :/work/copy ../back").ok();
    env.sh("cmp file back");
    assert_contains(&sandbox.exec("-t -u app", "test -t 0; id -u").ok(), "1000");
    sandbox.exec("--timeout 1s", "sleep 1000").fails(124);
}

#[test]
#[ignore = "needs root and runsc"]
fn it_goes_on_in_another_store_and_as_another_kind() {
    let (env, other) = (TestEnv::new(), TestEnv::new());
    let sandbox = counting(&env, "-e WHO=me");
    add(&sandbox, 7);
    sandbox.exec("", "echo gvisor >f").ok();
    sandbox.sbx("remote add far").arg(env.join("remote")).ok();
    sandbox.sbx("push far").ok();
    other.sbx("remote add far --repo box").arg(env.join("remote")).ok();
    other.sh("sbx pull far --repo box; sbx run main --repo box --kind gvisor --to moved");
    assert_eq!(add(&other.existing_workspace("moved"), 0), 7);

    sandbox.sbx("run HEAD --kind container --to ../plain").ok();
    let plain = env.existing_workspace("plain");
    plain.exec("", "echo container >>f").ok();
    plain.sbx("run HEAD --kind gvisor --to ../again").ok();
    assert_eq!(
        inside(&env.existing_workspace("again"), "cat f; echo $WHO"),
        "gvisor\ncontainer\nme\n"
    );
}

#[test]
#[ignore = "needs root and runsc"]
fn a_commit_that_was_pruned_of_its_memory_keeps_its_files() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    sandbox.exec("", "echo 1 >f").ok();
    sandbox.exec("", "echo 2 >f").ok();
    sandbox.sh("sbx prune --keep-last 1 --memory-only; sbx gc --now; sbx verify");
    assert_eq!(
        [sandbox.sbx("ls -q HEAD~1").ok(), sandbox.sbx("cat HEAD~1:/work/f").ok()],
        ["files\n", "1\n"]
    );
    assert_contains(&sandbox.sbx("rollback HEAD~1").run().expect(0).stderr, "no process goes on");
    assert_eq!(inside(&sandbox, "cat f"), "1\n");
    assert_lacks(&inside(&sandbox, "ps"), "sum=0");
}

#[test]
#[ignore = "needs root and runsc"]
fn an_idle_step_and_a_second_sandbox_cost_little() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "");
    sandbox.exec("", "head -c 20000000 /dev/urandom >/dev/shm/ballast").ok();
    for _ in 0..3 {
        inside(&sandbox, "true");
        let stored = sandbox.sbx("commit").json()["stats"]["stored_bytes"].as_u64().unwrap();
        assert!(stored < 100 << 10, "{stored}");
    }
    let second = env.sandbox("second", "--kind gvisor -w /work");
    let memory = |of: &str| env.sbx(&format!("cat --repo {of}:memory/pages.img")).bytes();
    assert!(
        memory("second main")
            == memory(&format!("box {}", sandbox.sbx("log -q").ok().lines().last().unwrap()))
    );
    assert_eq!(second.sbx("log -q").ok().lines().count(), 1);
}

#[test]
#[ignore = "needs root and runsc"]
fn one_whose_processes_cannot_be_saved_still_expires_and_keeps_its_files() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "--expire 10s");
    let repo = sandbox.sbx("status").json()["workspace"]["repo"].as_str().unwrap().to_owned();
    inside(&sandbox, "echo kept >/late; echo x >/f; exec 3</f; rm /f; sleep 999 >/dev/null 2>&1 &");
    wait_until("it to expire", || !sandbox.path().exists());
    let saved = env.sbx("log --saved -q -n 1 --repo").arg(&repo).line();
    assert_eq!(env.sbx(&format!("cat --repo {repo} {saved}:/late")).line(), "kept");
}

#[test]
#[ignore = "needs root and runsc"]
fn one_that_expires_over_its_quota_keeps_its_memory() {
    let env = TestEnv::new();
    let sandbox = counting(&env, "--expire 10s");
    let repo = sandbox.sbx("status").json()["workspace"]["repo"].as_str().unwrap().to_owned();
    env.sbx(&format!("config set --repo {repo} quota 1KiB")).ok();
    add(&sandbox, 1);
    wait_until("it to expire", || !sandbox.path().exists());
    let saved = env.sbx("log --saved -q -n 1 --repo").arg(&repo).line();
    assert_contains(&env.sbx(&format!("ls --repo {repo} {saved}")).ok(), "memory");
}

#[test]
#[ignore = "needs root and runsc"]
fn purge_takes_every_version_of_a_file_by_the_path_that_the_workspace_shows() {
    let env = TestEnv::new();
    let sandbox = env.sandbox("box", "--kind gvisor -w /work");
    sandbox.exec("", "echo one >key").ok();
    sandbox.sbx("fork --to ../try").ok();
    sandbox.exec("", "echo two >key").ok();
    let purged = sandbox.sbx("purge work/key --yes").json();
    assert_eq!(purged["versions"], 2);
    assert_contains(&purged["out_of_reach"].to_string(), "box/work/key is in a workspace");
    assert_lacks(&sandbox.sbx("ls HEAD:/work").ok(), "key");
}
