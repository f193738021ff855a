//! What is known of a conversation between its events. It is kept out of the operation log, from
//! which a prompt could never be purged.

use std::fs;
use std::path::{Path, PathBuf};

use sbx_store::objects::CommitId;
use sbx_store::{IoContext, Result, Store};
use serde::{Deserialize, Serialize};

use super::{own_file, own_files, replace_file};

const FOLDER: &str = "conversations";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Memory {
    pub turn: u64,
    pub prompt: String,
    /// Of the event that began the turn, until that ends. An agent may run a hook twice.
    pub fingerprint: String,
    /// The last commit that has its transcript, in hex.
    commit: String,
}

fn path(store: &Store, conversation: &str) -> PathBuf {
    own_file(store.path(), FOLDER, conversation.as_bytes())
}

impl Memory {
    pub fn at_turn(turn: u64) -> Self {
        Self { turn, ..Self::default() }
    }

    pub fn load(store: &Store, conversation: &str) -> Self {
        Self::read(&path(store, conversation))
    }

    fn read(path: &Path) -> Self {
        serde_json::from_slice(&fs::read(path).unwrap_or_default()).unwrap_or_default()
    }

    pub fn save(&self, store: &Store, conversation: &str) -> Result<()> {
        self.write(&path(store, conversation))
    }

    fn write(&self, path: &Path) -> Result<()> {
        replace_file(path, &serde_json::to_vec(self).context("write", path)?, false)
    }

    pub fn commit(&self) -> Option<CommitId> {
        self.commit.parse().ok()
    }

    pub fn set_commit(&mut self, id: CommitId) {
        self.commit = id.to_string();
    }
}

/// Drops the last prompt of every conversation.
pub fn forget_prompts(store: &Store) -> Result<()> {
    own_files(store.path(), FOLDER)
        .try_for_each(|path| Memory::at_turn(Memory::read(&path).turn).write(&path))
}
