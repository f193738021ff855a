//! What each verb must do, whatever the kind.

use std::collections::BTreeMap;

use crate::common::{assert_contains, assert_lacks, exit, seeds};
use crate::kinds::Place;

pub fn commit(ws: &Place) {
    let first = ws.step("echo 1 >a; echo 1 >b");
    let second = ws.step("echo 2 >a; rm b");
    assert_eq!(
        [ws.stored(&first, "a"), ws.stored(&first, "b"), ws.stored("main", "a")],
        ["1", "1", "2"]
    );
    ws.sbx(&format!("cat main:{}", ws.path_of("b"))).fails(exit::NOT_FOUND);
    assert!(ws.sbx("log -q").ok().starts_with(&format!("{second}\n{first}\n")));
    assert_eq!(ws.sbx("commit").json()["created"], ws.keeps_memory);
}

pub fn status_and_diff(ws: &Place) {
    ws.step("echo old >a; echo same >b");
    assert_eq!(ws.sbx("status").json()["clean"], !ws.keeps_memory);
    ws.run("echo new >a");
    assert_eq!(ws.sbx("status").json()["clean"], false);
    ws.sbx("commit").ok();
    let patch = ws.sbx(&format!("diff HEAD~1 HEAD -- {}", ws.path_of(""))).ok();
    assert_contains(&patch, "-old\n+new\n");
    assert_lacks(&patch, "same");
}

pub fn checkout(ws: &Place) {
    let first = ws.step("echo 1 >a");
    ws.step("echo 2 >a; echo 2 >b");
    ws.sbx(&format!("checkout {first} -b side")).ok();
    assert_eq!(ws.files(), ["a=1"]);
    ws.step("echo side >a");
    ws.sbx("checkout main").ok();
    assert_eq!(ws.files(), ["a=2", "b=2"]);
    assert_eq!(ws.stored("side", "a"), "side");
}

pub fn rollback_and_undo(ws: &Place) {
    let first = ws.step("echo 1 >a; echo 1 >gone");
    let second = ws.step("echo 2 >a; rm gone");
    ws.run("echo unsaved >b");
    let saved = ws.sbx("rollback HEAD~1").json()["saved"].as_str().unwrap().to_owned();
    assert_eq!((ws.files(), ws.head()), (vec!["a=1".into(), "gone=1".into()], first));
    assert_eq!(ws.stored(&saved, "b"), "unsaved");
    ws.sbx("undo").ok();
    assert_eq!((ws.files(), ws.head()), (vec!["a=2".into(), "b=unsaved".into()], second));
}

pub fn fork(ws: &Place) {
    ws.step("echo 1 >a");
    ws.run("echo unsaved >b");
    let [one, two] = ws.forks();
    one.step("echo one >a");
    ws.run("rm b");
    assert_eq!(
        [ws.files(), one.files(), two.files()],
        [&["a=1"][..], &["a=one", "b=unsaved"], &["a=1", "b=unsaved"]]
    );
    assert_eq!([ws.stored("main", "a"), ws.stored("try/1", "a")], ["1", "one"]);
}

pub fn merge(ws: &Place) {
    ws.step("echo 1 >a; echo 1 >b; echo 1 >gone");
    let [one, two] = ws.forks();
    one.step("echo one >a; rm gone");
    two.step("echo two >new");
    ws.step("echo ours >b");
    ws.sbx("merge try/1").ok();
    ws.sbx("merge try/2").ok();
    assert_eq!(ws.files(), ["a=one", "b=ours", "new=two"]);
    assert_eq!([ws.stored("main", "a"), ws.stored("main", "new")], ["one", "two"]);
}

pub fn conflict(ws: &Place) {
    ws.step("echo 1 >a");
    let [one, _] = ws.forks();
    one.step("echo theirs >a");
    ws.step("echo ours >a");
    ws.sbx("merge try/1").fails(exit::REFUSED);
    if ws.keeps_memory {
        // Running programs never see conflict markers.
        assert_eq!(ws.files(), ["a=ours"]);
        ws.sbx("merge try/1 --theirs").ok();
        return assert_eq!([ws.run("cat a").trim(), &ws.stored("main", "a")], ["theirs"; 2]);
    }
    assert_contains(&ws.run("cat a"), "=======");
    ws.sbx("merge --abort").ok();
    assert_eq!(ws.files(), ["a=ours"]);
    ws.sbx("merge try/1").fails(exit::REFUSED);
    ws.run("echo both >a");
    ws.sbx("merge --continue").ok();
    assert_eq!(ws.stored("main", "a"), "both");
}

pub fn restore(ws: &Place) {
    let first = ws.step("echo 1 >a; echo 1 >b");
    ws.step("echo 2 >a; echo 2 >b");
    ws.run("echo unsaved >c");
    ws.sbx(&format!("restore {first} {}", ws.path_of("a"))).ok();
    assert_eq!(ws.files(), ["a=1", "b=2", "c=unsaved"]);
}

pub fn revert(ws: &Place) {
    ws.step("echo 1 >a");
    let bad = ws.step("echo bad >a; echo bad >b");
    ws.step("echo good >c");
    ws.sbx("revert").arg(bad).ok();
    assert_eq!(ws.files(), ["a=1", "c=good"]);
    assert_eq!(ws.stored("main", "a"), "1");
}

pub fn exec(ws: &Place) {
    assert_eq!(ws.sbx("exec -- sh -c").arg("echo 1 >work/a; echo said").ok(), "said\n");
    assert_eq!(ws.stored("main", "a"), "1");
    ws.sbx("exec --rollback-on-failure -- sh -c").arg("echo 2 >work/a; exit 7").fails(7);
    assert_eq!((ws.files(), ws.stored("main", "a")), (vec!["a=1".into()], "1".into()));
    ws.sbx("undo").ok();
    assert_eq!(ws.sbx("show").json()["commit"]["metadata"]["exit_code"], "7");
    assert_eq!(ws.files(), ["a=2"]);
}

pub fn remove(ws: &Place) {
    ws.run("echo unsaved >a");
    let (outside, delete) =
        (ws.dir(ws.path().parent().unwrap()), if ws.can_be_deleted { "--delete" } else { "" });
    let removed = outside.sbx(&format!("workspace rm ws {delete}")).json();
    let saved = format!("{}:{}", removed["saved"].as_str().unwrap(), ws.path_of("a"));
    assert_eq!(outside.sbx("cat --repo ws").arg(saved).line(), "unsaved");
    assert_eq!(outside.sbx("workspace list -q").ok(), "");
    assert_eq!(outside.has("ws"), !ws.can_be_deleted);
}

pub fn random_steps(ws: &Place) {
    let mut files = BTreeMap::new();
    let mut commits = vec![(ws.head(), files.clone())];
    for seed in seeds(1) {
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..20 {
            let (name, other) = (random.char('a'..='d'), random.char('a'..='d'));
            match random.u8(..8) {
                0..3 => {
                    ws.run(&format!("echo {step} >{name}"));
                    files.insert(name, step);
                }
                3 if name != other
                    && let Some(text) = files.remove(&name) =>
                {
                    ws.run(&format!("mv {name} {other}"));
                    files.insert(other, text);
                }
                3..6 => commits.push((ws.step(":"), files.clone())),
                6 => drop(ws.sbx("gc").ok()),
                _ => {
                    let (id, then) = random.choice(&commits).unwrap();
                    ws.sbx("rollback").arg(id).ok();
                    files = then.clone();
                }
            }
            let wanted = files.iter().map(|(name, text)| format!("{name}={text}"));
            assert_eq!(ws.files(), Vec::from_iter(wanted));
        }
    }
}
