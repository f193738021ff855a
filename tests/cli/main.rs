//! The `sbx` command from the outside. With `SBX_TEST_SERVER=1` it forwards to `sbx serve`.

#[path = "../common/mod.rs"]
mod common;

mod ask;
mod edits;

mod capture;
mod checkout;
mod commit;
mod conventions;
mod crashes;
mod diff;
mod fidelity;
mod fork;
mod format;
mod history;
mod ignore;
mod images;
mod manual;
mod model;
mod overlay;
mod refs;
mod rollback;
mod undo;
mod unprivileged;
mod workspaces;
