use std::collections::BTreeMap;
use std::process::Command;

use bstr::ByteSlice;
use sbx_store::content::{TreeEditor, blob};
use sbx_store::objects::{Body, Commit, Content, Meta, Timestamp, Tree};
use sbx_store::storage::Writer;
use sbx_store::{Store, Task};

use super::rewrite::{Move, Syntax};
use super::role::{self, Role};
use super::{HOME_KEY, Home, record_home, worktree};

fn moved(text: &str, syntax: Syntax, to: &str) -> String {
    String::from_utf8(Move { from: b"/a/w", to: to.as_bytes() }.text(text.as_bytes(), syntax))
        .unwrap()
}

#[test]
fn only_the_whole_path_is_replaced() {
    assert_eq!(moved("/a/w\n/a/w/x:/a/w", Syntax::Plain, "/f"), "/f\n/f/x:/f");
    for other in ["/a/w2/x", "/a/w.forks/1", "/mnt/a/w", "/a/w/../up", "/a/w/x/../..", "\0/a/w"] {
        assert_eq!(moved(other, Syntax::Plain, "/f"), other);
    }
    assert_eq!(moved("\"file:///a/w\"", Syntax::Url, "/f é"), "\"file:///f%20%C3%A9\"");
}

#[test]
fn the_shell_reads_back_any_path_in_any_quoting() {
    for to in ["/plain", "/a b", "/it's", "/$HOME `x` \"q\" \\", "/é*"] {
        for line in ["X=/a/w/v", "X=\"/a/w/v\"", "X='/a/w/v'"] {
            let script = moved(&format!("{line}; printf %s \"$X\""), Syntax::Shell, to);
            let printed = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
            assert_eq!(printed.as_bstr(), format!("{to}/v"), "{script}");
        }
    }
}

#[test]
fn bytecode_that_is_cut_short_or_names_no_source_is_left_alone() {
    let renamed = |code: &[u8]| Move { from: b"/a/w", to: b"/home" }.bytecode(code);
    assert_eq!(renamed(b"..\xfa\x09/a/w/m.py.."), b"..\xf5\x0a\0\0\0/home/m.py..");
    for code in
        [&b"/a/w/m.py"[..], b"z\x40/a/w/m.py", b"z\x0a/a/w2/m.py", b"a\xff\xff\xff\xff/a/w/m.py"]
    {
        assert_eq!(renamed(code), code);
    }
}

#[test]
fn a_git_link_leads_out_unless_it_stays_under_the_home() {
    for (link, out) in
        [("/a/w/.git/worktrees/t", false), ("../.git", false), ("/a/w2", true), ("../../x", true)]
    {
        let link = format!("gitdir: {link}\n");
        assert_eq!(worktree::leads_out(b"/a/w", b"t/.git", link.as_bytes()), out, "{link}");
    }
}

#[test]
fn a_pid_file_is_live_only_if_its_process_can_have_written_it() {
    let mut child = Command::new("sleep").arg("60").current_dir("/").spawn().unwrap();
    let (text, now) = (format!("{}\n", child.id()), Timestamp::now());
    let lives = |written| role::writer_lives(text.as_bytes(), written, b"/a/w");
    let seen = [now, Timestamp { seconds: now.seconds - 3600, ..now }].map(lives);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_eq!((seen, lives(now)), ([true, false], false));
}

fn tree<'a>(writer: &'a Writer<'a>, from: Option<&Tree>, add: &[&str], remove: &[&str]) -> Tree {
    let mut editor = TreeEditor::new(writer, from).unwrap();
    for path in add {
        let body = match path.split_once(" -> ") {
            Some((_, target)) => Body::Symlink(target.into()),
            None => Body::File(Content::Blob(blob::write_bytes(writer, b"1").unwrap())),
        };
        editor.set(path.split(' ').next().unwrap().as_bytes(), Meta::default(), body).unwrap();
    }
    remove.iter().for_each(|path| editor.remove(path.as_bytes()).unwrap());
    editor.finish().unwrap()
}

fn commit(writer: &Writer, parent: Option<Commit>, tree: Tree) -> Commit {
    let (mut metadata, home) = (BTreeMap::new(), Home::assumed(b"/a/w"));
    record_home(writer, Some(&home), parent.as_slice(), &tree, &mut metadata).unwrap();
    Commit {
        tree,
        metadata,
        parents: Vec::new(),
        generation: 1,
        time: Timestamp::default(),
        author: String::new(),
        message: String::new(),
        machine: None,
        unsettled: Vec::new(),
        attachments: None,
    }
}

#[test]
fn the_recorded_sites_find_what_a_search_finds() {
    const PATHS: [&str; 14] = [
        "v/pyvenv.cfg",
        "v/bin/pip",
        "v/lib/site-packages/x.pth",
        "v/lib/site-packages/x/y.py",
        "usr/bin/tool",
        ".git/HEAD",
        ".git/refs/heads/main.lock",
        ".git/worktrees/t/gitdir",
        "t/.git",
        "run/a\nb/app.pid",
        "in -> /a/w/t",
        "d/in -> /a/w",
        "d/out -> /a/w2",
        "d/e/f",
    ];
    let (dir, task) = (tempfile::tempdir().unwrap(), Task::new("test"));
    let store = Store::try_open(dir.path()).unwrap();
    let (writer, mut random) = (&Writer::dry(store.objects(), &task), fastrand::Rng::with_seed(1));
    // The two that give their neighbours a role come first, as they do in life.
    let mut last = commit(writer, None, tree(writer, None, &["v/pyvenv.cfg", ".git/HEAD"], &[]));
    for _ in 0..60 {
        let add = random.choose_multiple(PATHS, 3);
        let remove = random.choose_multiple(["v/bin", "v/lib", "d", "t", "run", ".git/refs"], 1);
        let next = tree(writer, Some(&last.tree), &add, &remove);
        last = commit(writer, Some(last), next);
        let found = |home: Home| {
            let bound = home.bound(writer, None, &last.tree).unwrap().into_iter();
            bound.map(|(at, _, role)| (at, role)).collect::<BTreeMap<_, _>>()
        };
        assert!(!last.metadata[HOME_KEY].contains('*'));
        assert_eq!(found(Home::of(&last).unwrap()), found(Home::assumed(b"/a/w")));
    }

    let others =
        ["r.git/HEAD", "r.git/index.lock", "r.git/main/Cargo.lock", "usr/bin/tool", "o -> /a/w2"];
    let bound = Home::assumed(b"/a/w").bound(writer, None, &tree(writer, None, &others, &[]));
    let roles: Vec<_> = bound.unwrap().into_iter().map(|(_, _, role)| role).collect();
    assert_eq!(roles, [Role::Lock, Role::PidFile]);

    let many: Vec<_> = (0..2000).map(|number| format!("{number}/link -> /a/w")).collect();
    let many = tree(writer, None, &many.iter().map(String::as_str).collect::<Vec<_>>(), &[]);
    let many = commit(writer, None, many);
    assert_eq!(many.metadata[HOME_KEY], "/a/w\n*");
    assert_eq!(Home::of(&many).unwrap().bound(writer, None, &many.tree).unwrap().len(), 2000);
}
