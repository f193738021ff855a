//! `Timeline`, `ReadOutput` and `Growth`.

use sbx_proto::{
    self as proto, GrowthPoint, GrowthReply, GrowthRequest, ReadOutputReply, ReadOutputRequest,
    TimelineEntry, TimelineReply, TimelineRequest,
};
use sbx_store::content::PathFilter;
use sbx_store::history::parse_time;
use sbx_store::objects::{CommitId, Content, Entry, VMSTATE};
use sbx_store::{Store, Task, unless_damaged};
use sbx_work::verbs::{self, Described, Detail, DiffOptions, Moment, Timeline, TimelineQuery};

use crate::call::Call;
use crate::handlers::convert;
use crate::handlers::history::Describer;
use crate::handlers::place::{self, given};
use crate::paging::Page;
use crate::service::Service;
use crate::{Error, Result};

const LISTED_CHANGES: usize = 3;
const LISTED_UPDATES: usize = 100;
const MAX_POINTS: usize = 500;

pub(super) fn timeline(
    service: &Service,
    call: &Call,
    request: TimelineRequest,
) -> Result<TimelineReply> {
    let (store, context) = (&*service.store, place::context(service, call, &request.scope)?);
    let query = TimelineQuery {
        since: given(&request.since).map(parse_time).transpose()?,
        until: given(&request.until).map(parse_time).transpose()?,
        text: given(&request.grep).map(str::to_owned),
        only_failed: request.failed,
        page: given(&request.page_token).map(str::to_owned),
    };
    let mut timeline = Timeline::new(store, &call.task, context.repo()?, &query)?;
    let describer = Describer::new(store, context.repo()?)?;
    let mut page = Page::new(request.page_size, "")?;
    while !page.is_full()
        && let Some(moment) = timeline.next_moment()?
    {
        let mut entry = outline(&moment);
        if let Some(step) = &moment.step {
            let commit = describer.commit(step.id, &step.commit)?;
            entry.commit = Some(proto::Commit { abandoned: step.is_abandoned, ..commit });
            entry.failed = verbs::has_failed(&step.commit);
            if let Some(&parent) = step.commit.parents.first() {
                unless_damaged(count_changes(store, &call.task, parent, step.id, &mut entry))?;
            }
        }
        page.push(&[], entry);
    }
    let next_page_token = timeline.next_page().unwrap_or_default();
    Ok(TimelineReply { entries: page.items, next_page_token, warnings: Vec::new() })
}

fn outline(moment: &Moment) -> TimelineEntry {
    let intent = &moment.operation.intent;
    let moved = moment.updates.iter().filter(|it| it.kind != "tag" && !it.name.is_empty());
    let mut branches = moved.map(|update| &update.name);
    let branch = branches.next().filter(|first| branches.all(|other| other == *first));
    let mut entry = TimelineEntry {
        time: convert::time(moment.time()),
        kind: intent.command.clone(),
        operation: moment.operation.number,
        branch: branch.cloned().unwrap_or_default(),
        ..TimelineEntry::default()
    };
    if moment.step.is_none() {
        entry.description = intent.description.clone();
        let updates = moment.updates.iter().take(LISTED_UPDATES).map(|update| proto::RefUpdate {
            kind: update.kind.to_owned(),
            name: update.name.clone(),
            old: convert::id(update.old),
            new: convert::id(update.new),
        });
        entry.updates = updates.collect();
    }
    entry
}

/// Reads the contents of only those files that it lists.
fn count_changes(
    store: &Store,
    task: &Task,
    parent: CommitId,
    id: CommitId,
    entry: &mut TimelineEntry,
) -> sbx_store::Result<()> {
    if store.is_thinned(parent)? || store.is_thinned(id)? {
        return Ok(());
    }
    let (old, new, mut listed) = (store.hold(parent)?, store.hold(id)?, Vec::new());
    // Directories and a machine's own parts change with every step, and say nothing of it.
    let is_file = |entry: &Entry| {
        let is_part = matches!(entry.content(), Some(Content::Image(_))) || entry.name == VMSTATE;
        entry.dir().is_none() && !(is_part && new.machine.is_some())
    };
    let options = DiffOptions { summarize_git: true, ..DiffOptions::default() };
    verbs::diff_commits(store, task, Some(&old), &new, &options, &mut |found: Described| {
        if !found.change.new.iter().chain(&found.change.old).any(is_file) {
        } else if found.generated {
            entry.generated_count += 1;
        } else {
            entry.changed_count += 1;
            listed.extend((listed.len() < LISTED_CHANGES).then_some(found.change.path));
        }
        Ok(())
    })?;
    if listed.is_empty() {
        return Ok(());
    }
    let paths = PathFilter::literal(listed.clone());
    let options = DiffOptions { paths, detail: Detail::Content, ..options };
    verbs::diff_commits(store, task, Some(&old), &new, &options, &mut |found: Described| {
        entry.changes.extend(listed.contains(&found.change.path).then(|| proto::Change {
            lines_added: found.patch.lines_added,
            lines_removed: found.patch.lines_removed,
            binary: found.binary,
            ..convert::change(&found.change)
        }));
        Ok(())
    })
}

pub(super) fn read_output(
    service: &Service,
    call: &Call,
    request: ReadOutputRequest,
) -> Result<ReadOutputReply> {
    let context = place::context(service, call, &request.scope)?;
    let commit = place::hold(service, call, &context, &request.rev)?;
    let output = service.store.output_of(&commit)?.ok_or_else(|| {
        Error::not_found(format!("commit {} has no recorded output", commit.id.short())).with_hint(
            "`sbx exec` and hooks record it, unless it goes straight to a terminal; purge removes it",
        )
    })?;
    Ok(ReadOutputReply { id: convert::id(commit.id), output })
}

pub(super) fn growth(
    service: &Service,
    call: &Call,
    request: GrowthRequest,
) -> Result<GrowthReply> {
    let context = place::context(service, call, &request.scope)?;
    // These would tell a token which of its data other repos hold.
    if !call.task.sees_everything() {
        return Err(Error::denied("stored sizes are shown only to a token that covers every repo"));
    }
    let steps = verbs::growth(&service.store, &call.task, context.repo()?)?;
    let (mut points, mut commits, mut stored_bytes) = (Vec::new(), 0, 0);
    for run in steps.chunks(steps.len().div_ceil(MAX_POINTS).max(1)) {
        commits += run.iter().map(|step| step.1).sum::<u64>();
        stored_bytes += run.iter().map(|step| step.2).sum::<u64>();
        let time = run.last().map(|step| convert::time(step.0)).unwrap_or_default();
        points.push(GrowthPoint { time, commits, stored_bytes });
    }
    Ok(GrowthReply { points })
}
