//! The sbx.v1 gRPC API and its generated code.

pub mod json;

#[allow(clippy::large_enum_variant)] // The shape of generated code is not ours to choose.
mod generated {
    include!(concat!(env!("OUT_DIR"), "/sbx.v1.rs"));
}

pub use generated::*;

/// The encoded `FileDescriptorSet` of the package, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// An RPC as the `.proto` files declare it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Declared {
    pub path: &'static str,
    pub request: &'static str,
    pub reply: &'static str,
    pub streams_in: bool,
    pub streams_out: bool,
}

/// Every RPC of the package.
pub const METHODS: &[Declared] = include!(concat!(env!("OUT_DIR"), "/methods.rs"));

/// What replies have in common, so that warnings and paging are each written once.
pub trait Reply: prost::Message + serde::Serialize + Default + 'static {
    /// The `warnings` field, if there is one.
    fn warnings_mut(&mut self) -> Option<&mut Vec<String>> {
        None
    }

    /// How many items a page holds: the length of its first list.
    fn listed(&self) -> usize {
        0
    }

    /// Takes the `next_page_token` field. Empty on the last page.
    fn take_next_page(&mut self) -> String {
        String::new()
    }

    /// Appends the lists of a later page or stream message to this one's.
    fn absorb(&mut self, later: &Self) {
        self.merge(later.encode_to_vec().as_slice())
            .expect("a message decodes from its own encoding");
    }
}

/// A request with the fields `page_token` and `page_size`.
pub trait PagedRequest: Clone {
    fn set_page(&mut self, token: String, size: u32);
}

include!(concat!(env!("OUT_DIR"), "/conventions.rs"));
