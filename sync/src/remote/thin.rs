//! `prune --remote` and `purge --remote`: a store's rules, applied to what a remote holds.

use std::collections::{BTreeMap, HashMap, HashSet};

use sbx_store::content::walk::{Levels, Link};
use sbx_store::history::Thinning;
use sbx_store::maintenance::{
    Found, Lineage, PruneOptions, Pruned, PurgeOptions, Purged, Secrets, Step,
};
use sbx_store::objects::{Commit, CommitId};
use sbx_store::storage::Writer;
use sbx_store::{Error, Result, Store, Task, parallel, unless_damaged};

use super::catalog::Listing;
use super::collect::{CollectOptions, Collecting};
use super::graph::{ancestry, contents_as, roots_as};
use super::install::{Installer, Wanted};
use super::lease::{Leases, after_contact, refresh_lease};
use super::manifest::ATTEMPTS;
use super::names::Name;
use super::peer::{Peer, Reach, View};
use super::reader::Reading;
use super::registry::{connect, lock_remote, remote};
use super::send::{Sender, Shipment};
use super::{Credentials, OnRemote};

type Thinnings = BTreeMap<CommitId, Thinning>;

/// One attempt, on one state of the remote.
struct Attempt<'a> {
    store: &'a Store,
    task: &'a Task,
    peer: &'a Peer,
    view: &'a View,
    reading: Reading<'a>,
    leases: Leases,
    /// It writes the trees that stand in for others, and holds off the store's gc.
    writer: Writer<'a>,
}

/// The space comes back with `gc --remote`, once no lease names the contents.
pub fn prune_remote(
    store: &Store,
    task: &Task,
    on: OnRemote,
    options: &PruneOptions,
) -> Result<Pruned> {
    let remote = remote(store, task, on.repo, on.remote)?;
    let policy = store.retention(on.repo, options.policy)?;
    let _guard = lock_remote(store, task, &remote.address)?;
    let peer = connect(store, task, &remote.address, on.credentials)?;
    thin(store, task, &peer, on.credentials, options.dry_run, |attempt| {
        let (manifest, catalog) = (&attempt.view.manifest, &attempt.view.catalog);
        let commits = ancestry(task, &attempt.reading, manifest.tips(), |_| Ok(false))?;
        let mut in_order = Vec::from_iter(&commits);
        in_order.sort_by_key(|(id, commit)| (commit.generation, **id));
        let step =
            |(&id, it): (_, &Commit)| Step { id, time: it.time, parents: it.parents.clone() };
        let lineage = Lineage {
            steps: in_order.into_iter().map(step).collect(),
            branches: manifest.branches.iter().map(|(name, tip)| (name.clone(), tip.0)).collect(),
            heads: attempt.leases.tips.clone(),
        };
        let has_contents = |id| Ok(catalog.thinning(id).is_none_or(|it| it.remains.is_some()));
        let (mut ids, total) = lineage.unkept(&policy, options.branch.as_deref(), has_contents)?;
        let anchors = HashSet::<_>::from_iter(manifest.tips().chain(attempt.leases.tips.clone()));
        ids.retain(|id| !anchors.contains(id));
        let mut thinnings = Thinnings::from_iter(ids.iter().map(|id| (*id, Thinning::PRUNED)));
        if policy.memory_only {
            for (id, commit) in attempt.fetch_directories(&commits, ids.iter().copied())? {
                thinnings.remove(&id);
                let left =
                    Thinning::without_memory(&attempt.writer, &commit, catalog.thinning(id))?;
                thinnings.extend(left.map(|left| (id, left)));
            }
            ids.retain(|id| thinnings.contains_key(id));
        }
        let leased = attempt.leases.trees(task, &attempt.reading)?;
        let leased = HashSet::<_>::from_iter(leased.into_iter().map(|(id, _)| id));
        if let count @ 1.. = ids.iter().filter(|id| leased.contains(id)).count() {
            task.warn(format!(
                "{count} of them keep their space for now: a store that reads from the remote has not pruned them yet"
            ));
        }
        Ok((thinnings, Pruned { kept: total - ids.len() as u64, thinned: ids, shared: 0 }))
    })
}

