//! Seeded random histories, merged by sbx and by git.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::common::{Dir, seeds};
use crate::new_env;

const BRANCHES: [&str; 3] = ["main", "b", "c"];

/// By path: whether it is executable, and its lines.
type Files = BTreeMap<String, (bool, Vec<String>)>;

fn read(dir: &Dir) -> Files {
    let paths = dir.sh("find . -name .git -prune -o -type f -printf '%P\\n'");
    let file = |path: &str| {
        (
            dir.metadata(path).mode() & 0o100 != 0,
            dir.read(path).lines().map(str::to_owned).collect(),
        )
    };
    paths.lines().map(|path| (path.to_owned(), file(path))).collect()
}

fn write(dir: &Dir, files: &Files) {
    dir.sh("rm -rf ./*");
    for (path, (is_executable, lines)) in files {
        dir.write(path, lines.join("\n") + "\n");
        let mode = if *is_executable { 0o755 } else { 0o644 };
        fs::set_permissions(dir.join(path), Permissions::from_mode(mode)).unwrap();
    }
}

/// No two lines are alike, so a diff has one right answer, and no two files look like a rename.
struct Author {
    random: fastrand::Rng,
    serial: u32,
}

impl Author {
    fn lines(&mut self, count: usize) -> Vec<String> {
        let first = self.serial;
        self.serial += count as u32;
        (first..self.serial).map(|serial| format!("line {serial:05}")).collect()
    }

    fn path(&mut self) -> String {
        self.serial += 1;
        format!("{}f{}", ["", "d/", "d/e/", "g/"][self.random.usize(..4)], self.serial)
    }

    fn edit(&mut self, files: &mut Files) {
        let Some(path) = self.random.choice(files.keys()).filter(|_| files.len() > 2).cloned()
        else {
            files.insert(self.path(), (false, self.lines(30)));
            return;
        };
        let mut file = files.remove(&path).unwrap();
        match self.random.u32(..20) {
            0 => return,
            1..=3 => return drop(files.insert(self.path(), file)),
            4 => file.0 = !file.0,
            5 => drop(files.insert(self.path(), (false, self.lines(30)))),
            6 => drop(files.insert("shared".into(), (false, self.lines(30)))),
            _ => {
                let start = self.random.usize(..=file.1.len());
                let (end, added) =
                    (file.1.len().min(start + self.random.usize(..3)), self.random.usize(..3));
                file.1.splice(start..end, self.lines(added));
            }
        }
        files.insert(path, file);
    }
}

#[derive(Debug, Default)]
struct Tally {
    clean: u32,
    conflicted: u32,
    favoured: u32,
    criss_cross: u32,
}

struct Twins<'a> {
    sbx: &'a Dir,
    git: &'a Dir,
}

impl Twins<'_> {
    fn both(&self, sbx: &str, git: &str) {
        self.sbx.sbx(sbx).ok();
        self.git.sh(git);
    }

    fn commit(&self, files: &Files, sbx: &str) {
        write(self.sbx, files);
        write(self.git, files);
        // The message keeps two git commits of one tree apart.
        self.both(sbx, "git add -A; git commit -q --allow-empty -m $RANDOM$RANDOM");
    }

    fn merge(&self, rev: &str, tally: &mut Tally) {
        // Where the bases conflict with each other, what stands for them is a matter of choice.
        let bases_agree = format!(
            "bases=$(git merge-base --all HEAD {rev}); for a in $bases; do for b in $bases; do
                 [ $a = $b ] || git merge-tree $a $b >&2 || echo no; done; done"
        );
        if !self.git.sh(&bases_agree).is_empty() {
            return;
        }
        let git_merge = |flags: &str| {
            self.git.sh(&format!("git merge -q --no-ff --no-edit {flags} {rev} >&2 || true; git diff --name-only --diff-filter=U"))
        };
        let unmerged = git_merge("");
        let outcome = self.sbx.sbx(&format!("merge {rev} --no-ff --json")).run();
        let reply = outcome.expect(if unmerged.is_empty() { 0 } else { 3 }).json();
        tally.criss_cross += u32::from(reply["bases"].as_array().unwrap().len() > 1);
        let conflicts = reply["conflicts"].as_array().unwrap();
        let (mut ours, mut gits) = (read(self.sbx), read(self.git));
        if conflicts.is_empty() {
            tally.clean += 1;
            return assert_eq!(ours, gits);
        }
        tally.conflicted += 1;
        let mut resolved = gits.clone();
        resolved.values_mut().for_each(|(_, lines)| lines.retain(|line| line.starts_with("line")));
        for path in unmerged.lines() {
            assert_eq!(ours.remove(path).is_some(), gits.remove(path).is_some(), "{path}");
        }
        assert_eq!(ours, gits);
        for conflict in conflicts {
            let paths = [conflict, &conflict["ours"], &conflict["theirs"]]
                .map(|side| side["path"].as_str());
            let paths = [&paths[..], &[conflict["displaced"].as_str()]].concat();
            assert!(
                unmerged.lines().any(|path| paths.contains(&Some(path))),
                "git merged {conflict}"
            );
        }
        if conflicts.iter().all(|conflict| conflict["kind"] == "content") {
            tally.favoured += 1;
            self.both("merge --continue --theirs", "git merge --abort");
            assert_eq!(git_merge("-X theirs"), "");
            return assert_eq!(read(self.sbx), read(self.git));
        }
        // A file that was kept under two names would make later renames a matter of taste.
        let mut seen = BTreeSet::new();
        resolved.retain(|_, (_, lines)| {
            lines.retain(|line| seen.insert(line.clone()));
            lines.len() > 10
        });
        self.commit(&resolved, "merge --continue");
    }
}

#[test]
fn merges_agree_with_git() {
    let mut tally = Tally::default();
    for seed in seeds(6) {
        let env = new_env();
        let (sbx, git) = (env.workspace("sbx"), env.mkdir("git"));
        let twins = Twins { sbx: &sbx, git: &git };
        let mut author = Author { random: fastrand::Rng::with_seed(seed), serial: 0 };
        git.sh("git init -q");
        twins.commit(
            &(0..5).map(|_| (author.path(), (false, author.lines(30)))).collect(),
            "commit",
        );
        for branch in &BRANCHES[1..] {
            twins.both(&format!("branch {branch}"), &format!("git branch {branch}"));
        }
        // Merging a tip as it was before its own last merge is what makes histories cross.
        let mut tags = Vec::new();
        for step in 0..12 {
            let branch = BRANCHES[step % BRANCHES.len()];
            twins.both(&format!("checkout {branch}"), &format!("git checkout -q {branch}"));
            let mut files = read(&git);
            (0..author.random.u32(1..5)).for_each(|_| author.edit(&mut files));
            twins.commit(&files, "commit --allow-empty");
            twins.both(&format!("tag t{step}"), &format!("git tag t{step}"));
            if let Some(tag) = author.random.choice(&tags[step.saturating_sub(2)..]) {
                println!("merging t{tag} into t{step}");
                twins.merge(&format!("t{tag}"), &mut tally);
            }
            tags.push(step);
        }
    }
    println!("{tally:?}");
    let Tally { clean, conflicted, favoured, criss_cross } = tally;
    assert!(
        std::env::var_os("SBX_TEST_SEED").is_some()
            || clean.min(conflicted).min(favoured).min(criss_cross) > 0,
        "the histories are too tame"
    );
}
