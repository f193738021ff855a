//! `checkout --lazy` and `fork --lazy`.

use std::fs;
use std::io::Write;

use crate::common::*;
use crate::fixtures::*;

#[test]
#[ignore = "needs root"]
fn python_git_and_gcc_run_in_a_fork_whose_commit_is_what_the_kernel_shows() {
    run_programs(TestEnv::new());
    run_programs(TestEnv::with_fuse_overlay());
}

fn run_programs(env: TestEnv) {
    let source = varied(&env);
    source.write("main.c", "#include <stdio.h>\nint main(void) { puts(\"built\"); }\n");
    source.write("module.py", "ANSWER = 42\n");
    source.sh("git init -q; git add main.c module.py many; git commit -qm start
               setfattr -n trusted.overlay.redirect -v /many dir");
    source.sbx("fork -n 2 --lazy --to ../try").ok();
    let (fork, sibling) = (env.existing_workspace("try/1"), env.dir("try/2"));
    fork.snapshot().assert_eq(&source.snapshot());
    assert!(is_clean(&fork));

    let output = fork.sh(r#"
        gcc -o main main.c; ./main
        python3 -Bc 'import module, os; print(module.ANSWER); os.rename("many", "dir/moved")'
        git add -A dir/moved many; git commit -qm moved; git gc -q; git fsck --no-progress
        echo more >> large; rm other first; ln dir/second third; chmod 700 empty
        rm -r dir/deep; mkdir dir/deep; echo new > dir/deep/new"#);
    assert_eq!(output, "built\n42\n");
    assert!(!is_clean(&fork));
    assert_commits_as_shown(&fork);
    sibling.snapshot().assert_eq(&source.snapshot());
}

#[test]
#[ignore = "needs root"]
fn rollback_checkout_and_undo_work_under_a_running_program() {
    let env = TestEnv::new();
    let source = varied(&env);
    let ws = lazy_checkout(&env, "src", "ws");
    let seen = ws.dir("dir").sh("
        echo changed > deep/file; rm second; sbx commit -qm changed > /dev/null
        echo unsaved > new
        sbx rollback -q HEAD~1 > /dev/null; ls; cat deep/file
        sbx undo > /dev/null; ls; cat deep/file new
        sbx checkout -q --save main > /dev/null; cat second");
    assert_eq!(seen, "deep\nsecond\nhello\ndeep\nnew\nchanged\nunsaved\nlinked\n");
    ws.snapshot().assert_eq(&source.snapshot());
    assert!(is_clean(&ws));
}

#[test]
#[ignore = "needs root"]
fn random_edits_commit_and_roll_back_as_the_kernel_shows_them() {
    for seed in seeds(2) {
        let (env, mut random) = (TestEnv::new(), fastrand::Rng::with_seed(seed));
        let source = env.workspace("src");
        source.sh("mkdir -p a/{a,b} b/a c; for d in a/a a/b b b/a c; do echo $d > $d/c; done
                   ln c/c a/c; sbx commit");
        let ws = lazy_checkout(&env, "src", "ws");
        let mut history = vec![(ws.commit("start"), ws.snapshot())];
        for round in 0..8 {
            let mut script = String::new();
            for _ in 0..8 {
                let mut path = || {
                    let names =
                        (0..random.usize(1..4)).map(|_| ["a", "b", "c"][random.usize(0..3)]);
                    names.collect::<Vec<_>>().join("/")
                };
                let (one, other) = (path(), path());
                script += &match random.u32(0..7) {
                    0 => format!("rm -r {one}"),
                    1 => format!("mkdir -p {one}"),
                    2 | 3 => format!("mv -T {one} {other}"),
                    4 => format!("ln -T {one} {other}"),
                    5 => format!("chmod 75{round} {one}"),
                    _ => format!("echo {round} >> {one}"),
                };
                script += " || true\n";
            }
            ws.sh(&script);
            history.push((assert_commits_as_shown(&ws), ws.snapshot()));
            if random.bool() {
                let (id, then) = &history[random.usize(0..history.len())];
                ws.sbx(&format!("rollback {id}")).ok();
                ws.snapshot().assert_eq(then);
            }
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_directory_that_takes_anothers_place_does_not_take_its_hard_links() {
    for make_env in [TestEnv::new, TestEnv::with_fuse_overlay] {
        let env = make_env();
        varied(&env).sh("echo unlinked > many/second; sbx commit");
        let ws = lazy_checkout(&env, "src", "ws");
        ws.sh("rm -r dir; mv many dir");
        assert_commits_as_shown(&ws);
    }
}

#[test]
#[ignore = "needs root"]
fn forks_share_one_lower_and_status_reads_none_of_it() {
    let env = TestEnv::direct();
    varied(&env);
    let _server = env.serve("");
    env.sbx("fork main --repo src -n 8 --lazy --to forks").ok();
    assert_eq!(mounts_under(env.store()).len(), 1);
    assert!(disk_usage(&env.store().join("lazy")) < 8 * PAGE);

    // With the lower's connection cut, only the upper can be read.
    let fork = env.existing_workspace("forks/1");
    fork.write("new", "in the upper");
    env.sh("umount -f store/mounts/lowers || true");
    assert!(fs::read(fork.join("dir/deep/file")).is_err());
    assert_contains(&fork.sbx("status").ok(), "new");
    let id = fork.commit("from the upper");
    assert_eq!(env.sbx(&format!("cat {id}:dir/deep/file")).ok(), "hello\n");
}

#[test]
#[ignore = "needs root"]
fn removing_one_saves_its_work_and_leaves_nothing() {
    let env = TestEnv::new().with_store("a store, with: odd\\name");
    varied(&env);
    for (name, command) in [("one", "workspace rm"), ("two", "unmount")] {
        let ws = lazy_checkout(&env, "src", name);
        ws.sh("echo build > .sbxignore; echo precious > build");
        let reply = ws.sbx(&format!("{command} .")).json();
        let saved = reply["saved"].as_str().unwrap();
        assert_eq!(env.sbx(&format!("cat {saved}:build")).ok(), "precious\n");
        assert!(!env.has(name));
        assert_nothing_left(&env);
    }
}

#[test]
#[ignore = "needs root"]
fn removal_refuses_under_a_writer_and_lets_no_later_write_succeed() {
    for make_env in [TestEnv::new, TestEnv::with_fuse_overlay] {
        let env = make_env();
        varied(&env);
        let ws = lazy_checkout(&env, "src", "ws");
        let mut log = fs::File::create(ws.join("log")).unwrap();
        let refusal = env.sbx("workspace rm ws").fails(exit::REFUSED);
        assert_contains(&refusal, &format!("(pid {})", std::process::id()));
        log.write_all(b"goes on").unwrap();
        drop(log);

        // As a container has it: a mount of its own, which no unmount of ours reaches.
        let elsewhere = Mount::new(&env, "elsewhere", "mount --bind ws");
        let saved = env.sbx("workspace rm ws").json()["saved"].as_str().unwrap().to_owned();
        fs::write(elsewhere.join("late"), "would be lost").unwrap_err();
        assert_eq!(env.sbx(&format!("cat {saved}:log")).ok(), "goes on");
    }
}

#[test]
#[ignore = "needs root"]
fn removal_with_kill_ends_only_the_writers_and_saves_their_last_words() {
    for make_env in [TestEnv::new, TestEnv::with_fuse_overlay] {
        let env = make_env();
        varied(&env);
        let ws = lazy_checkout(&env, "src", "ws");
        let script = "exec > log; trap 'echo last; exit' TERM; echo first; read -r <> pipe";
        let _writer = ws.call("bash").args(["-c", script]).spawn();
        let mut bystander = ws.call("sleep").arg("1000").spawn();
        wait_until("the writer", || ws.has("log") && ws.read("log") == "first\n");
        let reply = env.sbx("workspace rm ws --kill").json();
        let saved = reply["saved"].as_str().unwrap();
        assert_eq!(env.sbx(&format!("cat {saved}:log")).ok(), "first\nlast\n");
        assert!(!bystander.has_exited());
    }
}

#[test]
#[ignore = "needs root"]
fn a_refused_removal_leaves_it_mounted() {
    let env = TestEnv::new();
    varied(&env);
    env.sbx("checkout main --repo src --lazy --to ws").ok();
    env.write("ws/new", "unsaved");
    env.sbx("workspace rm ws --with-branch").fails(exit::REFUSED);
    assert_eq!(env.read("ws/new"), "unsaved");
}

#[test]
#[ignore = "needs root"]
fn what_is_mounted_outlasts_a_collection() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.commit("empty");
    for (seed, how) in [(1, "mount side ../view"), (2, "checkout side -b own --lazy --to ../lazy")]
    {
        ws.write("data", noise(seed, MIB));
        ws.sh(&format!("sbx commit -b side; sbx {how}; sbx checkout main; sbx branch -d side"));
    }
    env.sbx("gc --now").ok();
    assert!(fs::read(env.join("view/data")).unwrap() == noise(1, MIB));
    assert!(fs::read(env.join("lazy/data")).unwrap() == noise(2, MIB));

    env.sh("sbx unmount view; sbx workspace rm lazy --with-branch");
    wait_until("the leases to end", || {
        env.sbx("gc --now").ok();
        disk_usage(&env.store().join("packs")) < MIB / 2
    });
}

#[test]
#[ignore = "needs root"]
fn a_thousand_episodes_leave_no_growing_pile() {
    leave_no_pile(TestEnv::direct(), 1000);
}

#[test]
#[ignore = "needs root"]
fn nor_do_episodes_on_the_overlay_that_the_holder_serves() {
    leave_no_pile(TestEnv::with_fuse_overlay(), 400);
}

fn leave_no_pile(env: TestEnv, count: usize) {
    let source = env.workspace("src");
    source.sh("mkdir dir; for n in 0 1 2 3; do echo $n > dir/$n; done; sbx commit");
    let ws = lazy_checkout(&env, "src", "ws");
    let episodes = |range: &str| {
        ws.sh(&format!(
            "for n in {{{range}}}; do
               echo $n > new-$n; echo $n >> dir/$((n % 4)); mkdir made-$n; rm dir/$(((n + 1) % 4))
               sbx rollback -q --exact --discard
               if ((n % 20 == 0)); then
                 sbx fork -q -n 1 --lazy --to ../forks; cat ../forks/1/dir/0
                 sbx -C .. workspace rm forks/1 --with-branch
               fi
             done"
        ));
        let number = |text: String| text.trim().parse::<u64>().unwrap();
        let processes = [Server::of, Server::holder_of].map(|find| find(env.store()).unwrap());
        let sum = |script| -> u64 {
            let each =
                processes.map(|pid| env.dir(format!("/proc/{}", pid.as_raw_pid())).sh(script));
            each.map(number).iter().sum()
        };
        let files = number(
            env.dir(env.store()).sh("mkdir -p mounts; find lazy mounts cache -xdev | wc -l"),
        );
        // The index opens its files only once it has enough to write.
        let open = processes.map(|pid| fs::read_dir(format!("/proc/{}/fd", pid.as_raw_pid())));
        let open = open.into_iter().flat_map(Result::unwrap);
        let open = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let descriptors = open.filter(|path| !path.to_string_lossy().contains("/index")).count();
        let memory = sum("awk '/RssAnon/ { print $2 }' status") << 10;
        (mounts_under(env.path()).len(), files, descriptors, memory)
    };
    let (early, late) = (episodes("1..200"), episodes(&format!("201..{count}")));
    let report = format!("mounts, files, descriptors and memory went from {early:?} to {late:?}");
    assert!(late.0 == early.0 && late.1 <= early.1 && late.2 <= early.2 + 4, "{report}");
    assert!(late.3 <= early.3 + 16 * MIB, "{report}");
    ws.snapshot().assert_eq(&source.snapshot());
}

#[test]
#[ignore = "needs root"]
fn removal_refuses_under_a_writer_whose_mount_has_gone() {
    let env = TestEnv::direct();
    varied(&env);
    let mut log = fs::File::create(lazy_checkout(&env, "src", "ws").join("log")).unwrap();
    env.sbx("serve --stop --all").ok();
    assert_contains(&env.sbx("workspace rm ws").fails(exit::REFUSED), "\"log\" is in use");
    log.write_all(b"goes on").unwrap();
    drop(log);
    let saved = env.sbx("workspace rm ws").json()["saved"].as_str().unwrap().to_owned();
    assert_eq!(env.sbx(&format!("cat {saved}:log")).ok(), "goes on");
}

#[test]
#[ignore = "needs root"]
fn a_discarding_rollback_leaves_a_mount_to_be_read_by_the_next_commit() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    env.sh("mkdir ws/volume outside; echo data >outside/file; sbx -C ws commit");
    let _mount = Mount::new(&env, "ws/volume", "mount --bind outside");
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert_eq!(ws.sh("sbx rollback --discard >&2; sbx cat $(sbx commit -q):volume/file"), "data\n");
}
