//! `checkout`, in place and into a new directory.

use crate::ask::{Ask, history};
use crate::common::{TestEnv, assert_contains, exit};

#[test]
fn a_branch_is_followed_and_a_tag_or_an_id_is_not() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    ws.sbx("tag v1 HEAD~1").ok();
    for (args, branch, id, content) in [
        ("v1", "", &one, "one"),
        ("main", "main", &two, "two"),
        (&one[..12], "", &one, "one"),
        ("main~1 -b retry", "retry", &one, "one"),
    ] {
        ws.sbx(&format!("checkout {args}")).ok();
        assert_eq!(ws.position(), (branch.into(), id.clone()));
        assert_eq!(ws.read("f"), content);
    }
    ws.sbx("checkout main -b retry").fails(exit::REFUSED);
    assert_eq!((ws.read("f"), ws.id_of("main")), ("one".into(), two));
}

#[test]
fn unsaved_work_is_refused_or_saved() {
    let env = TestEnv::new();
    let (ws, [one, two]) = history(&env, ["one", "two"]);
    ws.write("out/results.jsonl", "{}");
    let unsaved = ws.snapshot();
    assert_contains(&ws.sbx("checkout HEAD~1").fails(exit::REFUSED), "--save");
    ws.snapshot().assert_eq(&unsaved);
    assert_eq!(ws.position(), ("main".into(), two.clone()));

    let saved = ws.saved_by("checkout HEAD~1 --save");
    assert_eq!(ws.snapshot().paths(), ["f"]);
    assert_eq!([ws.id_of("HEAD"), ws.id_of("main")], [one, two]);
    ws.fresh(&saved).snapshot().assert_eq(&unsaved);
}

#[test]
fn to_makes_a_workspace_in_an_empty_or_absent_directory_only() {
    let env = TestEnv::new();
    let (ws, [id]) = history(&env, ["one"]);
    env.sh("mkdir empty full; echo precious | tee full/f file");
    let checkout = |to: &str| env.sbx("checkout main --repo ws --to").arg(to);
    for to in ["empty", "absent/deep/down"] {
        checkout(to).ok();
        env.dir(to).snapshot().assert_eq(&ws.snapshot());
        assert_eq!(env.dir(to).position(), ("main".into(), id.clone()));
    }
    for to in ["full", "file"] {
        assert_contains(&checkout(to).fails(exit::REFUSED), to);
    }
    assert_eq!(env.sh("cat full/f file"), "precious\nprecious\n");

    checkout("own").args(["-b", "side"]).ok();
    assert_eq!(env.dir("own").position(), ("side".into(), id));
}

#[test]
fn any_kind_of_entry_replaces_any_other() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let makers = "'echo text >$n' 'mkdir $n; touch $n/inner' 'ln -s . $n' 'mkfifo $n'";
    let [first, second] = ["i", "j"].map(|index| {
        ws.sh(&format!(
            "rm -rf ./*; make=({makers})
             for i in 0 1 2 3; do for j in 0 1 2 3; do n=$i$j; eval \"${{make[{index}]}}\"; done; done"
        ));
        (ws.commit(index), ws.snapshot())
    });
    for (id, files) in [first, second] {
        ws.sbx("checkout").arg(id).ok();
        ws.snapshot().assert_eq(&files);
    }
}

#[test]
fn links_that_lead_out_of_the_workspace_are_never_written_through() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir dir; echo stored | tee dir/f file linked; echo outside >same-bytes");
    ws.commit("plain");
    let stored = ws.snapshot();
    env.sh("mkdir outside; echo outside | tee outside/{f,g,h,extra}; chmod 600 outside/h");
    let outside = env.dir("outside").snapshot();
    for command in ["rollback", "rollback --discard", "checkout main --save"] {
        ws.sh("rm -r dir file; ln -s ../outside dir; ln -s ../outside/f file; ln -s ../outside new
               ln -f ../outside/g linked; ln -f ../outside/h same-bytes");
        ws.sbx(command).ok();
        ws.snapshot().assert_eq(&stored);
        env.dir("outside").snapshot().assert_eq(&outside);
    }
}

#[test]
fn a_running_program_can_be_replaced() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("cp /bin/true sleep; sbx commit; cp /bin/sleep sleep; sbx commit");
    let mut running = ws.call(ws.join("sleep")).arg("600").spawn();
    ws.sbx("checkout HEAD~1").ok();
    ws.sh("cmp sleep /bin/true");
    assert!(!running.has_exited());
}
