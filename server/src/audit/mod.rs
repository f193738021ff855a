//! Finding out which commit did what.

mod bisect;
mod blame;

use std::sync::Arc;

use sbx_store::Store;

use crate::Result;
use crate::area::Area;

rpcs! { "Audit";
    stream_out Blame(BlameRequest) -> BlameReply, Read, blame::blame;
    unary Bisect(BisectRequest) -> BisectReply, Read, bisect::bisect;
}

pub(crate) struct State;

impl State {
    pub fn new(_store: &Arc<Store>) -> Result<Self> {
        Ok(Self)
    }
}

impl Area for State {}
