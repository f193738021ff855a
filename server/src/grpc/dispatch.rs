//! Carries one gRPC call to its blocking handler, with back-pressure both ways.

mod replay;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use sbx_proto::WatchProgressRequest;
use sbx_store::Task;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codegen::http;
use tonic::server::Grpc;
use tonic::service::Routes;
use tonic::{Code, Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower::ServiceExt;

pub(crate) use self::replay::forget_replies;
use super::greetings::Greetings;
use super::metrics::Metrics;
use super::{CALL_ID_HEADER, CALLS, POLL, RawCodec, ServeOptions, auth};
use crate::call::Call;
use crate::grant::Need;
use crate::rpc::{self, Method};
use crate::service::{Admission, Service};
use crate::{Error, ErrorKind, Result, Rpc};

const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// What a message counts for at least, so that an endless stream of empty ones ends too.
const MIN_MESSAGE_COST: u64 = 64;
const HEALTH_PATH: &str = "/grpc.health.v1.Health/";

type Replies = BoxStream<'static, Result<Bytes, Status>>;

pub(super) struct Front {
    pub service: Arc<Service>,
    pub metrics: Metrics,
    pub greetings: Greetings,
    /// Health and reflection.
    standard: Routes,
    stall_timeout: Duration,
    max_upload_bytes: u64,
}

pub(super) struct Health(HealthReporter);

impl Health {
    async fn set(&self, status: ServingStatus) {
        let services = sbx_proto::METHODS.iter().filter_map(|method| method.path.split('/').nth(1));
        for name in services.chain([""]) {
            self.0.set_service_status(name, status).await;
        }
    }

    pub async fn stop_serving(&self) {
        self.set(ServingStatus::NotServing).await;
    }
}

impl Front {
    pub async fn new(service: Arc<Service>, options: &ServeOptions) -> Result<(Arc<Self>, Health)> {
        let (reporter, health_service) = tonic_health::server::health_reporter();
        let health = Health(reporter);
        health.set(ServingStatus::Serving).await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(sbx_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
        };
        let standard = Routes::new(health_service)
            .add_service(reflection().build_v1().map_err(Error::failed)?)
            .add_service(reflection().build_v1alpha().map_err(Error::failed)?)
            .prepare();
        let front = Self {
            service,
            metrics: Metrics::default(),
            greetings: Greetings::default(),
            standard,
            stall_timeout: options.stall_timeout,
            max_upload_bytes: options.max_upload_bytes,
        };
        Ok((Arc::new(front), health))
    }

    pub async fn route(self: Arc<Self>, request: http::Request<Body>) -> http::Response<Body> {
        let path = request.uri().path();
        let Some(method) = rpc::find(path) else {
            // Load balancers ask for health, and hold no token.
            if !path.starts_with(HEALTH_PATH)
                && let Err(error) = auth::authenticate(&self.service, &request)
            {
                return Status::from(error).into_http();
            }
            let Ok(response) = self.standard.clone().oneshot(request).await;
            return response;
        };
        let started = Instant::now();
        let admitted = self.admit(method, &request);
        self.greetings.note(&request, admitted.is_ok());
        let (call, admission) = match admitted {
            Ok(admitted) => admitted,
            Err(error) => {
                self.record(method, "", started, Some(&error));
                return Status::from(error).into_http();
            }
        };
        let is_command = request.headers().get(CALLS.0).is_some_and(|value| value == CALLS.1);
        let waits_for_reader = is_command && call.token_name().is_none();
        let mut running = Some(Running {
            front: self,
            method,
            call,
            started,
            waits_for_reader,
            _admission: admission,
        });
        let handler = tower::service_fn(move |request: tonic::Request<Streaming<Bytes>>| {
            let running = running.take().expect("tonic calls a handler once");
            running.start(request.into_inner())
        });
        Grpc::new(RawCodec)
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
            .streaming(handler, request)
            .await
    }

    fn admit(&self, method: &Method, request: &http::Request<Body>) -> Result<(Call, Admission)> {
        let call = auth::authenticate(&self.service, request)?;
        call.require(method.need)?;
        let call = replay::identify(call, method, request.headers())?;
        let id = request.headers().get(CALL_ID_HEADER).and_then(|id| id.to_str().ok());
        // A watcher that is sent with the same header must not find itself.
        let id = id.filter(|_| method.declared.path != WatchProgressRequest::PATH);
        let admission = self.service.admit(&call, id.unwrap_or_default())?;
        // A revocation between the look-up and the admission would not have found this call.
        if call.token_name().is_some() {
            auth::authenticate(&self.service, request)?;
        }
        Ok((call, admission))
    }

    fn record(&self, method: &Method, actor: &str, started: Instant, error: Option<&Error>) {
        let (path, elapsed) = (method.declared.path, started.elapsed());
        let code = error.map_or(Code::Ok, |error| error.kind().code());
        self.metrics.count_call(path, code, elapsed);
        let millis = elapsed.as_micros() as f64 / 1e3;
        match error {
            None if method.need == Need::Read => {
                tracing::debug!(method = path, actor, millis, ?code, "call")
            }
            None => tracing::info!(method = path, actor, millis, ?code, "call"),
            Some(error) if matches!(code, Code::Internal | Code::DataLoss) => {
                tracing::error!(
                    method = path,
                    actor,
                    millis,
                    ?code,
                    error = error.message(),
                    "call"
                );
            }
            Some(error) => {
                tracing::info!(method = path, actor, millis, ?code, error = error.message(), "call")
            }
        }
    }
}

/// An admitted call. A drain waits for it to be dropped.
struct Running {
    front: Arc<Front>,
    method: &'static Method,
    call: Call,
    started: Instant,
    /// The owner's own command, whose output may go to a pager.
    waits_for_reader: bool,
    _admission: Admission,
}

/// Dropped with the response, as it is when the caller cancels, vanishes or passes its deadline.
struct CancelOnDrop(Task);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Running {
    async fn start(self, requests: Streaming<Bytes>) -> Result<tonic::Response<Replies>, Status> {
        let cancel = CancelOnDrop(self.call.task.clone());
        let streams_out = self.method.declared.streams_out;
        let (sender, receiver) = mpsc::channel(2);
        let handler = tokio::task::spawn_blocking(move || self.run(requests, &sender));
        let ending = stream::once(async move {
            let _cancel = cancel;
            handler.await.unwrap_or_else(|error| Err(Error::failed(error))).err()
        });
        let failure =
            ending.filter_map(|error| std::future::ready(error.map(|error| Err(error.into()))));
        let replies = ReceiverStream::new(receiver).map(Ok).chain(failure).boxed();
        if streams_out {
            return Ok(tonic::Response::new(replies));
        }
        // tonic enforces a deadline only until the response starts.
        let reply: Vec<Bytes> = replies.try_collect().await?;
        Ok(tonic::Response::new(stream::iter(reply).map(Ok).boxed()))
    }

    fn run(self, mut requests: Streaming<Bytes>, replies: &mpsc::Sender<Bytes>) -> Result<()> {
        let runtime = Handle::current();
        let mut uploaded = 0;
        let mut source = std::iter::from_fn(|| {
            runtime.block_on(self.receive(&mut requests, &mut uploaded)).transpose()
        });
        let mut sink = |reply| runtime.block_on(self.send(replies, reply));
        let handle =
            || replay::run(&self.front.service, self.method, &self.call, &mut source, &mut sink);
        let result = catch_unwind(AssertUnwindSafe(handle)).unwrap_or_else(|_| {
            Err(Error::failed("the server hit a bug; its log has the details"))
        });
        self.front.record(self.method, self.call.task.actor(), self.started, result.as_ref().err());
        result
    }

    async fn receive(
        &self,
        requests: &mut Streaming<Bytes>,
        uploaded: &mut u64,
    ) -> Result<Option<Bytes>> {
        let patience = self.front.stall_timeout;
        let Some(message) =
            self.patiently("sent", patience, requests.message()).await?.map_err(unreadable)?
        else {
            return Ok(None);
        };
        self.front.metrics.count_received(message.len());
        *uploaded += MIN_MESSAGE_COST.max(message.len() as u64);
        let limit = self.front.max_upload_bytes;
        if !self.method.declared.streams_in {
            if self
                .patiently("sent", patience, requests.message())
                .await?
                .map_err(unreadable)?
                .is_some()
            {
                return Err(Error::invalid("this method takes one request, but more were sent"));
            }
        } else if *uploaded > limit {
            let message = format!("the upload is past this server's limit of {} MiB", limit >> 20);
            return Err(Error::new(ErrorKind::Exhausted, message).with_detail("limit", limit));
        }
        Ok(Some(message))
    }

    async fn send(&self, replies: &mpsc::Sender<Bytes>, reply: Bytes) -> Result<()> {
        self.front.metrics.count_sent(reply.len());
        let patience = if self.waits_for_reader { Duration::MAX } else { self.front.stall_timeout };
        // A single reply reports work that is done, so it is sent even to a cancelled call.
        let sent = match self.method.declared.streams_out {
            true => self.patiently("read", patience, replies.send(reply)).await?,
            false => replies.send(reply).await,
        };
        sent.map_err(|_| sbx_store::Error::Cancelled.into())
    }

    /// Waits on the client, until it stalls or the call is cancelled.
    async fn patiently<T>(
        &self,
        verb: &str,
        limit: Duration,
        future: impl Future<Output = T>,
    ) -> Result<T> {
        let mut future = std::pin::pin!(future);
        let since = Instant::now();
        while since.elapsed() < limit {
            self.call.task.check()?;
            if let Ok(output) = timeout(POLL, &mut future).await {
                return Ok(output);
            }
        }
        let message = format!("the client {verb} nothing for {} s", limit.as_secs());
        Err(Error::new(ErrorKind::TimedOut, message).with_reason("STALLED"))
    }
}

fn unreadable(status: Status) -> Error {
    match status.code() {
        Code::OutOfRange | Code::ResourceExhausted => Error::new(
            ErrorKind::Exhausted,
            format!("a message is past the limit of {} MiB", MAX_MESSAGE_BYTES >> 20),
        )
        .with_detail("limit", MAX_MESSAGE_BYTES)
        .with_hint("stream the data in smaller pieces"),
        _ => Error::invalid(format!("cannot read the request: {}", status.message())),
    }
}
