//! From what a user types to a commit.

use jiff::tz::TimeZone;
use jiff::{Span, ZonedDateTime, civil};

use super::{
    COMMITS, Context, REPOS, RefKind, Repo, Store, WorkspaceError, check_text, ref_key,
    split_member_key,
};
use crate::objects::{CommitId, Timestamp};
use crate::storage::Lookup;
use crate::{Error, Result, Task};

const MAX_REVISION_BYTES: usize = 4096;
const MIN_PREFIX_DIGITS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolved {
    pub id: CommitId,
    /// A repo that has it: the context's, unless an id led elsewhere.
    pub repo: String,
    /// Set when the revision is a branch's name and nothing more.
    pub branch: Option<String>,
}

/// `2h ago`, `yesterday`, `14:00`, `yesterday 14:00`, RFC 3339, or a date and time in this host's zone.
pub fn parse_time(text: &str) -> Result<Timestamp> {
    let (trimmed, lower) = (text.trim(), text.trim().to_lowercase());
    let before = |span: Span| ZonedDateTime::now().checked_sub(span.abs()).ok();
    let on_day = |days_ago: i64, clock: &str| {
        let clock = clock.replace(' ', "");
        let formats = ["%H:%M:%S%.f", "%H:%M", "%I:%M%p", "%I%p"].into_iter();
        let clock = formats.filter_map(|it| civil::Time::strptime(it, &clock).ok()).next()?;
        Some(before(Span::new().days(days_ago))?.date().to_datetime(clock))
    };
    let local = || {
        let time = match lower.split_once(' ').unwrap_or((&lower, "0:00")) {
            ("today", clock) => on_day(0, clock),
            ("yesterday", clock) => on_day(1, clock),
            _ => trimmed.parse::<civil::DateTime>().ok().or_else(|| on_day(0, trimmed)),
        };
        Some(time?.to_zoned_datetime(TimeZone::system()).ok()?.timestamp())
    };
    let ago = |span| Some(before(span)?.timestamp());
    let time = match lower.as_str() {
        "now" => Some(jiff::Timestamp::now()),
        "yesterday" => ago(Span::new().days(1)),
        lower => trimmed.parse().ok().or_else(local).or_else(|| {
            let span = match lower.strip_prefix("last ") {
                Some(unit) => format!("1 {unit}"),
                None if lower.ends_with(".ago") => lower.replace('.', " "),
                None => lower.into(),
            };
            ago(span.parse().ok()?)
        }),
    };
    time.map(Timestamp::from).ok_or_else(|| {
        Error::invalid("time", text, "give one such as `2h ago`, `14:00` or `2026-12-25 14:00`")
    })
}

