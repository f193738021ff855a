//! Which commits retention keeps.

use std::time::Duration;

use crate::history::{Setting, parse_duration, parse_switch};
use crate::objects::Timestamp;
use crate::{Error, Result, Store};

const fn count(key: &'static str) -> Setting {
    Setting { key, default: "", check: |value| parse_count(value).map(drop) }
}

pub(super) const fn duration(key: &'static str, default: &'static str) -> Setting {
    Setting { key, default, check: |value| parse_duration(value).map(drop) }
}

pub(super) const KEEP_LAST: Setting = count("keep-last");
pub(super) const KEEP_WITHIN: Setting = duration("keep-within", "");
pub(super) const KEEP_HOURLY: Setting = count("keep-hourly");
pub(super) const KEEP_DAILY: Setting = count("keep-daily");
pub(super) const MEMORY_ONLY: Setting = Setting {
    key: "prune-memory-only",
    default: "false",
    check: |value| parse_switch(value).map(drop),
};

fn parse_count(text: &str) -> Result<u32> {
    text.parse().map_err(|_| Error::invalid("count", text, "give a whole number such as 24"))
}

/// A commit stays if any rule keeps it. Counts are per branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub keep_last: Option<u32>,
    pub keep_within: Option<Duration>,
    /// The newest commit of each of the last so many hours that have one.
    pub keep_hourly: Option<u32>,
    /// The same for days, in UTC.
    pub keep_daily: Option<u32>,
    /// The other commits lose only their memory and device state.
    pub memory_only: bool,
}

impl Policy {
    pub(crate) fn has_rules(&self) -> bool {
        *self != Self { memory_only: self.memory_only, ..Self::default() }
    }
}

/// Applies a policy's counts to one branch's commits, newest first.
#[derive(Clone)]
pub(super) struct Tally {
    last: u32,
    /// The seconds in a period, how many more to keep, and the one kept last.
    periods: [(i64, u32, Option<i64>); 2],
}

impl Tally {
    pub fn new(policy: &Policy) -> Self {
        let period = |seconds, count: Option<u32>| (seconds, count.unwrap_or(0), None);
        let periods = [period(3600, policy.keep_hourly), period(86_400, policy.keep_daily)];
        Self { last: policy.keep_last.unwrap_or(0), periods }
    }

    pub fn keeps(&mut self, time: Timestamp) -> bool {
        let mut keeps = self.last > 0;
        self.last = self.last.saturating_sub(1);
        for (seconds, left, kept) in &mut self.periods {
            let period = Some(time.seconds.div_euclid(*seconds));
            if *left > 0 && period != *kept {
                (*left, *kept, keeps) = (*left - 1, period, true);
            }
        }
        keeps
    }
}

impl Store {
    /// The repo's policy, from its settings and the store's.
    pub(crate) fn policy(&self, repo: &str) -> Result<Policy> {
        let value = |setting| {
            Ok::<_, Error>(
                Some(self.setting(Some(repo), setting)?).filter(|value| !value.is_empty()),
            )
        };
        let count = |setting| value(setting)?.as_deref().map(parse_count).transpose();
        Ok(Policy {
            keep_last: count(&KEEP_LAST)?,
            keep_within: value(&KEEP_WITHIN)?.as_deref().map(parse_duration).transpose()?,
            keep_hourly: count(&KEEP_HOURLY)?,
            keep_daily: count(&KEEP_DAILY)?,
            memory_only: parse_switch(&self.setting(Some(repo), &MEMORY_ONLY)?)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The minutes that stay, of commits made at these minutes.
    fn kept(policy: Policy, minutes: &[i64]) -> Vec<i64> {
        let mut tally = Tally::new(&policy);
        let time = |minute: i64| Timestamp { seconds: minute * 60, nanos: 0 };
        minutes.iter().rev().copied().filter(|minute| tally.keeps(time(*minute))).collect()
    }

    #[test]
    fn periods_keep_their_newest_commit_and_empty_ones_do_not_count() {
        let minutes = [-1, 0, 59, 60, 61, 600, 1439, 1440, 9000, 9001];
        let hourly = Policy { keep_hourly: Some(5), ..Policy::default() };
        assert_eq!(kept(hourly, &minutes), [9001, 1440, 1439, 600, 61]);
        let daily = Policy { keep_daily: Some(9), ..Policy::default() };
        assert_eq!(kept(daily, &minutes), [9001, 1440, 1439, -1]);
        let both = Policy { keep_last: Some(2), keep_daily: Some(2), ..Policy::default() };
        assert_eq!(kept(both, &minutes), [9001, 9000, 1440]);
    }
}
