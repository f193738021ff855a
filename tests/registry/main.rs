//! Images from a real registry on loopback.

#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "made for the tests of remotes")]
#[path = "../remotes/proxy.rs"]
mod proxy;

mod logins;
mod pulls;
mod server;
