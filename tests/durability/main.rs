//! Retention, collection and repair, and proof that no fault loses an acknowledged commit.

#[path = "../common/mod.rs"]
mod common;

mod audit_trail;
mod compaction;
mod damage;
mod faults;
mod kills;
mod known_damage;
mod lab;
mod purge;
mod quotas;
mod races;
mod retention;
mod sim_disk;
mod space;
mod tenants;

use serde_json::Value;

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}
