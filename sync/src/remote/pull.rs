//! `pull`, and fetching again what a repair has lost.

use sbx_store::history::{Context, REFS, RefKind, ref_key};
use sbx_store::objects::CommitId;
use sbx_store::storage::{Lookup, Transaction};
use sbx_store::{ErrorKind, Result, Store, Task, parallel};
use sbx_work::verbs::undo::push_undo;

use super::graph::contains;
use super::jumps::{Jump, PULLED, take_jumps};
use super::lazy::{is_borrowing, is_pool_borrowed};
use super::lease::{after_contact, borrow, commits_in, stop_borrowing};
use super::notes::pull_notes;
use super::peer::{Peer, Reach, View};
use super::receive::{Depth, Received, Receiver};
use super::registry::{
    TRACKED, connect, inherit_default, lock_remote, remote, remotes, tracked_key,
};
use super::working_set::receive_working_set;
use super::{Credentials, Moved, RemoteError, Transferred};

#[derive(Clone, Debug, Default)]
pub struct PullOptions {
    /// The repo's only remote, or `origin`, by default.
    pub remote: Option<String>,
    /// Every branch of the remote if there are none.
    pub branches: Vec<String>,
    /// Bring the commits alone, and leave their contents to be fetched when they are read.
    pub lazy: bool,
    pub credentials: Credentials,
}

/// Creates or fast-forwards branches. One that has diverged is left as it is, the remote's
/// becomes `REMOTE/BRANCH`, and the result is an error.
pub fn pull(
    store: &Store,
    task: &Task,
    context: &Context,
    options: &PullOptions,
) -> Result<Transferred> {
    let repo = context.repo()?;
    inherit_default(store, task, repo)?;
    let remote = remote(store, task, repo, options.remote.as_deref())?;
    if options.lazy && !task.sees_everything() {
        // Until a tree is fetched, nothing shows that it names only the remote's own objects.
        return Err(RemoteError::Restricted("a lazy pull").into());
    }
    let _guard = lock_remote(store, task, &remote.address)?;
    let peer = connect(store, task, &remote.address, &options.credentials)?;
    let pull = |view: &View| pull_from(store, task, context, &remote.name, &peer, view, options);
    let reach = if options.lazy { Reach::AtHand } else { Reach::Everything };
    let pulled = parallel::run(|| peer.with_view(task, reach, pull))?;
    receive_working_set(store, task, repo, &peer);
    Ok(Transferred { traffic: peer.traffic(), ..pulled })
}

fn pull_from(
    store: &Store,
    task: &Task,
    context: &Context,
    remote: &str,
    peer: &Peer,
    view: &View,
    options: &PullOptions,
) -> Result<Transferred> {
    let (repo, manifest) = (context.repo()?, &view.manifest);
    let names = if options.branches.is_empty() {
        manifest.branches.keys().cloned().collect()
    } else {
        options.branches.clone()
    };
    let tip = |name: &String| {
        manifest.branch(name).ok_or_else(|| {
            RemoteError::NoBranch { remote: remote.into(), branch: name.clone() }.into()
        })
    };
    let tips: Vec<_> = names.iter().map(tip).collect::<Result<_>>()?;
    let is_borrowed = is_borrowing(store, &peer.address)?;
    let depth = match (options.lazy, is_borrowed) {
        (true, _) => Depth::Commits,
        (false, true) => Depth::Everything,
        (false, false) => Depth::Contents,
    };
    let mut jumps = peer.jumps(task, manifest)?;
    jumps.retain(|jump| names.contains(&jump.branch) && view.catalog.has(jump.from.0.0));
    let left = Vec::from_iter(jumps.iter().map(|jump| jump.from.0));
    let received =
        receive_from(store, task, repo, peer, view, depth, &[&tips[..], &left].concat())?;
    if options.lazy && received.commits() > 0 {
        borrow(store, task, repo, peer, view, &tips, &Vec::from_iter(received.ids()))?;
    }
    pull_notes(store, task, repo, remote, &view.catalog, &received.ids().collect())?;
    let (room, mut diverged) = (received.check_quota(store, task, repo)?, None);
    let refs = store.records().transact(task, context.intent("pull", remote), |transaction| {
        store.repo(task, repo)?;
        received.enrol(store, transaction, repo)?;
        let mut refs = Vec::new();
        for (name, &tip) in names.iter().zip(&tips) {
            take_jumps(transaction, repo, name, &jumps)?;
            let moved = match follow_jump(store, transaction, (repo, remote), name, tip, &jumps)? {
                None => fast_forward(store, transaction, repo, name, tip)?,
                moved => moved,
            };
            if let Some(moved) = moved {
                refs.push(moved);
                continue;
            }
            let theirs = beside(store, transaction, repo, remote, name, tip)?;
            diverged.get_or_insert(RemoteError::Diverged {
                remote: remote.into(),
                branch: name.clone(),
                theirs,
            });
        }
        let tags = manifest.tags.iter().map(|(name, tip)| (name, tip.0));
        refs.extend(follow_tags(store, task, transaction, repo, tags)?);
        if diverged.is_some() || refs.iter().any(|moved| moved.old != moved.new) {
            push_undo(transaction)?;
        }
        for (name, tip) in names.iter().zip(&tips) {
            let key = tracked_key(repo, remote, name);
            if transaction.get(&TRACKED, &key)? != Some(*tip) {
                transaction.set(&PULLED, &key, tip)?;
            }
            transaction.set(&TRACKED, &key, tip)?;
        }
        Ok(refs)
    })?;
    drop(room);
    if depth == Depth::Everything {
        stop_borrowing(store, task, peer, view, &received.complete)?;
    } else if depth == Depth::Contents {
        peer.folder.forget_frames(!is_pool_borrowed(store, &peer.address)?);
    }
    after_contact(store, task, peer, view, &options.credentials);
    let commits = received.commits();
    let pulled = Transferred { remote: remote.into(), refs, commits, ..Transferred::default() };
    diverged.map_or(Ok(pulled), |diverged| Err(diverged.into()))
}

