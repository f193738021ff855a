//! Counters, and their Prometheus text format over HTTP.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::{Stream, StreamExt};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tonic::Code;

use super::dispatch::Front;
use crate::VERSION;
use crate::service::Service;

const BUCKET_SECONDS: [f64; 11] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0];

#[derive(Default)]
pub(super) struct Metrics {
    methods: Mutex<BTreeMap<&'static str, MethodMetrics>>,
    received_bytes: AtomicU64,
    sent_bytes: AtomicU64,
}

#[derive(Default)]
struct MethodMetrics {
    by_code: BTreeMap<i32, u64>,
    /// Cumulative, as Prometheus has them.
    buckets: [u64; BUCKET_SECONDS.len()],
    seconds: f64,
}

impl Metrics {
    pub fn count_call(&self, path: &'static str, code: Code, elapsed: Duration) {
        let seconds = elapsed.as_secs_f64();
        let mut methods = self.methods.lock();
        let method = methods.entry(path.trim_start_matches('/')).or_default();
        *method.by_code.entry(code as i32).or_default() += 1;
        method.seconds += seconds;
        for (count, bound) in method.buckets.iter_mut().zip(BUCKET_SECONDS) {
            *count += u64::from(seconds <= bound);
        }
    }

    pub fn count_received(&self, bytes: usize) {
        self.received_bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn count_sent(&self, bytes: usize) {
        self.sent_bytes.fetch_add(bytes as u64, Relaxed);
    }

    fn render(&self, service: &Service, out: &mut String) -> fmt::Result {
        describe(out, "sbx_build_info", "gauge", "The server's version.")?;
        writeln!(out, "sbx_build_info{{version=\"{VERSION}\"}} 1")?;
        let free = rustix::fs::statvfs(&service.store_dir)
            .map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        for (name, kind, help, value) in [
            ("sbx_calls_running", "gauge", "Calls in progress.", service.activity().0 as u64),
            (
                "sbx_operations_total",
                "counter",
                "Operations in the store's log.",
                service.store.records().newest(),
            ),
            (
                "sbx_received_bytes_total",
                "counter",
                "Bytes of requests.",
                self.received_bytes.load(Relaxed),
            ),
            ("sbx_sent_bytes_total", "counter", "Bytes of replies.", self.sent_bytes.load(Relaxed)),
            (
                "sbx_auto_push_failing_repos",
                "gauge",
                "Repos whose last automatic push failed.",
                sbx_sync::remote::auto_push_failures(&service.store),
            ),
            ("sbx_disk_free_bytes", "gauge", "Room left on the store's filesystem.", free),
        ] {
            describe(out, name, kind, help)?;
            writeln!(out, "{name} {value}")?;
        }
        let methods = self.methods.lock();
        describe(out, "sbx_calls_total", "counter", "Finished calls.")?;
        for (name, method) in methods.iter() {
            for (&code, count) in &method.by_code {
                writeln!(
                    out,
                    "sbx_calls_total{{method=\"{name}\",code=\"{:?}\"}} {count}",
                    Code::from(code)
                )?;
            }
        }
        describe(out, "sbx_call_seconds", "histogram", "How long calls took.")?;
        for (name, method) in methods.iter() {
            let total: u64 = method.by_code.values().sum();
            for (count, bound) in method.buckets.iter().zip(BUCKET_SECONDS) {
                writeln!(
                    out,
                    "sbx_call_seconds_bucket{{method=\"{name}\",le=\"{bound}\"}} {count}"
                )?;
            }
            writeln!(out, "sbx_call_seconds_bucket{{method=\"{name}\",le=\"+Inf\"}} {total}")?;
            writeln!(out, "sbx_call_seconds_sum{{method=\"{name}\"}} {}", method.seconds)?;
            writeln!(out, "sbx_call_seconds_count{{method=\"{name}\"}} {total}")?;
        }
        Ok(())
    }
}

fn describe(out: &mut String, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")
}

pub(super) async fn serve(connections: impl Stream<Item = TcpStream>, front: Arc<Front>) {
    let mut connections = std::pin::pin!(connections);
    while let Some(connection) = connections.next().await {
        let front = Arc::clone(&front);
        let answer = hyper::service::service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&front, &request)))
        });
        // The timer switches on hyper's limit on how long a request's head may take.
        tokio::spawn(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(connection), answer),
        );
    }
}

fn respond<B>(front: &Front, request: &Request<B>) -> Response<String> {
    let mut response = Response::new(String::new());
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
    if request.uri().path() != "/metrics" {
        *response.status_mut() = StatusCode::NOT_FOUND;
    } else if front.metrics.render(&front.service, response.body_mut()).is_err() {
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
    }
    response
}
