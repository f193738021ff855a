//! The commits that the holder reads, which every server pins before it does anything else.
//!
//! A lease is listed before it is asked for, and struck off before it is returned. So whenever a
//! new server takes the list, it has every lease that an earlier one has granted.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bstr::BString;
use parking_lot::Mutex;
use sbx_store::Result;
use sbx_store::objects::{Commit, CommitId, Tree};

use super::Server;
use crate::protocol::Query;

pub struct Leases {
    server: Arc<Server>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    listed: HashMap<u64, CommitId>,
    /// The latest for each commit, which later users share.
    granted: HashMap<CommitId, Weak<Lease>>,
    issued: u64,
}

/// A commit whose contents no collection removes while this lives.
pub struct Lease {
    pub id: CommitId,
    pub tree: Tree,
    _listing: Listing,
}

struct Listing {
    leases: Arc<Leases>,
    number: u64,
}

impl Leases {
    pub(super) fn new(server: &Arc<Server>) -> Self {
        // A server may still hear from the holder before this one.
        let state = State { issued: u64::from(std::process::id()) << 40, ..State::default() };
        Self { server: Arc::clone(server), state: Mutex::new(state) }
    }

    pub fn take(self: &Arc<Self>, id: CommitId) -> Result<Arc<Lease>> {
        let mut state = self.state.lock();
        if let Some(lease) = state.granted.get(&id).and_then(Weak::upgrade) {
            return Ok(lease);
        }
        state.issued += 1;
        let listing = Listing { leases: Arc::clone(self), number: state.issued };
        state.listed.insert(listing.number, id);
        drop(state);
        let commit: BString = self.server.ask(&Query::Lease(listing.number, id))?;
        let tree = Commit::decode(id, &commit)?.tree;
        let lease = Arc::new(Lease { id, tree, _listing: listing });
        self.state.lock().granted.insert(id, Arc::downgrade(&lease));
        Ok(lease)
    }

    pub(super) fn all(&self) -> Vec<(u64, CommitId)> {
        self.state.lock().listed.iter().map(|(number, id)| (*number, *id)).collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.lock().listed.is_empty()
    }

    /// A purge gives commits other trees.
    pub(super) fn forget_copies(&self) {
        self.state.lock().granted.clear();
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut state = self.leases.state.lock();
        if let Some(id) = state.listed.remove(&self.number)
            && state.granted.get(&id).is_some_and(|lease| lease.strong_count() == 0)
        {
            state.granted.remove(&id);
        }
        drop(state);
        self.leases.server.tell(&Query::Return(self.number));
    }
}
