//! Random sessions in one workspace, against a model that keeps whole snapshots.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::ask::{Ask, each, text};
use crate::common::{Snapshot, TestEnv, Workspace, exit, seeds};
use crate::edits::{ALL, edit_randomly};

#[derive(Clone)]
struct Refs {
    branches: BTreeMap<String, String>,
    branch: String,
    head: String,
}

/// What undoing one operation brings back. A commit or a new branch leaves the files alone.
struct Before {
    refs: Refs,
    files: Option<Snapshot>,
}

struct Session {
    ws: Workspace,
    rng: Rng,
    commits: Vec<(String, Snapshot)>,
    refs: Refs,
    files: Snapshot,
    undo_stack: Vec<Before>,
}

impl Session {
    fn start(env: &TestEnv, seed: u64, checkout_flags: &str) -> Self {
        let (source, mut rng) = (env.mkdir("source"), Rng::with_seed(seed));
        edit_randomly(source.path(), &mut rng, ALL, 30);
        source.write("never-empty", "");
        source.sh("echo linked > linked; ln linked a || true");
        let (head, files) = (env.sbx("commit -q --repo ws --dir source").line(), source.snapshot());
        env.sbx(&format!("checkout main --repo ws --to ws {checkout_flags}")).ok();
        let ws = env.existing_workspace("ws");
        Self {
            commits: vec![(head.clone(), files.clone())],
            refs: Refs {
                branches: [("main".to_owned(), head.clone())].into(),
                branch: "main".to_owned(),
                head,
            },
            undo_stack: Vec::new(),
            ws,
            rng,
            files,
        }
    }

    fn tree(&self, id: &str) -> Snapshot {
        let found = self.commits.iter().find(|(known, _)| known == id);
        found.unwrap().1.clone()
    }

    fn has_unsaved_work(&self) -> bool {
        self.files.clone().without_mtimes() != self.tree(&self.refs.head).without_mtimes()
    }

    fn remember(&mut self, with_files: bool) {
        self.undo_stack.push(Before {
            refs: self.refs.clone(),
            files: with_files.then(|| self.files.clone()),
        });
    }

    fn advance_to(&mut self, id: String) {
        let Refs { branches, branch, head } = &mut self.refs;
        branches.insert(branch.clone(), id.clone());
        *head = id;
    }

    /// Runs a command that replaces the files, and checks that it saved any unsaved work.
    fn replace_files(&mut self, command: &str) {
        println!("sbx {command}");
        let saved = text(&self.ws.sbx(command).json()["saved"]);
        if self.has_unsaved_work() {
            assert!(!saved.is_empty(), "unsaved work was dropped");
            self.commits.push((saved, self.files.clone()));
        }
    }

    fn edit(&mut self) {
        let count = self.rng.usize(1..8);
        edit_randomly(self.ws.path(), &mut self.rng, ALL, count);
        self.files = self.ws.snapshot();
    }

    fn commit(&mut self) {
        let id = self.ws.commit("step");
        println!("sbx commit gave {id}");
        assert_eq!(id == self.refs.head, self.files == self.tree(&self.refs.head));
        if id != self.refs.head {
            self.remember(false);
            self.commits.push((id.clone(), self.files.clone()));
            self.advance_to(id);
        }
    }

    fn any_commit(&mut self) -> String {
        self.commits[self.rng.usize(..self.commits.len())].0.clone()
    }

    fn branch(&mut self) {
        let (name, id) = (format!("b{}", self.rng.u64(..)), self.any_commit());
        println!("sbx branch {name} {id}");
        self.ws.sbx(&format!("branch {name} {id}")).ok();
        self.remember(false);
        self.refs.branches.insert(name, id);
    }

    fn checkout(&mut self) {
        let (branch, id) = self.rng.choice(self.refs.branches.clone()).unwrap();
        if branch == self.refs.branch {
            return;
        }
        if self.has_unsaved_work() {
            let checkout = self.ws.sbx("checkout").arg(&branch);
            checkout.fails(exit::REFUSED);
            self.ws.snapshot().assert_eq(&self.files);
        }
        self.replace_files(&format!("checkout --save {branch}"));
        self.remember(true);
        self.files = self.tree(&id);
        (self.refs.branch, self.refs.head) = (branch, id);
    }

    fn rollback(&mut self) {
        let id = self.any_commit();
        if id == self.refs.head && !self.has_unsaved_work() {
            return;
        }
        self.replace_files(&format!("rollback {id}"));
        self.remember(true);
        self.files = self.tree(&id);
        self.advance_to(id);
    }

    fn undo(&mut self) {
        let Some(before) = self.undo_stack.pop() else {
            return;
        };
        match before.files {
            Some(files) => {
                self.replace_files("undo");
                self.files = files;
            }
            None => println!("{}", self.ws.sbx("undo").ok()),
        }
        self.refs = before.refs;
    }

    fn check(&mut self) {
        let found = self.ws.snapshot();
        let expected = self.files.clone().without_mtimes();
        found.clone().without_mtimes().assert_eq(&expected);
        // An mtime alone is not unsaved work, so undo need not bring it back.
        self.files = found;

        let status = self.ws.sbx("status").json();
        assert_eq!(status["workspace"]["head"], self.refs.head);
        assert_eq!(status["workspace"]["branch"], self.refs.branch);
        assert_eq!(status["clean"], !self.has_unsaved_work(), "{status}");
        let listed = &self.ws.sbx("branch").json()["refs"];
        let branches = each(listed, "name").into_iter().zip(each(listed, "id"));
        assert_eq!(BTreeMap::from_iter(branches), self.refs.branches);
    }
}

#[test]
fn random_sessions_match_the_model() {
    match_the_model(TestEnv::new, "");
}

mod root {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn so_they_do_in_a_lazy_workspace() {
        match_the_model(TestEnv::new, "--lazy");
    }

    #[test]
    #[ignore = "needs root"]
    fn so_they_do_on_the_overlay_that_the_holder_serves() {
        match_the_model(TestEnv::with_fuse_overlay, "--lazy");
    }
}

fn match_the_model(make_env: fn() -> TestEnv, checkout_flags: &str) {
    for seed in seeds(3) {
        let env = make_env();
        let mut session = Session::start(&env, seed, checkout_flags);
        for _ in 0..50 {
            match session.rng.u8(..12) {
                0..4 => session.edit(),
                4..6 => session.commit(),
                6 => session.branch(),
                7..9 => session.checkout(),
                9 => session.rollback(),
                _ => session.undo(),
            }
            session.check();
        }
        for (id, files) in &session.commits {
            session.ws.fresh(id).snapshot().assert_eq(files);
        }
        env.sbx("verify").ok();
    }
}
