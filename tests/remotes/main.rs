//! Remotes, export and import, through the command line.

#[path = "../common/mod.rs"]
mod common;

mod annotations;
mod attestations;
mod auto_push;
mod bundles;
mod clones;
mod credentials;
mod damage;
mod encryption;
mod faults;
mod fleet;
mod images;
mod leases;
mod losses;
mod old_history;
mod outages;
mod place;
mod proxy;
mod retention;
mod seaweed;
mod sharing;
mod suite;
mod tars;
mod tls;
mod tokens;
