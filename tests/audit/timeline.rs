//! Steps as people read them: the timeline, recorded output, and changes in the log.

use sbx_store::Task;
use sbx_work::verbs::{Timeline, TimelineQuery};

use crate::common::{TestEnv, Workspace, assert_contains, assert_lacks, exit, wait_until};

fn exec(ws: &Workspace, options: &str, script: &str) -> String {
    ws.sbx(&format!("exec {options} -- sh -c")).arg(script).run();
    ws.sbx("show -q").line()
}

#[test]
fn the_timeline_has_every_step_with_rollbacks_forks_and_merges_in_place() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo out/ >.gitignore; echo a >calc.py; sbx commit -m start");
    let script = "printf 'b\\nc\\nd\\n' >calc.py; mkdir out; touch $(seq -f out/%g.o 1054); echo Boom; exit 1";
    let lost = exec(&ws, "-m pytest --meta turn=97", script);
    ws.sh("sbx rollback HEAD~1; sbx fork -n 2 --to ../try; touch ours; sbx commit -m ours");
    ws.sh("cd ../try/1; touch theirs; sbx commit -m theirs; cd ../../ws; sbx merge try/1");

    let timeline = ws.sbx("timeline").ok();
    let lines = Vec::from_iter(timeline.lines().filter(|line| line.len() > 10));
    let expected = [
        "start",
        "turn 97  pytest  exit 1  ",
        "rollback to",
        "try/1 to try/2",
        "ours",
        "[try/1]  theirs",
        "erge",
    ];
    assert_eq!(lines.len(), expected.len(), "{timeline}");
    lines.iter().zip(expected).for_each(|(line, part)| assert_contains(line, part));
    assert!(lines[1].ends_with("s  calc.py +3 -1 (+1,054 generated)  (abandoned)"), "{timeline}");
    assert_eq!(timeline.matches("abandoned").count(), 1);
    for search in
        ["timeline --failed", "timeline --grep bOOM", "log --abandoned --where exit_code!=0"]
    {
        assert_eq!(ws.sbx(&format!("{search} -q")).line(), lost);
    }
    assert_contains(&ws.sbx("log --abandoned --grep pytest").line(), "(abandoned)");
    assert_eq!(ws.sbx("log --all --grep pytest").ok(), "");

    let entries = ws.sbx("timeline").json()["entries"].take();
    let time = |at: usize| entries[at]["time"].as_str().unwrap();
    let between = ws.sbx(&format!("timeline --since {} --until {}", time(1), time(3))).json();
    assert_eq!(between["entries"].as_array().unwrap()[..], entries.as_array().unwrap()[1..4]);
    ws.sbx("gc --now").ok();
    assert_lacks(&(ws.sbx("timeline").ok() + &ws.sbx("log --abandoned").ok()), "pytest");
}

