//! The holder, as the server sees it.

mod answers;
mod browse;
mod lifeline;
mod link;
mod process;

use std::collections::{BTreeMap, HashMap};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use sbx_store::history::{Feature, Held};
use sbx_store::objects::CommitId;
use sbx_store::{Error, IoContext, Result, Store};

pub use self::link::Handle;
use self::link::{Link, call};
pub use self::process::Process;
use crate::error::HolderError;
use crate::launch::{self, Launched};
use crate::protocol::{Name, Request};
use crate::wire::{self, Channel};
use crate::{folder, queries_socket, requests_socket, socket};

/// Has a purge reach what the holder has cached.
pub const FEATURE: Feature =
    Feature { forget_copies: |store| tell(store, &Request::ForgetCopies), ..Feature::IDLE };

#[derive(Default)]
pub struct Holder {
    store: OnceLock<Weak<Store>>,
    state: Mutex<State>,
    /// What earlier servers left, until [`sweep`](Self::sweep).
    inherited: Mutex<BTreeMap<Name, Handle>>,
    /// The holder's leases by number. Locked while their list is on its way here.
    leases: Mutex<HashMap<u64, Held>>,
    wants_shutdown: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Lives for as long as any handle, so that a holder with nothing to hold may leave.
    link: Weak<Link>,
    was_lost: bool,
    answers_queries: bool,
}

impl State {
    fn live_link(&mut self) -> Option<Arc<Link>> {
        let link = self.link.upgrade()?;
        if !link.is_alive() {
            (self.link, self.was_lost) = (Weak::new(), true);
        }
        self.link.upgrade()
    }
}

/// For a request that means nothing when there is no holder.
fn tell(store: &Store, request: &Request) {
    if let Ok(stream) = socket::connect(&requests_socket(store.path())) {
        let _ = call::<()>(&Channel(stream), request);
    }
}

impl Holder {
    /// Starts nothing.
    pub fn of(store: &Arc<Store>) -> Arc<Self> {
        let holder = store.extension::<Self>();
        holder.store.get_or_init(|| Arc::downgrade(store));
        holder
    }

    fn store(&self) -> Result<Arc<Store>> {
        self.store.get().and_then(Weak::upgrade).ok_or(Error::Cancelled)
    }

    /// While one runs, only a server that has [attached](Self::attach) knows what gc must keep.
    pub fn is_running(store: &Store) -> bool {
        socket::connect(&requests_socket(store.path())).is_ok()
    }

    /// Takes over a holder that is running: pins its commits, and inherits what it keeps.
    pub fn attach(self: &Arc<Self>) -> Result<()> {
        if let Some((link, names)) = self.connect(&mut self.state.lock())? {
            *self.inherited.lock() =
                names.into_iter().map(|name| (name.clone(), link.claim(name))).collect();
        }
        Ok(())
    }

    /// Takes what an earlier server left under `name`.
    pub fn inherit(&self, name: &Name) -> Option<Handle> {
        self.inherited.lock().remove(name)
    }

    fn inherit_all(&self, prefix: &str) -> Vec<Handle> {
        let names = Name::from(prefix)..Name::from([prefix.as_bytes(), b"\xff"].concat());
        self.inherited.lock().extract_if(names, |_, _| true).map(|(_, handle)| handle).collect()
    }

    /// Releases what earlier servers left and nobody has claimed.
    pub fn sweep(&self) {
        // Before the files that they use.
        drop(self.inherit_all(process::KIND));
        drop(self.inherit_all(""));
    }

    /// A handle for `name`, whether or not anything is kept under it yet. Starts the holder.
    pub fn claim(self: &Arc<Self>, name: impl Into<Name>) -> Result<Handle> {
        Ok(self.link()?.claim(name.into()))
    }

    /// Whether this server has any handle on a live holder.
    pub fn is_in_use(&self) -> bool {
        self.state.lock().live_link().is_some()
    }

    /// Says once that the holder died while it was in use.
    pub fn take_loss(&self) -> bool {
        let mut state = self.state.lock();
        state.live_link();
        std::mem::take(&mut state.was_lost)
    }

    /// Whether the holder has been told to end, and waits for everything to be shut down.
    pub fn wants_shutdown(&self) -> bool {
        self.wants_shutdown.load(SeqCst)
    }

    /// Ends the holder, and whatever it still keeps.
    pub fn dismiss(&self) {
        self.store().iter().for_each(|store| tell(store, &Request::Leave));
    }

    fn link(self: &Arc<Self>) -> Result<Arc<Link>> {
        let mut state = self.state.lock();
        if let Some(link) = state.live_link() {
            return Ok(link);
        }
        let (store, mut launched) = (self.store()?, None::<Launched>);
        loop {
            if let Some((link, _)) = self.connect(&mut state)? {
                return Ok(link);
            }
            match launched.as_mut().map(Launched::take_status) {
                Some(None) => std::thread::sleep(Duration::from_micros(300)),
                Some(Some(status)) if !status.success() => {
                    return Err(HolderError::NoStart(status.to_string()).into());
                }
                _ => {
                    let dir = folder(store.path());
                    let mut builder = DirBuilder::new();
                    builder.recursive(true).mode(0o700).create(&dir).context("create", &dir)?;
                    let started = Launched::holder(store.path());
                    launched = Some(started.map_err(|why| HolderError::NoStart(why.to_string()))?);
                }
            }
        }
    }

    /// `None` when there is no holder, or it is just leaving.
    fn connect(self: &Arc<Self>, state: &mut State) -> Result<Option<(Arc<Link>, Vec<Name>)>> {
        let store = self.store()?;
        let path = requests_socket(store.path());
        let Ok(anchor) = socket::connect(&path).map(Channel) else { return Ok(None) };
        if !state.answers_queries {
            let (queries, holder) = (queries_socket(store.path()), Arc::clone(self));
            let answer = move |channel: Channel| channel.serve(|query, _| holder.answer(query));
            socket::bind(&queries)
                .and_then(|listener| wire::accept_all(listener, "holder-queries", answer))
                .context("listen on", &queries)?;
            state.answers_queries = true;
        }
        let (session, names) = match self
            .pin_leases(&store, &anchor)
            .and_then(|()| call(&anchor, &Request::TakeOver))
        {
            Err(error) if matches!(error.fault(), Some(HolderError::Lost(_))) => return Ok(None),
            taken => taken?,
        };
        let link = Arc::new(Link::new(path, anchor, session));
        state.link = Arc::downgrade(&link);
        Ok(Some((link, names)))
    }

    fn pin_leases(&self, store: &Store, anchor: &Channel) -> Result<()> {
        let program = launch::own_program().context("find", "this program")?.into();
        let mut leases = self.leases.lock();
        let listed: Vec<(u64, CommitId)> = call(anchor, &Request::Hello { program })?;
        let pin = |(number, id): (u64, CommitId)| {
            let held = leases.get(&number).filter(|held| held.id == id).cloned();
            let held = held.map_or_else(|| store.hold(id), Ok);
            let warn = |error: &Error| tracing::warn!(%id, "a commit in use is lost: {error}");
            Some((number, held.inspect_err(warn).ok()?))
        };
        *leases = listed.into_iter().filter_map(pin).collect();
        Ok(())
    }
}
