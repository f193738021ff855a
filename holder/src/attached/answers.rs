//! What the server tells the holder.

use std::sync::atomic::Ordering::SeqCst;

use bstr::BStr;
use sbx_store::objects::{Kind, ObjectId};
use sbx_store::storage::Objects;
use sbx_store::storage::packs::Location;
use sbx_store::{Error, Result, Store, patiently};

use super::{Holder, browse};
use crate::protocol::{Place, Query};
use crate::wire::Reply;

impl Holder {
    pub(super) fn answer(&self, query: Query) -> Result<Reply> {
        // This server is about to exit, which makes the holder ask the next.
        let Ok(store) = self.store() else { never() };
        match query {
            Query::Locate(id) => Reply::of(store.objects().packs.locate(id)?.map(|found| {
                let Location { pack, offset, len } = found.frame;
                Place { pack: pack.0, offset, len }
            })),
            Query::Get { kind, ids } => patiently(|| get(&store, kind, &ids))
                .inspect_err(|error| tracing::error!("a read through a mount failed: {error}")),
            Query::Lease(number, id) => {
                let held = store.hold(id)?;
                let commit = held.encode();
                self.leases.lock().insert(number, held);
                Reply::of(BStr::new(&commit))
            }
            Query::Return(number) => {
                self.leases.lock().remove(&number);
                Reply::of(())
            }
            Query::Find(repo, folder, name) => {
                Reply::of(browse::find(&store, &repo, folder, &name)?)
            }
            Query::List(repo, folder) => Reply::of(browse::list(&store, &repo, folder)?),
            Query::ShutDown => {
                drop(store);
                self.wants_shutdown.store(true, SeqCst);
                never()
            }
        }
    }
}

fn never() -> ! {
    loop {
        std::thread::park();
    }
}

fn get(store: &Store, kind: u8, ids: &[ObjectId]) -> Result<Reply> {
    let objects = store.objects();
    let found = match Kind::from_byte(kind) {
        Some(Kind::Chunk) => objects.get_chunks(ids)?,
        Some(kind) => ids.iter().map(|id| objects.get(*id, kind)).collect::<Result<_>>()?,
        None => return Err(Error::invalid("kind of object", kind.to_string(), "it is unknown")),
    };
    Reply::of(Vec::from_iter(found.iter().map(BStr::new)))
}
