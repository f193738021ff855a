//! Sandboxes of the kind `gvisor`, under a real `runsc`.

#[path = "../common/mod.rs"]
mod common;

mod gvisor {
    mod faults;
    mod history;
    mod lifecycle;
    mod others;
    mod web;
}

use common::{MIB, PAGE, TestEnv, Workspace, noise};

/// It has a process that keeps a sum in its memory alone.
fn counting(env: &TestEnv, options: &str) -> Workspace {
    let sandbox = env.sandbox("box", &format!("--kind gvisor -w /work {options}"));
    sandbox.exec("--no-commit", "mkfifo /dev/shm/ask /dev/shm/say").ok();
    // They stay open, since a checkpoint interrupts a wait to open one.
    let script = "sum=0; while read n; do echo $((sum += n)); done <>/dev/shm/ask 1<>/dev/shm/say";
    sandbox.exec("--detach", script).ok();
    sandbox
}

/// Returns the new sum, and commits nothing.
#[track_caller]
fn add(sandbox: &Workspace, number: u32) -> u32 {
    let script = format!("echo {number} >/dev/shm/ask; head -1 /dev/shm/say");
    sandbox.exec("--no-commit --timeout 60s", &script).line().parse().unwrap()
}

#[track_caller]
fn inside(sandbox: &Workspace, script: &str) -> String {
    sandbox.exec("--no-commit", script).ok()
}

fn state(sandbox: &Workspace) -> String {
    sandbox.sbx("status").json()["vm_state"].as_str().unwrap().into()
}

#[test]
fn a_file_of_pages_in_any_directory_is_stored_by_the_page() {
    let env = TestEnv::new();
    let (image, mut pages) = (env.workspace("image"), noise(1, 8 * MIB));
    image.write("pages.img", &pages);
    image.commit("first");
    pages.iter_mut().step_by(16 * PAGE as usize).for_each(|byte| *byte ^= 1);
    pages.drain(..PAGE as usize);
    image.write("pages.img", &pages);
    let stored = image.sbx("commit").json()["stats"]["stored_bytes"].as_u64().unwrap();
    assert!(stored < 64 << 10, "{stored}");
    assert!(image.sbx("cat HEAD:pages.img").bytes() == pages);
}
