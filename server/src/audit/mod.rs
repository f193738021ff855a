//! Finding out which commit did what.

mod bisect;
mod blame;

rpcs! { "Audit";
    stream_out Blame(BlameRequest) -> BlameReply, Read, blame::blame;
    unary Bisect(BisectRequest) -> BisectReply, Read, bisect::bisect;
}