/// Removes whatever `path` has held on the remote, under any name, and deletes it at once.
pub fn purge_remote(
    store: &Store,
    task: &Task,
    on: OnRemote,
    path: &[u8],
    options: &PurgeOptions,
) -> Result<Purged> {
    let (remote, path) =
        (remote(store, task, on.repo, on.remote)?, Secrets::check_path(path, options)?);
    let _guard = lock_remote(store, task, &remote.address)?;
    let peer = connect(store, task, &remote.address, on.credentials)?;
    let (mut purged, chunks) =
        thin(store, task, &peer, on.credentials, options.dry_run, |attempt| {
            let (manifest, catalog) = (&attempt.view.manifest, &attempt.view.catalog);
            let left = peer.jumps(task, manifest)?.into_iter().map(|jump| jump.from.0);
            let tips = manifest.tips().chain(left).chain(attempt.leases.tips.clone());
            let commits =
                ancestry(task, &attempt.reading, tips.filter(|id| catalog.has(id.0)), |_| {
                    Ok(false)
                })?;
            let contents = attempt.fetch_directories(&commits, commits.keys().copied())?;
            let mut secrets = Secrets::new(&attempt.reading, task, options);
            let is_asked = |id: &CommitId| options.commit.is_none_or(|only| only == *id);
            for (_, commit) in contents.iter().filter(|(id, _)| is_asked(id)) {
                secrets.add(&attempt.reading, commit, &path)?;
            }
            // What a commit has lost is there until the next collection, or longer under a lease.
            for (_, commit) in
                commits.iter().filter(|(id, _)| is_asked(id) && catalog.thinning(**id).is_some())
            {
                unless_damaged(secrets.add(&attempt.reading, commit, &path))?;
            }
            let (versions, mut thinnings) = (secrets.versions(&path)?, Thinnings::new());
            let mut found = BTreeMap::<_, u64>::new();
            for (id, commit) in contents {
                let Some(loss) = secrets.loss(&commit)? else { continue };
                loss.paths.iter().for_each(|path| *found.entry(path.clone()).or_default() += 1);
                thinnings.insert(
                    id,
                    Thinning::after(&attempt.writer, &commit, &loss, catalog.thinning(id))?,
                );
            }
            let found = found.into_iter().map(|(path, commits)| Found {
                repo: on.repo.into(),
                path,
                commits,
            });
            let mut out_of_reach =
                Vec::from(["the stores that have pushed or pulled it, this one too".into()]);
            out_of_reach.extend(secrets.notes_on_steps());
            if secrets.has_images() {
                out_of_reach
                    .push("VM images there: a guest's memory or disk may hold a copy".into());
            }
            out_of_reach
                .push("other repos and remotes, and old versions that the bucket keeps".into());
            let commits = thinnings.keys().copied().collect();
            let chunks = secrets
                .chunks(&attempt.reading, |link| Ok(catalog.find(link.short_id()).is_some()))?;
            Ok((
                thinnings,
                (Purged { versions, commits, found: found.collect(), out_of_reach }, chunks),
            ))
        })?;
    if !options.dry_run {
        let options =
            CollectOptions { now: true, credentials: on.credentials.clone(), ..Default::default() };
        let mut collecting =
            Collecting::new(store, task, &peer, &options, chunks.into_iter().collect());
        collecting.run()?;
        purged.out_of_reach.extend(collecting.unerased);
        peer.folder.forget_frames(true);
    }
    Ok(purged)
}