#[test]
fn pages_of_any_size_give_the_same_timeline() {
    let env = TestEnv::direct();
    env.workspace("ws").sh("
        for n in 1 2 3 4; do sbx commit --allow-empty -m $n; done; sbx export --format bundle -o ../b
        cd ..; sbx import b --repo r; sbx checkout main --repo r --to copy; cd copy
        sbx rollback HEAD~2; sbx commit --allow-empty -m 5");
    let (store, task) = (sbx_sync::open(env.store()).unwrap(), Task::new("test"));
    for size in [1, 2, 100] {
        let (mut query, mut seen) = (TimelineQuery::default(), Vec::new());
        loop {
            let mut timeline = Timeline::new(&store, &task, "r", &query).unwrap();
            for moment in std::iter::from_fn(|| timeline.next_moment().unwrap()).take(size) {
                seen.push(moment.step.map_or(moment.operation.intent.command.clone(), |step| {
                    step.commit.message + if step.is_abandoned { "!" } else { "" }
                }));
            }
            let Some(page) = timeline.next_page() else { break };
            query.page = Some(page);
        }
        assert_eq!(seen.join(" "), "5 rollback checkout import 4! 3! 2 1");
    }
}

#[test]
fn output_passes_through_whole_and_its_ends_are_kept() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    let both = ws.sh("sbx exec -q -- sh -c 'for n in 1 2 3; do echo o$n; echo e$n >&2; done' 2>&1");
    assert_eq!([both, ws.sbx("show --output").ok()], ["o1\ne1\no2\ne2\no3\ne3\n"; 2]);

    let (whole, kept) = (ws.sbx("exec -- seq 500000").ok(), ws.sbx("show --output").ok());
    assert_eq!(whole.lines().count(), 500_000);
    let gap = format!("\n[{} bytes are left out]\n", whole.len() - (128 << 10));
    assert!(kept == [&whole[..32 << 10], &gap, &whole[whole.len() - (96 << 10)..]].concat());
    ws.sh("sbx remote add far ../far; sbx push far; sbx gc --now; sbx verify");
    env.sh("export SBX_STORE=other SBX_REPO=r; sbx remote add far $PWD/far; sbx pull far; sbx show main --output >kept");
    assert!(env.read("kept") == kept);

    assert_eq!(ws.sh("sbx exec -q -- yes | head -1 || echo $?"), "y\n141\n");
    ws.sh("sbx commit --allow-empty");
    ws.sbx("show --output").fails(exit::NOT_FOUND);
}

#[test]
fn what_a_step_leaves_running_can_still_print() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("mkfifo ../go; sbx exec -- sh -c '(read _ <../go; echo late) & echo early' >../log 2>&1; echo >../go");
    wait_until("the late line", || env.read("log").ends_with("late\n"));
    assert_eq!(ws.sbx("show --output").ok(), "early\n");
}

#[test]
fn purging_a_file_takes_the_output_that_is_that_file() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.write(".env", "KEY=made-up\n");
    let [printed, other] = ["cat .env", "echo fine"].map(|script| exec(&ws, "", script));
    let places = ws.sh("rm .env; sbx purge .env --yes");
    assert!(places.contains("purge --steps") && !places.contains("stay in the store"), "{places}");
    ws.sbx(&format!("show {printed} --output")).fails(exit::NOT_FOUND);
    assert_eq!(ws.sbx(&format!("show {other} --output")).ok(), "fine\n");
}

#[test]
fn a_remote_loses_recorded_output_and_keeps_the_files() {
    let env = TestEnv::new();
    env.workspace("ws")
        .sh("sbx exec -- sh -c 'echo 1 | tee f'; sbx remote add far ../far; sbx push far");
    env.dir("ws").sbx("purge --steps --remote far --yes").ok();
    assert_eq!(env.dir("ws").sbx("show --output").ok(), "1\n");
    let other = env.with_store("other");
    other.sh("sbx clone $PWD/far copy; sbx verify");
    other.dir("copy").sbx("show --output").fails(exit::NOT_FOUND);
    assert_eq!(other.read("copy/f"), "1\n");
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_step_in_a_sandbox_keeps_its_output() {
        let env = TestEnv::direct();
        let sandbox = env.sandbox("box", "--kind container");
        sandbox.exec("", "echo inside | tee /work/f").ok();
        assert_eq!(sandbox.sbx("show --output").ok(), "inside\n");
        assert_contains(&sandbox.sbx("timeline -n 1").ok(), "work/f +1");
    }
}

#[test]
fn the_log_prints_each_commits_changes() {
    let env = TestEnv::new();
    let ws = env.workspace("ws");
    ws.sh("echo 1 | tee a b; sbx commit -m first; echo 2 | tee a b; sbx commit -m second");
    let patches = ws.sbx("log -p -- a").ok();
    let signs = patches.lines().filter(|line| line.len() == 2);
    assert_eq!(Vec::from_iter(signs), ["-1", "+2", "+1"]);
    assert_lacks(&patches, "b/b");
    assert_contains(
        &ws.sbx("log --stat -n 1").ok(),
        "2 paths changed, 2 insertions(+), 2 deletions(-)",
    );
}
