//! Finding out which commit did what.

mod bisect;
mod blame;
mod footprint;
mod summary;
mod versions;

pub use bisect::Bisection;
pub use blame::{Blame, Origin};
pub(crate) use summary::{Summaries, Summary};
