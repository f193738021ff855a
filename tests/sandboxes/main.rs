//! Sandboxes made from images, with the kind that needs neither KVM nor root.

#[path = "../common/mod.rs"]
mod common;

mod agent;
mod copies;
mod exec;
mod grpc;
mod history;
mod lifecycle;
mod root;
mod run;

use common::{TestEnv, Workspace};

fn container(env: &TestEnv, options: &str) -> Workspace {
    env.sandbox("box", &format!("--kind container {options}"))
}

fn state(sandbox: &Workspace) -> String {
    sandbox.sbx("status").json()["vm_state"].as_str().unwrap().into()
}

/// Runs each test as the suite's own user, and as one who is not root.
macro_rules! for_both_users {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn as_this_user() {
                super::$test(&crate::common::TestEnv::new());
            }

            mod root {
                #[test]
                #[ignore = "needs root"]
                fn as_a_plain_user() {
                    crate::root::as_a_plain_user(super::super::$test);
                }
            }
        }
    )*};
}
use for_both_users;
