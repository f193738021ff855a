//! The table of RPCs. Calls in process and calls over gRPC both go through it, as encoded messages.

use bytes::Bytes;
use prost::Message;
use sbx_proto::{Declared, Reply};

use crate::call::Call;
use crate::grant::Need;
use crate::service::Service;
use crate::{Error, Result};

/// A request message, which names its RPC.
pub trait Rpc: Message + Default + 'static {
    type Reply: Reply;
    const PATH: &'static str;
}

/// One request, one reply.
pub trait Unary: Rpc {}

/// One request, a stream of replies.
pub trait StreamOut: Rpc {}

/// Where a streaming handler sends its replies. It blocks while the caller is behind.
pub(crate) type Sink<'a, T> = &'a mut (dyn FnMut(T) -> Result<()> + Send);

/// Where a streaming handler gets its requests. It also ends when the caller vanishes, so a
/// handler must not take its end as proof that nothing is missing.
pub(crate) type Source<'a, T> = &'a mut (dyn Iterator<Item = Result<T>> + Send);

pub(crate) struct Method {
    pub declared: Declared,
    pub need: Need,
    pub handle: fn(&Service, &Call, Source<Bytes>, Sink<Bytes>) -> Result<()>,
}

/// Declares a gRPC service's RPCs, each with what it needs of the caller, and its handler.
///
/// ```text
/// rpcs! { "Sbx";
///     unary Log(LogRequest) -> LogReply, Read, log::log;
///     stream_out Diff(DiffRequest) -> DiffReply, Read, diff::diff;
///     stream_in Upload(UploadRequest) -> CommitReply, Write, upload::upload;
/// }
/// ```
macro_rules! rpcs {
    ($service:literal; $($shape:ident $name:ident($request:ident) -> $reply:ident, $need:ident, $handler:path;)*) => {
        $(
            impl $crate::Rpc for sbx_proto::$request {
                type Reply = sbx_proto::$reply;
                const PATH: &'static str = concat!("/sbx.v1.", $service, "/", stringify!($name));
            }
            rpcs!(@mark $shape $request);
        )*

        pub(crate) const METHODS: &[$crate::rpc::Method] = &[$(
            $crate::rpc::Method {
                declared: sbx_proto::Declared {
                    path: <sbx_proto::$request as $crate::Rpc>::PATH,
                    request: stringify!($request),
                    reply: stringify!($reply),
                    streams_in: matches!(stringify!($shape).as_bytes(), b"stream_in"),
                    streams_out: matches!(stringify!($shape).as_bytes(), b"stream_out"),
                },
                need: $crate::grant::Need::$need,
                handle: |service, call, source, sink| {
                    $crate::rpc::$shape::<sbx_proto::$request>($handler, service, call, source, sink)
                },
            },
        )*];
    };
    (@mark unary $request:ident) => { impl $crate::Unary for sbx_proto::$request {} };
    (@mark stream_out $request:ident) => { impl $crate::StreamOut for sbx_proto::$request {} };
    (@mark stream_in $request:ident) => {};
}

fn methods() -> impl Iterator<Item = &'static Method> {
    use crate::{audit, handlers, maintenance, merges, mounts, remotes, sandboxes, steps, vms};
    let tables = [
        handlers::METHODS,
        mounts::METHODS,
        vms::METHODS,
        sandboxes::METHODS,
        maintenance::METHODS,
        merges::METHODS,
        audit::METHODS,
        steps::METHODS,
        remotes::METHODS,
    ];
    tables.into_iter().flatten()
}

pub(crate) fn find(path: &str) -> Option<&'static Method> {
    methods().find(|method| method.declared.path == path)
}

pub(crate) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(|error| Error::invalid(format!("malformed message: {error}")))
}

pub(crate) fn encode(message: &impl Message) -> Bytes {
    message.encode_to_vec().into()
}

fn only_request<R: Rpc>(source: Source<Bytes>) -> Result<R> {
    decode(source.next().ok_or_else(|| Error::invalid("the call has no request"))??)
}

fn send(call: &Call, mut reply: impl Reply, sink: Sink<Bytes>) -> Result<()> {
    if let Some(warnings) = reply.warnings_mut() {
        warnings.extend(call.task.take_warnings());
    }
    sink(encode(&reply))
}

pub(crate) fn unary<R: Rpc>(
    handler: impl FnOnce(&Service, &Call, R) -> Result<R::Reply>,
    service: &Service,
    call: &Call,
    source: Source<Bytes>,
    sink: Sink<Bytes>,
) -> Result<()> {
    send(call, handler(service, call, only_request(source)?)?, sink)
}

pub(crate) fn stream_out<R: Rpc>(
    handler: impl FnOnce(&Service, &Call, R, Sink<R::Reply>) -> Result<()>,
    service: &Service,
    call: &Call,
    source: Source<Bytes>,
    sink: Sink<Bytes>,
) -> Result<()> {
    handler(service, call, only_request(source)?, &mut |reply| send(call, reply, sink))
}

pub(crate) fn stream_in<R: Rpc>(
    handler: impl FnOnce(&Service, &Call, Source<R>) -> Result<R::Reply>,
    service: &Service,
    call: &Call,
    source: Source<Bytes>,
    sink: Sink<Bytes>,
) -> Result<()> {
    send(call, handler(service, call, &mut source.map(|bytes| decode(bytes?)))?, sink)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn the_tables_match_the_proto_files() {
        let handled: BTreeSet<_> = super::methods().map(|method| method.declared).collect();
        let declared: BTreeSet<_> = sbx_proto::METHODS.iter().copied().collect();
        let mismatched: Vec<_> = handled.symmetric_difference(&declared).collect();
        assert!(mismatched.is_empty(), "{mismatched:#?}");
    }
}
