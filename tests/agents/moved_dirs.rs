//! One side adds to a directory that the other renames.

use crate::common::{Dir, assert_contains, exit};
use crate::{Forked, new_env};

const BASE: &str = "mkdir -p old/sub; seq 20 > old/a; seq 100 120 > old/b; seq 200 220 > old/sub/c";

fn files(dir: &Dir) -> String {
    dir.sh("find . -name .git -prune -o -type f -printf '%P\\n' | LC_ALL=C sort | xargs -r sha1sum")
}

#[test]
fn the_files_end_up_where_git_puts_them() {
    for (renames, adds) in [
        ("mv old new", "echo x > old/x; echo more >> old/a"),
        ("mkdir deep; mv old deep/new", "mkdir old/made; echo x | tee old/made/x old/sub/y"),
        ("mv old new", "mkdir old/made; echo x | tee old/made/x old/y"),
        ("mv old/* .; rmdir old", "echo x > old/x"),
        ("mv old new; mv new/sub apart; echo edit >> apart/c", "echo x | tee old/x old/sub/y"),
        ("mkdir new; mv old/b old/sub new", "echo x > old/x"),
        ("rm -r old; echo other > other", "echo x > old/x"),
    ] {
        for [ours, theirs] in [[renames, adds], [adds, renames]] {
            println!("{ours} | {theirs}");
            let (forked, env) = (Forked::new(BASE, ours, theirs), new_env());
            let (git, commit) = (env.mkdir("git"), "git add -A; git commit -qm step");
            let code = git.sh(&format!(
                "exec 3>&1 >&2; git init -q; {BASE}; {commit}; git checkout -qb side; {theirs}; {commit}
                 git checkout -q main; {ours}; {commit}; git merge side && echo 0 >&3 || echo 3 >&3"
            ));
            forked.ours.sbx("merge side/1").run().expect(code.trim().parse().unwrap());
            assert_eq!(files(&forked.ours), files(&git));
        }
    }
}

#[test]
fn the_side_that_is_chosen_says_where_a_file_goes() {
    let forked = Forked::new(BASE, "mv old new", "echo x > old/x");
    let ws = &forked.ours;
    assert_contains(
        &ws.sbx("merge side/1").run().expect(exit::REFUSED).text(),
        "CONFLICT (rename): old/x; its directory was renamed in ours; the file is now new/x",
    );
    for (command, wanted) in [
        ("merge --continue --theirs", [true, false]),
        ("merge side/1 --ours", [false, true]),
        ("merge side/1 --theirs", [true, false]),
    ] {
        ws.sbx(command).ok();
        assert_eq!(["old/x", "new/x"].map(|path| ws.has(path)), wanted, "{command}");
        ws.sbx("rollback HEAD~1").ok();
    }
}
