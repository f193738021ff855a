//! Pages of lists, and batches of streams, that stay under gRPC's usual 4 MiB for a message.

use prost::Message;

use crate::{Error, Result};

const DEFAULT_ITEMS: usize = 1000;
const MAX_ITEMS: usize = 10_000;
const MAX_BYTES: usize = 2 << 20;

/// How much data one message of a stream carries.
pub(crate) const PIECE_BYTES: usize = 1 << 20;

/// How many items a request's `page_size` stands for.
pub(crate) fn size(page_size: u32) -> usize {
    if page_size == 0 { DEFAULT_ITEMS } else { MAX_ITEMS.min(page_size as usize) }
}

/// One page being filled. A token is the key of the first item of the next page.
pub(crate) struct Page<T> {
    /// The key to start from; empty on the first page.
    pub start: Vec<u8>,
    pub items: Vec<T>,
    pub next_token: String,
    size: usize,
    bytes: usize,
}

impl<T: Message> Page<T> {
    pub fn new(page_size: u32, page_token: &str) -> Result<Self> {
        Ok(Self {
            start: hex::decode(page_token).map_err(|_| bad_token())?,
            items: Vec::new(),
            next_token: String::new(),
            size: size(page_size),
            bytes: 0,
        })
    }

    /// How many items to fetch: one more than fit, to learn where the next page starts.
    pub fn wanted(&self) -> usize {
        self.size + 1
    }

    pub fn is_full(&self) -> bool {
        self.items.len() >= self.size || self.bytes >= MAX_BYTES
    }

    /// Adds an item, or if the page is full makes its key the token and returns false.
    pub fn push(&mut self, key: &[u8], item: T) -> bool {
        if self.is_full() {
            self.next_token = hex::encode(key);
            return false;
        }
        self.bytes += item.encoded_len();
        self.items.push(item);
        true
    }

    /// Fills the page from items in key order, skipping those of earlier pages.
    pub fn fill<K: AsRef<[u8]>>(mut self, items: impl IntoIterator<Item = (K, T)>) -> Self {
        for (key, item) in items {
            if key.as_ref() >= &self.start[..] && !self.push(key.as_ref(), item) {
                break;
            }
        }
        self
    }
}

pub(crate) fn bad_token() -> Error {
    Error::invalid("the page token is not one that this list gave out")
}
