//! A sandbox's network.
//!
//! Each sandbox has a network namespace whose one link leads to a gateway: a process with no
//! privileges that speaks TCP/IP to the sandbox, and opens ordinary sockets on the host for the
//! connections that the policy lets pass. The host gets no interface, route or firewall rule.
//! A sandbox with a kernel of its own but no network card is linked by pipes instead.

mod control;
mod error;
pub mod gateway;
pub mod inside;
pub mod link;
pub mod mux;
#[cfg(test)]
mod mux_tests;
mod policy;
mod spec;

pub use control::{Network, Status};
pub use error::{Error, Result};
pub use link::{Link, TAP, check_host};
pub use policy::Allow;
pub use spec::{Access, Publish, Spec};

/// For the sandbox's `/etc/resolv.conf`.
pub const RESOLV_CONF: &str = "nameserver 10.0.2.2\n";
pub const SANDBOX_MAC_TEXT: &str = "02:73:62:78:00:0f";

#[test]
fn the_texts_name_the_same_addresses() {
    assert_eq!(RESOLV_CONF, format!("nameserver {}\n", inside::GATEWAY_ADDRESS));
    assert_eq!(SANDBOX_MAC_TEXT, inside::SANDBOX_MAC.map(|byte| format!("{byte:02x}")).join(":"));
}
