//! A sandbox's network, in namespaces that have no way out.

#[path = "../common/mod.rs"]
mod common;
mod gvisor;
mod world;

mod root {
    mod lifetime;
    mod outbound;
    mod ports;
}
