//! A call with a request id takes effect once, however often it is sent.
//!
//! Each id has a note in the store's folder, made before the call and given its reply after it. If
//! the server dies in between, the log tells whether the call got anywhere.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::iter;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use sbx_proto::{CreateTokenRequest, ReadProcessRequest, RunRequest, WriteProcessRequest};
use sbx_store::storage::{Operation, key};
use sbx_store::{IoContext, Store};
use sbx_work::merge::SETTLING;
use tonic::codegen::http::HeaderMap;

use crate::call::Call;
use crate::grant::Need;
use crate::rpc::{Method, Sink, Source};
use crate::service::Service;
use crate::{Error, ErrorKind, Result, Rpc};

const HEADER: &str = "sbx-request-id";
const MAX_ID_BYTES: usize = 1024;
const KEPT_FOR: Duration = Duration::from_secs(600);
/// For a stream that was cut short, whose last sign of life may be its start.
const KEPT_UNANSWERED_FOR: Duration = Duration::from_secs(86_400);
const FOLDER: &str = "requests";
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// These have offsets, which make a repeat harmless.
const REPEATABLE: [&str; 2] = [ReadProcessRequest::PATH, WriteProcessRequest::PATH];

/// Protobuf merges messages that follow one another, so a note grows by appending.
#[derive(Message)]
struct Note {
    /// Of the method and its first message.
    #[prost(bytes, tag = 1)]
    fingerprint: Vec<u8>,
    /// The newest operation before the call.
    #[prost(uint64, tag = 2)]
    since: u64,
    /// A stream had begun.
    #[prost(bool, tag = 3)]
    has_begun: bool,
    /// Of a stream, only the last.
    #[prost(bytes, optional, tag = 4)]
    reply: Option<Vec<u8>>,
}

/// Gives `call` the id in `headers`, if its method changes anything.
pub(super) fn identify(mut call: Call, method: &Method, headers: &HeaderMap) -> Result<Call> {
    let needs_one = method.need > Need::Read && !REPEATABLE.contains(&method.declared.path);
    let Some(id) = headers.get(HEADER).filter(|id| needs_one && !id.is_empty()) else {
        return Ok(call);
    };
    if id.len() > MAX_ID_BYTES {
        return Err(sbx_store::Error::limit("the length of a request id", MAX_ID_BYTES).into());
    }
    // A token that was made again under its name may have fewer rights.
    let caller = format!("{:?} {:?}", call.token_name(), call.token_made());
    let name = blake3::hash(&key(&[caller.as_bytes(), id.as_bytes()]));
    call.task = call.task.for_request(&name.to_hex()[..32]);
    Ok(call)
}

pub(super) fn run(
    service: &Service,
    method: &Method,
    call: &Call,
    source: Source<Bytes>,
    sink: Sink<Bytes>,
) -> Result<()> {
    let Some(name) = call.task.request() else { return service.run(method, call, source, sink) };
    let (store, path) = (&service.store, method.declared.path);
    let first = source.next().transpose()?.unwrap_or_default();
    let fingerprint = blake3::hash(&key(&[path.as_bytes(), &first])).as_bytes().to_vec();
    let folder = store.path().join(FOLDER);
    fs::create_dir_all(&folder).context("create", &folder)?;
    sweep(store);

    let _alone = store.locks.take(&call.task, lock_name(name.as_bytes()))?;
    let file = folder.join(name);
    let append = |note: Note| {
        let open = File::options().create(true).append(true).open(&file);
        open.and_then(|mut open| open.write_all(&note.encode_to_vec())).context("write", &file)
    };
    let earlier = match fs::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Note::default(),
        read => Note::decode(&*read.context("read", &file)?).map_err(Error::failed)?,
    };
    match earlier {
        earlier if earlier.fingerprint.is_empty() => {
            append(Note { fingerprint, since: store.records().newest(), ..Note::default() })?;
        }
        earlier if earlier.fingerprint != fingerprint => {
            return Err(Error::refused("this request id was used for another request"));
        }
        Note { reply: Some(reply), .. } => return sink(reply.into()),
        Note { has_begun: true, .. } => return Err(already_done()),
        Note { since, .. } => {
            if let Some(done) = effect(service, path, name, since)? {
                let error = already_done().with_detail("operation", done.number);
                return Err(error.with_detail("repo", done.intent.repo.unwrap_or_default()));
            }
        }
    }

    let mut last = None;
    let source = &mut iter::once(Ok(first)).chain(source);
    service.run(method, call, source, &mut |reply| {
        let is_first = last.replace(reply.clone()).is_none();
        if !method.declared.streams_out {
            return Ok(());
        } else if is_first {
            append(Note { has_begun: true, ..Note::default() })?;
        }
        sink(reply)
    })?;
    let last = last.unwrap_or_default();
    // A token's secret is kept nowhere. If the note stays without its reply, the log answers.
    if path != CreateTokenRequest::PATH {
        let _ = append(Note { reply: Some(last.to_vec()), ..Note::default() });
    }
    if method.declared.streams_out { Ok(()) } else { sink(last) }
}

fn already_done() -> Error {
    Error::new(ErrorKind::Exists, "this request has taken effect, but its reply is lost")
        .with_reason("ALREADY_DONE")
        .with_hint("read the present state instead of sending it again")
}

/// The last operation that the request logged, but for those that only prepare its work.
fn effect(service: &Service, path: &str, name: &str, since: u64) -> Result<Option<Operation>> {
    let records = service.store.records();
    for number in (since + 1..=records.newest()).rev() {
        let Some(operation) = records.operation(number)?.map(|it| it.operation) else { continue };
        let command = &operation.intent.command;
        let prepares = command == "save"
            || (matches!(&**command, "merge" | "revert")
                && operation.intent.description == SETTLING)
            || (path == RunRequest::PATH && command != "run");
        if !prepares && operation.intent.request.as_deref() == Some(name) {
            return Ok(Some(operation));
        }
    }
    Ok(None)
}

fn lock_name(request: &[u8]) -> Vec<u8> {
    key(&[b"request", request])
}

fn notes(store: &Store) -> impl Iterator<Item = DirEntry> {
    fs::read_dir(store.path().join(FOLDER)).into_iter().flatten().flatten()
}

fn read(entry: &DirEntry) -> Option<Note> {
    Note::decode(&*fs::read(entry.path()).ok()?).ok()
}

/// A reply may quote a file, as a conflict does. Repeats of those requests still do nothing.
pub(crate) fn forget_replies(store: &Store) -> Result<()> {
    for entry in notes(store) {
        if let Some(note) = read(&entry).filter(|note| note.reply.is_some()) {
            let note = Note { has_begun: true, reply: None, ..note };
            let (next, path) = (store.layout().temporary(), entry.path());
            let written = fs::write(&next, note.encode_to_vec());
            written.and_then(|()| fs::rename(&next, &path)).context("write", &path)?;
        }
    }
    Ok(())
}

fn sweep(store: &Store) {
    static SWEPT: Mutex<Option<Instant>> = Mutex::new(None);
    let Some(mut swept) = SWEPT.try_lock() else { return };
    if swept.is_some_and(|time| time.elapsed() < SWEEP_INTERVAL) {
        return;
    }
    *swept = Some(Instant::now());
    for entry in notes(store) {
        let age =
            entry.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        let was_cut_short = || read(&entry).is_some_and(|it| it.has_begun && it.reply.is_none());
        if age > Some(KEPT_FOR)
            && !store.locks.is_taken(&lock_name(entry.file_name().as_encoded_bytes()))
            && (age > Some(KEPT_UNANSWERED_FOR) || !was_cut_short())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
