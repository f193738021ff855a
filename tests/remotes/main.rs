//! Remotes, export and import, through the command line.

#[path = "../common/mod.rs"]
mod common;

mod annotations;
mod bundles;
mod damage;
mod faults;
mod images;
mod leases;
mod losses;
mod place;
mod proxy;
mod seaweed;
mod suite;
mod tars;
mod tls;
mod tokens;
