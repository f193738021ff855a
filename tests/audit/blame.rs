//! `blame`.

use fastrand::Rng;

use crate::common::{TestEnv, assert_contains, assert_lacks, exit, seeds};

#[test]
fn random_edits_are_put_down_to_their_commits() {
    for seed in seeds(2) {
        let (env, mut rng) = (TestEnv::new(), Rng::with_seed(seed));
        let ws = env.workspace("ws");
        let (mut lines, mut ids, mut name) = (Vec::new(), Vec::new(), "f0".to_owned());
        for step in 0..12 {
            if step % 5 == 4 {
                ws.sh(&format!("mv {name} f{step}"));
                name = format!("f{step}");
            } else {
                lines.retain(|_| rng.u8(..8) > 0);
                for _ in 0..4 {
                    lines.insert(rng.usize(..=lines.len()), (step, format!("{}\r\n", rng.u64(..))));
                }
                ws.write(&name, String::from_iter(lines.iter().map(|(_, text)| text.as_str())));
            }
            ids.push(ws.commit("step"));
        }
        let wanted = Vec::from_iter(lines.iter().map(|(step, _)| ids[*step].as_str()));
        assert_eq!(Vec::from_iter(ws.sbx(&format!("blame -q {name}")).ok().lines()), wanted);
    }
}

#[test]
fn the_output_names_commit_author_and_line() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write("src/f", "one\ntwo\n");
    let first = ws.sbx("commit -q -m first --author ann").line();
    ws.write("src/f", "zero\none\ntwo\nthree");
    ws.commit("second");
    let text = ws.dir("src").sbx("blame f -L 3,3").line();
    assert!(text.starts_with(&first[..12]) && text.ends_with(" 3) two"), "{text}");
    assert_contains(&text, "(ann ");
    let line = &ws.sbx("blame src/f").json()["lines"][2];
    assert_eq!([&line["line"], &line["original_line"]], [3, 2]);
    assert_eq!([&line["subject"], &line["original_path"]], ["first", "src/f"]);
    assert_lacks(&ws.sbx("blame HEAD~1 src/f").ok(), "zero");
}

#[test]
fn what_has_no_lines_is_refused() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkdir d; touch empty; printf 'a\\0b' > binary");
    ws.commit("files");
    assert_eq!(ws.sbx("blame empty").ok(), "");
    assert_contains(&ws.sbx("blame binary").fails(exit::USAGE), "not a text file");
    ws.sbx("blame d").fails(exit::USAGE);
    ws.sbx("blame empty -L 3,1").fails(exit::USAGE);
    ws.sbx("blame absent").fails(exit::NOT_FOUND);
}

#[test]
fn lines_and_failures_are_followed_into_a_merged_branch() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("seq 9 > f");
    let base = ws.commit("base");
    ws.sh("sbx checkout -b side; sed -i s/1/theirs/ f");
    let theirs = ws.commit("theirs");
    ws.sh("touch later; sbx commit; sbx checkout main; sed -i s/9/ours/ f");
    let ours = ws.commit("ours");
    ws.sh("sbx merge side; touch last; sbx commit");
    let wanted = [vec![&theirs], vec![&base; 7], vec![&ours]].concat();
    assert_eq!(Vec::from_iter(ws.sbx("blame -q f").ok().lines()), wanted);
    for (good, line, bad) in [(&base, 1, &theirs), (&ours, 1, &theirs), (&base, 9, &ours)] {
        assert_eq!(&ws.sbx(&format!("bisect -q {good} HEAD -- grep -qx {line} f")).line(), bad);
    }
}