/// Publishes the thinnings that `plan` makes, and plans again if another manifest comes first.
fn thin<T: Send>(
    store: &Store,
    task: &Task,
    peer: &Peer,
    credentials: &Credentials,
    dry_run: bool,
    plan: impl Fn(&Attempt) -> Result<(Thinnings, T)> + Sync,
) -> Result<T> {
    let attempt = |view: &View| {
        task.begin("tracing history", 0);
        if !dry_run {
            refresh_lease(store, task, peer, view)?;
        }
        let reader = &peer.reader(&view.catalog);
        let reading =
            Reading { reader, task, local: task.sees_everything().then_some(store.objects()) };
        reading.prefetch(view.catalog.commits().map(|(id, _)| id))?;
        let (leases, writer) = (peer.leases(task)?, Writer::new(store.objects(), task));
        let attempt = Attempt { store, task, peer, view, reading, leases, writer };
        let (thinnings, outcome) = plan(&attempt)?;
        let is_done = dry_run || thinnings.is_empty() || attempt.publish(thinnings, credentials)?;
        Ok(is_done.then_some(outcome))
    };
    parallel::run(|| {
        for _ in 0..ATTEMPTS {
            if let Some(outcome) = peer.with_view(task, Reach::Everything, attempt)? {
                return Ok(outcome);
            }
        }
        Err(peer.contended())
    })
}

impl Attempt<'_> {
    /// Returns what is left of those commits, and stores as much of it as an edit reads.
    fn fetch_directories(
        &self,
        commits: &HashMap<CommitId, Commit>,
        ids: impl Iterator<Item = CommitId>,
    ) -> Result<Vec<(CommitId, Commit)>> {
        let Self { store, task, reading, .. } = *self;
        let (catalog, mut wanted, mut contents) =
            (&self.view.catalog, Wanted::default(), Vec::new());
        for id in ids {
            contents
                .extend(contents_as(id, &commits[&id], catalog.thinning(id))?.map(|it| (id, it)));
        }
        let roots = contents.iter().flat_map(|(_, commit)| Link::of_commit(commit));
        let (directories, hard_links) = roots.partition(|link| matches!(link, Link::Dir(_)));
        for (roots, takes_files) in [(directories, false), (hard_links, true)] {
            let levels =
                Levels { prefetch: &|ids| reading.prefetch(ids), ..Levels::new(task, &reading) };
            levels.walk(roots, |link| {
                let (id, is_needed) =
                    (link.object().0, takes_files || matches!(link, Link::Dir(_)));
                if is_needed && !store.objects().contains(id)? {
                    wanted.add(id, catalog.frame_of(id).ok_or_else(|| reading.reader.lacks(id))?);
                }
                Ok(is_needed)
            })?;
        }
        Installer::new(store.objects(), task, reading.reader, task.sees_everything())
            .install(wanted)?;
        Ok(contents)
    }

    fn publish(&self, thinned: Thinnings, credentials: &Credentials) -> Result<bool> {
        let Self { store, task, peer, view, .. } = *self;
        self.writer.flush()?;
        let mut roots = Vec::new();
        for (&id, thinning) in &thinned {
            roots.extend(roots_as(
                id,
                &super::graph::read_commit(&self.reading, id)?,
                Some(thinning),
            )?);
        }
        let shipment = Shipment::of_trees(store, task, roots, |id| view.catalog.has(id))?;
        let sender = Sender::new(store, task, shipment.objects.values().copied())?;
        // With no deltas, since the old tree's objects are about to go.
        let packs = peer.send(task, &sender, None, &|_| false)?;
        let (mut listing, mut next) =
            (Listing { thinned, ..Listing::default() }, view.successor()?);
        packs.iter().for_each(|pack| pack.list(&mut listing));
        next.catalog.hot.push(peer.upload_index(task, &listing)?);
        next.manifest.epoch = Name::random()?;
        let is_published = peer.publish(store, task, &mut next)?;
        packs.iter().for_each(|pack| peer.forget_upload(pack.name));
        if is_published {
            after_contact(store, task, peer, &next, credentials);
        }
        Ok::<_, Error>(is_published)
    }
}