impl Store {
    /// An empty `revision` is `HEAD`, which outside a workspace is the context's branch.
    pub fn resolve(&self, task: &Task, context: &Context, revision: &str) -> Result<Resolved> {
        check_text("a revision", revision, MAX_REVISION_BYTES)?;
        let end = revision.find(['~', '^']).into_iter().chain(revision.find("@{")).min();
        let (name, mut rest) = revision.split_at(end.unwrap_or(revision.len()));
        let is_head = matches!(name, "" | "HEAD");
        let missing = || Error::not_found("revision", revision);
        let malformed =
            || Error::invalid("revision", revision, "a name may be followed by ~N, ^N and @{TIME}");
        let take_time = |rest: &mut &str| -> Result<Option<Timestamp>> {
            let Some(inner) = rest.strip_prefix("@{") else { return Ok(None) };
            let time;
            (time, *rest) = inner.split_once('}').ok_or_else(malformed)?;
            parse_time(time).map(Some)
        };

        let follows_none =
            context.workspace.as_ref().is_some_and(|workspace| workspace.head.branch.is_none());
        let mut past = rest;
        let mut resolved = match take_time(&mut past)?.filter(|_| !(is_head && follows_none)) {
            Some(time)
                if let Some(then) =
                    self.ref_at(context, if is_head { &context.branch } else { name }, time)? =>
            {
                rest = past;
                Resolved {
                    id: then.ok_or_else(missing)?,
                    repo: context.repo()?.to_owned(),
                    branch: None,
                }
            }
            _ if is_head => self.resolve_head(task, context)?,
            _ => self.resolve_name(task, context, name)?,
        };
        while !rest.is_empty() {
            resolved.branch = None;
            let parent = |id, number: usize| {
                self.read_commit(id)?.parents.get(number).copied().ok_or_else(missing)
            };
            if let Some(time) = take_time(&mut rest)? {
                while self.read_commit(resolved.id)?.time > time {
                    resolved.id = parent(resolved.id, 0)?;
                }
                continue;
            }
            let after = rest.strip_prefix(['~', '^']).ok_or_else(malformed)?;
            let (digits, after) =
                after.split_at(after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len()));
            let count: usize =
                if digits.is_empty() { 1 } else { digits.parse().map_err(|_| missing())? };
            if rest.starts_with('~') {
                resolved.id = (0..count).try_fold(resolved.id, |id, _| parent(id, 0))?;
            } else if count > 0 {
                resolved.id = parent(resolved.id, count - 1)?;
            }
            rest = after;
        }
        Ok(resolved)
    }

    /// Where the ref `name` pointed at `time`; `None` if there is no such ref, then or now.
    fn ref_at(
        &self,
        context: &Context,
        name: &str,
        time: Timestamp,
    ) -> Result<Option<Option<CommitId>>> {
        let Some(repo) = &context.repo else { return Ok(None) };
        // A deleted repo of the same name may have been somebody else's.
        let Some(Repo { born, .. }) = self.records().get(&REPOS, repo.as_bytes())? else {
            return Ok(None);
        };
        if let Some(then) = self.pulled_tip_at(repo, name, time)? {
            return Ok(Some(Some(then)));
        }
        for kind in [RefKind::Branch, RefKind::Tag] {
            let then = self.records().value_at(&ref_key(repo, kind, name), time, born)?;
            if then.is_some() || self.read_ref(repo, kind, name)?.is_some() {
                return Ok(Some(then));
            }
        }
        Ok(None)
    }

    fn resolve_head(&self, task: &Task, context: &Context) -> Result<Resolved> {
        let repo = context.repo()?.to_owned();
        if let Some(workspace) = &context.workspace {
            let id = workspace.head.commit.ok_or(WorkspaceError::NoCommit)?;
            let mut branch = workspace.head.branch.clone();
            branch.take_if(|branch| {
                self.read_ref(&repo, RefKind::Branch, branch).ok() != Some(Some(id))
            });
            return Ok(Resolved { id, repo, branch });
        }
        self.repo(task, &repo)?;
        let id = self.read_ref(&repo, RefKind::Branch, &context.branch)?;
        Ok(Resolved {
            id: id.ok_or_else(|| Error::not_found("branch", &context.branch))?,
            repo,
            branch: Some(context.branch.clone()),
        })
    }

    fn resolve_name(&self, task: &Task, context: &Context, name: &str) -> Result<Resolved> {
        if let Some(repo) = &context.repo {
            for kind in [RefKind::Branch, RefKind::Tag] {
                if let Some(id) = self.read_ref(repo, kind, name)? {
                    return Ok(Resolved {
                        id,
                        repo: repo.clone(),
                        branch: (kind == RefKind::Branch).then(|| name.to_owned()),
                    });
                }
            }
        }
        let is_prefix =
            name.len() >= MIN_PREFIX_DIGITS && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut found = if is_prefix {
            self.with_prefix(task, &name.to_ascii_lowercase())?
        } else {
            Vec::new()
        };
        if found.iter().any(|(id, _)| *id != found[0].0) {
            return Err(Error::invalid("revision", name, "more than one id starts that way"));
        }
        found.sort_by_key(|(_, repo)| Some(repo) == context.repo.as_ref());
        match (found.pop(), &context.repo) {
            (Some((id, repo)), _) => Ok(Resolved { id, repo, branch: None }),
            (None, None) if !is_prefix => Err(context.lack(WorkspaceError::NoRepo)),
            (None, repo) => {
                repo.iter().try_for_each(|repo| self.repo(task, repo).map(drop))?;
                Err(Error::not_found("revision", name))
            }
        }
    }

    fn with_prefix(&self, task: &Task, digits: &str) -> Result<Vec<(CommitId, String)>> {
        let whole_bytes = hex::decode(&digits[..digits.len() / 2 * 2]).unwrap_or_default();
        let mut found = Vec::new();
        for (key, _) in self.records().list(&COMMITS, &whole_bytes)? {
            if let Some((id, repo)) = split_member_key(&key)
                && id.to_string().starts_with(digits)
                && task.sees(&repo)
                && Self::member(self.records(), &repo, id)?.is_some()
            {
                found.push((id, repo));
            }
        }
        Ok(found)
    }
}
