//! S3 and file remotes, and bundles. `docs/remotes.md` has their formats.
//!
//! A remote holds, for one repo or for each of many: immutable packs, indexes that list their objects, and numbered
//! manifests. Every index entry promises all that its object names, so a push stops at what the
//! remote lists and its cost follows the change.

mod address;
mod auto_push;
mod backend;
mod bucket;
pub(crate) mod bundle;
mod catalog;
mod check;
mod cipher;
mod collect;
mod confirm;
mod discover;
mod error;
mod evict;
mod graph;
mod indexes;
mod install;
mod journal;
mod jumps;
mod keychain;
mod keys;
mod lazy;
mod lease;
mod leftovers;
mod manifest;
mod marker;
mod names;
mod notes;
mod packer;
mod peer;
mod prefetch;
mod profile;
mod pull;
mod push;
mod reader;
mod receive;
mod registry;
mod s3;
mod send;
mod share;
mod thin;
mod working_set;

use std::sync::Arc;

pub use address::Address;
pub use auto_push::{AutoPusher, auto_push_failure, auto_push_failures};
pub use backend::Traffic;
pub(crate) use bundle::{read_bundle, write_bundle};
pub use cipher::Key;
pub use collect::{CollectOptions, Collected, collect_remote};
pub use discover::{Discovered, discover};
use error::RemoteError;
pub use evict::{Evicted, cache_size, evict, trim_cache};
pub use keys::{KeyChange, RemoteKeys, remote_keys};
pub use lazy::{has_borrowed, set_ambient_credentials};
pub use lease::renew_leases;
pub use prefetch::{prefetch, prefetch_tree};
pub use profile::Credentials;
pub use pull::{PullOptions, pull};
pub use push::{PushOptions, push};
pub use registry::{
    Remote, RemoteRefs, add_remote, default_remote, remote_refs, remotes, remove_remote,
    set_default_remote, unpushed,
};
use sbx_store::history::{Feature, JUMPS, RefKind, Setting, parse_size, parse_switch};
use sbx_store::objects::CommitId;
use sbx_store::{Result, Store};
pub use thin::{prune_remote, purge_remote};
pub use working_set::working_set_file;

/// The remote that a server pushes the repo's branches to.
const AUTO_PUSH: Setting =
    Setting { key: "auto-push", default: "", check: registry::check_remote_name };
/// Past this size, the store drops data that remotes have.
const CACHE_SIZE: Setting =
    Setting { key: "cache-size", default: "", check: |value| parse_size(value).map(drop) };
/// Of the store alone: whether keys may come from the cloud's metadata service.
const INSTANCE_ROLE: Setting = Setting {
    key: "instance-role",
    default: "false",
    check: |value| parse_switch(value).map(drop),
};

pub(crate) const FEATURE: Feature = Feature {
    settings: &[AUTO_PUSH, CACHE_SIZE, INSTANCE_ROLE],
    repo_tables: &[
        registry::REMOTES.name,
        registry::TRACKED.name,
        registry::DECLINED.name,
        notes::TRACKED_NOTES.name,
        jumps::FOLLOWED.name,
        jumps::PULLED.name,
        JUMPS.name,
    ],
    refetch: pull::refetch,
    forget_copies: lazy::forget_fetched,
    ..Feature::IDLE
};

/// A remote of a repo, and the keys to it.
#[derive(Clone, Copy)]
pub struct OnRemote<'a> {
    pub repo: &'a str,
    /// The repo's only remote, or `origin`, by default.
    pub remote: Option<&'a str>,
    pub credentials: &'a Credentials,
}

/// What a push or a pull did.
#[derive(Clone, Debug, Default)]
pub struct Transferred {
    pub remote: String,
    /// Every branch asked for, moved or not, and the tags that changed.
    pub refs: Vec<Moved>,
    pub commits: u64,
    pub traffic: Traffic,
}

/// A ref on the receiving side.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Moved {
    pub kind: RefKind,
    pub name: String,
    pub old: Option<CommitId>,
    pub new: Option<CommitId>,
}

/// Runs whenever a store is opened, and reads nothing.
pub(crate) fn attach(store: &Store) -> Result<()> {
    let pins = Arc::clone(&store.pins);
    let held = Box::new(move || pins.lock().keys().map(|(id, ..)| *id).collect());
    store
        .objects()
        .fallback
        .get_or_init(|| Box::new(lazy::Fallback { lender: store.extension(), held }));
    Ok(())
}
