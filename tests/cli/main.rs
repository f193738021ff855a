//! The `sbx` command from the outside. With `SBX_TEST_SERVER=1` it forwards to `sbx serve`.

#[path = "../common/mod.rs"]
mod common;
