//! Sandboxes made from images: what all kinds share, and the kinds that need no KVM.

mod error;
mod files;
mod runtime;
mod spec;

pub use error::{SandboxError, from_agent};
pub use files::apply;
pub use runtime::{Boot, Check, Runtime};
pub use spec::{Settings, Spec};