fn receive_from<'a>(
    store: &'a Store,
    task: &'a Task,
    repo: &str,
    peer: &Peer,
    view: &View,
    depth: Depth,
    tips: &[CommitId],
) -> Result<Received<'a>> {
    let reader = peer.reader(&view.catalog);
    let trusts_store = task.sees_everything();
    Receiver {
        store,
        task,
        repo,
        reader: &reader,
        depth,
        trusts_store,
        reachable: Default::default(),
    }
    .receive(tips)
}

/// Repeats a rollback that was made elsewhere, on a branch that has no work of its own.
fn follow_jump(
    store: &Store,
    transaction: &mut Transaction,
    (repo, remote): (&str, &str),
    name: &str,
    tip: CommitId,
    jumps: &[Jump],
) -> Result<Option<Moved>> {
    let old = transaction.get(&REFS, &ref_key(repo, RefKind::Branch, name))?;
    let seen = transaction.get(&TRACKED, &tracked_key(repo, remote, name))?;
    let Some(at) = old.filter(|at| old == seen && *at != tip) else { return Ok(None) };
    for jump in jumps.iter().rev().filter(|jump| jump.branch == name) {
        if contains(store.objects().as_ref(), jump.from.0, at)? {
            store.set_ref(transaction, repo, RefKind::Branch, name, tip)?;
            return Ok(Some(Moved {
                kind: RefKind::Branch,
                name: name.into(),
                old,
                new: Some(tip),
            }));
        }
    }
    Ok(None)
}

/// `None` when the branch has diverged from `tip`. One that is ahead stays.
pub(super) fn fast_forward(
    store: &Store,
    transaction: &mut Transaction,
    repo: &str,
    name: &str,
    tip: CommitId,
) -> Result<Option<Moved>> {
    let objects = store.objects().as_ref();
    let old = transaction.get(&REFS, &ref_key(repo, RefKind::Branch, name))?;
    let new = match old {
        Some(old) if contains(objects, old, tip)? => old,
        Some(old) if !contains(objects, tip, old)? => return Ok(None),
        _ => store.set_ref(transaction, repo, RefKind::Branch, name, tip).map(|()| tip)?,
    };
    Ok(Some(Moved { kind: RefKind::Branch, name: name.into(), old, new: Some(new) }))
}

/// Puts `tip` on a branch named for the remote, and never moves one that holds other work.
fn beside(
    store: &Store,
    transaction: &mut Transaction,
    repo: &str,
    remote: &str,
    branch: &str,
    tip: CommitId,
) -> Result<String> {
    let name = format!("{remote}/{branch}");
    let seen = transaction.get(&TRACKED, &tracked_key(repo, remote, branch))?;
    let is_free = match transaction.get(&REFS, &ref_key(repo, RefKind::Branch, &name))? {
        Some(at) => Some(at) == seen || contains(store.objects().as_ref(), tip, at)?,
        None => true,
    };
    let name = if is_free { name } else { format!("{name}-{}", tip.short()) };
    store.set_ref(transaction, repo, RefKind::Branch, &name, tip).map(|()| name)
}

/// Makes the tags that name commits of the repo.
pub(super) fn follow_tags<'a>(
    store: &Store,
    task: &Task,
    transaction: &mut Transaction,
    repo: &str,
    tags: impl Iterator<Item = (&'a String, CommitId)>,
) -> Result<Vec<Moved>> {
    let mut made = Vec::new();
    for (name, id) in tags {
        let has_contents = Store::member(transaction, repo, id)?.is_some()
            && Store::thinning_in(transaction, id)?
                .is_none_or(|thinning| thinning.remains.is_some());
        match transaction.get(&REFS, &ref_key(repo, RefKind::Tag, name))? {
            Some(ours) if ours != id => {
                task.warn(format!("tag {name:?} names another commit here, and stays"))
            }
            None if has_contents => {
                store.set_ref(transaction, repo, RefKind::Tag, name, id)?;
                made.push(Moved {
                    kind: RefKind::Tag,
                    name: name.clone(),
                    old: None,
                    new: Some(id),
                });
            }
            _ => {}
        }
    }
    Ok(made)
}

/// Stores every missing object of the commits that remotes have, and returns how many.
/// A remote that fails is only warned of. What was left on a remote on purpose stays there.
pub(crate) fn refetch(store: &Store, task: &Task) -> Result<u64> {
    let mut objects = 0;
    for repo in store.repos(task)? {
        for remote in remotes(store, task, &repo)? {
            let refetch = || {
                let _guard = lock_remote(store, task, &remote.address)?;
                if is_borrowing(store, &remote.address)? {
                    return Ok(0);
                }
                let peer = connect(store, task, &remote.address, &Credentials::default())?;
                let added = peer.with_view(task, Reach::Everything, |view| {
                    let tips = commits_in(store, &view.catalog, Some(&repo))?;
                    receive_from(store, task, &repo, &peer, view, Depth::Everything, &tips)
                        .map(|received| received.added)
                });
                peer.folder.remove("frames");
                added.map(|added| added.objects)
            };
            match parallel::run(refetch) {
                Ok(count) => objects += count,
                Err(error) if matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::NoSpace) => {
                    return Err(error);
                }
                Err(error) => task.warn(format!(
                    "nothing was fetched from remote {:?} of {repo:?}: {error}",
                    remote.name
                )),
            }
        }
    }
    Ok(objects)
}
