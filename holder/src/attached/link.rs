//! One server's session with one holder, and its handles.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use sbx_store::Result;
use serde::de::DeserializeOwned;

use crate::error::HolderError;
use crate::protocol::{Action, FileAction, Name, PASSING, Request};
use crate::wire::{Channel, Message};
use crate::{launch, socket};

pub(super) fn call<T: DeserializeOwned>(channel: &Channel, request: &Request) -> Result<T> {
    channel.call(request, &[], || true).map_err(HolderError::Lost)?.decode()
}

pub(super) struct Link {
    socket: PathBuf,
    /// The session lasts while this is open. Nothing more is said on it.
    anchor: Channel,
    session: u64,
    idle: Mutex<Vec<Channel>>,
    /// How many handles each name has; zero while it is being released.
    users: Mutex<HashMap<Name, usize>>,
    released: Condvar,
    passing: AtomicU64,
}

impl Link {
    pub fn new(socket: PathBuf, anchor: Channel, session: u64) -> Self {
        let (idle, users, released, passing) = Default::default();
        Self { socket, anchor, session, idle, users, released, passing }
    }

    pub fn is_alive(&self) -> bool {
        !launch::is_ready(&self.anchor.0, Some(Duration::ZERO))
    }

    pub fn claim(self: &Arc<Self>, name: Name) -> Handle {
        let mut users = self.users.lock();
        self.released.wait_while(&mut users, |users| users.get(&name) == Some(&0));
        *users.entry(name.clone()).or_default() += 1;
        Handle { link: Arc::clone(self), name }
    }
}

/// One use of something that the holder keeps. Dropping the last one releases it.
pub struct Handle {
    link: Arc<Link>,
    name: Name,
}

impl Handle {
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// False once the holder has died, and taken this with it.
    pub fn is_alive(&self) -> bool {
        self.link.is_alive()
    }

    /// A new name, for something that must not outlast this server.
    pub fn passing(&self) -> Self {
        self.link.claim(format!("{PASSING}{}", self.link.passing.fetch_add(1, Relaxed)).into())
    }

    pub fn call<T: DeserializeOwned>(&self, action: FileAction) -> Result<T> {
        self.exchange(Action::File(action), &[])?.decode()
    }

    pub(super) fn exchange(&self, action: Action, descriptors: &[BorrowedFd]) -> Result<Message> {
        let link = &self.link;
        let request = Request::About { session: link.session, name: self.name.clone(), action };
        let idle = link.idle.lock().pop();
        let channel = idle.map_or_else(|| socket::connect(&link.socket).map(Channel), Ok);
        let channel = channel.map_err(HolderError::Lost)?;
        let reply = channel.call(&request, descriptors, || true).map_err(HolderError::Lost)?;
        link.idle.lock().push(channel);
        Ok(reply)
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.link.claim(self.name.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let is_last = self.link.users.lock().get_mut(&self.name).is_some_and(|users| {
            *users -= 1;
            *users == 0
        });
        if is_last {
            // It fails only when the holder is gone, and this with it.
            let _ = self.exchange(Action::Release, &[]);
            self.link.users.lock().remove(&self.name);
            self.link.released.notify_all();
        }
    }
}
