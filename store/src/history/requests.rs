//! The answers that repeated requests get.

use serde::{Deserialize, Serialize};

use crate::objects::{CommitId, Timestamp};
use crate::storage::Table;

/// By repo and request id.
pub const REQUESTS: Table<Answered> = Table::new("request");

#[derive(Serialize, Deserialize)]
pub struct Answered {
    pub fingerprint: String,
    pub time: Timestamp,
    pub id: CommitId,
    pub branch: Option<String>,
    pub created: bool,
}
