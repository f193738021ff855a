//! Finding out which commit did what.

mod bisect;
mod blame;
mod footprint;
mod summary;
mod versions;

pub use bisect::{Bisection, bisect};
pub use blame::{Blame, Origin, blame};
pub(crate) use summary::{Summaries, Summary, summarize_history};
pub(crate) use versions::changed_path;
