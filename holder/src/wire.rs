//! Messages on a Unix socket: one asks, and the other replies.
//!
//! ```text
//! | version: u16 | is a failure: u16 | length: u32 | body |    with up to four descriptors
//! ```

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use sbx_store::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Failure, HolderError};
use crate::protocol::VERSION;

const HEADER_BYTES: usize = 8;
/// One read of this size brings most messages.
const USUAL_BYTES: usize = 512;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

/// What a request that succeeded is answered with.
pub struct Reply {
    body: Vec<u8>,
    pub(crate) descriptor: Option<Arc<OwnedFd>>,
}

impl Reply {
    pub fn of(value: impl Serialize) -> Result<Self> {
        let body = rmp_serde::to_vec(&value).map_err(garbled)?;
        Ok(Self { body, descriptor: None })
    }
}

fn garbled(error: impl ToString) -> Error {
    HolderError::Garbled(error.to_string()).into()
}

pub(crate) struct Message {
    bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Message {
    /// Its body, or the failure that it reports.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T> {
        let field = |at: usize| u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]);
        let body = &self.bytes[HEADER_BYTES..];
        match (field(0), field(2)) {
            (VERSION, 0) => rmp_serde::from_slice(body).map_err(garbled),
            (VERSION, _) => Err(rmp_serde::from_slice::<Failure>(body).map_err(garbled)?.into()),
            (other, _) => Err(HolderError::OtherVersion(other).into()),
        }
    }
}

pub(crate) struct Channel(pub UnixStream);

impl Channel {
    /// If the socket has a read timeout, `goes_on` is asked each time it passes.
    pub fn call(
        &self,
        request: &impl Serialize,
        descriptors: &[BorrowedFd],
        goes_on: impl Fn() -> bool,
    ) -> io::Result<Message> {
        self.send(false, &rmp_serde::to_vec(request).map_err(io::Error::other)?, descriptors)?;
        self.receive(goes_on)
    }

    /// Replies to requests until the other side is gone.
    pub fn serve<R: DeserializeOwned>(
        &self,
        mut answer: impl FnMut(R, Vec<OwnedFd>) -> Result<Reply>,
    ) {
        while let Ok(message) = self.receive(|| true) {
            let sent =
                match message.decode().and_then(|request| answer(request, message.descriptors)) {
                    Ok(Reply { body, descriptor }) => {
                        self.send(false, &body, descriptor.as_deref().map(AsFd::as_fd).as_slice())
                    }
                    Err(error) => self.send(
                        true,
                        &rmp_serde::to_vec(&Failure::of(&error)).unwrap_or_default(),
                        &[],
                    ),
                };
            if sent.is_err() {
                break;
            }
        }
    }

    fn send(&self, is_failure: bool, body: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
        let len = u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes();
        let start = [VERSION, is_failure.into()].map(u16::to_le_bytes);
        let mut parts = [start.as_flattened(), &len[..], body].map(IoSlice::new);
        let mut parts = &mut parts[..];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(Errno::TOOMANYREFS.into());
        }
        while !parts.is_empty() {
            let send = || sendmsg(&self.0, parts, &mut control, SendFlags::NOSIGNAL);
            let sent = rustix::io::retry_on_intr(send)?;
            IoSlice::advance_slices(&mut parts, sent);
            control.clear();
        }
        Ok(())
    }

    /// The other side sends nothing more until it has the answer, so no read goes past the end.
    fn receive(&self, goes_on: impl Fn() -> bool) -> io::Result<Message> {
        let (mut bytes, mut descriptors) = (vec![0; USUAL_BYTES], Vec::new());
        let mut filled = 0;
        while filled < bytes.len() {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let rest = &mut [IoSliceMut::new(&mut bytes[filled..])];
            filled += match recvmsg(&self.0, rest, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Ok(received) if received.bytes == 0 => return Err(Errno::CONNRESET.into()),
                Ok(received) => received.bytes,
                Err(Errno::INTR) => 0,
                Err(Errno::AGAIN) if goes_on() => 0,
                Err(errno) => return Err(errno.into()),
            };
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    descriptors.extend(received);
                }
            }
            if let Some(&[_, _, _, _, len @ ..]) = bytes[..filled].first_chunk::<HEADER_BYTES>() {
                bytes.resize(HEADER_BYTES + u32::from_le_bytes(len) as usize, 0);
            }
        }
        Ok(Message { bytes, descriptors })
    }
}

/// Gives each connection a thread, from now until the process ends.
pub(crate) fn accept_all(
    listener: UnixListener,
    name: &'static str,
    serve: impl Fn(Channel) + Clone + Send + 'static,
) -> io::Result<()> {
    let thread = move || thread::Builder::new().name(name.into());
    let accept = move || {
        for stream in listener.incoming() {
            let serve = serve.clone();
            if let Err(error) =
                stream.and_then(|stream| thread().spawn(move || serve(Channel(stream))))
            {
                tracing::warn!(%error, "cannot accept a connection");
                thread::sleep(Duration::from_millis(100));
            }
        }
    };
    thread().spawn(accept).map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use bstr::BString;
    use sbx_store::ErrorKind;

    use super::*;

    fn echo() -> Channel {
        let (near, far) = UnixStream::pair().unwrap();
        thread::spawn(move || {
            Channel(far).serve(|text: BString, mut descriptors| match text.as_slice() {
                b"fail" => Err(Error::not_found("branch", "b")),
                _ => Ok(Reply { descriptor: descriptors.pop().map(Arc::new), ..Reply::of(text)? }),
            })
        });
        Channel(near)
    }

    #[test]
    fn bodies_of_any_size_and_descriptors_arrive_whole() {
        let channel = echo();
        for len in (490..520).chain([0, 3 << 20]) {
            let (mut reader, writer) = io::pipe().unwrap();
            let text = BString::from_iter((0..len).map(|at: u32| (at % 251) as u8));
            let mut reply = channel.call(&text, &[writer.as_fd()], || true).unwrap();
            assert!(reply.decode::<BString>().unwrap() == text, "{len} bytes");
            rustix::io::write(reply.descriptors.pop().unwrap(), b"x").unwrap();
            reader.read_exact(&mut [0]).unwrap();
            assert!(reply.descriptors.is_empty());
        }
    }

    #[test]
    fn a_failure_keeps_its_kind_and_hint_and_the_channel_goes_on() {
        let channel = echo();
        let error = channel.call(&"fail", &[], || true).unwrap().decode::<()>().unwrap_err();
        let original = Error::not_found("branch", "b");
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert_eq!((error.to_string(), error.hint()), (original.to_string(), original.hint()));
        assert!(channel.call(&7, &[], || true).unwrap().decode::<()>().is_err());
        assert_eq!(channel.call(&"on", &[], || true).unwrap().decode::<BString>().unwrap(), "on");
    }

    #[test]
    fn another_version_is_named() {
        let (near, mut far) = UnixStream::pair().unwrap();
        far.write_all(&[9, 0, 0, 0, 0, 0, 0, 0]).unwrap();
        let error = Channel(near).call(&(), &[], || true).unwrap().decode::<()>().unwrap_err();
        assert!(error.to_string().contains("version 9 and not 1"), "{error}");
    }
}
