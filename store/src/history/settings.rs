//! Settings of the store, which a repo may override.

use std::time::Duration;

use super::{Kind, Store};
use crate::storage::{Lookup, Table, key};
use crate::{Error, Result};

/// By repo, or the empty name for the store, and key.
pub const SETTINGS: Table<String> = Table::new("setting");

pub struct Setting {
    pub key: &'static str,
    /// Empty for off.
    pub default: &'static str,
    pub check: fn(&str) -> Result<()>,
}

impl Setting {
    pub const UNDO_WINDOW: Self =
        Self { key: "undo-window", default: "30d", check: |value| parse_duration(value).map(drop) };
    pub const SANDBOX_KIND: Self = Self {
        key: "sandbox-kind",
        default: "vm",
        check: |value| Kind::of_sandbox(value).map(drop),
    };
}

/// Such as `90s`, `2h 30m` or `30 days`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let parse = || {
        let span: jiff::Span = text.trim().to_lowercase().parse().ok()?;
        span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let zero = (text.trim() == "0").then_some(Duration::ZERO);
    zero.or_else(parse)
        .ok_or_else(|| Error::invalid("duration", text, "give one such as 90s, 12h, 30d or 2w"))
}

/// Such as `500M` or `1.5 GiB`. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == unit);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number >= 0.0 => {
            Ok((number * 1024f64.powi(power as i32)) as u64)
        }
        _ => Err(Error::invalid("size", text, "give one such as 500M or 20G")),
    }
}

pub fn parse_switch(text: &str) -> Result<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(Error::invalid("switch", text, "give true or false")),
    }
}

impl Store {
    /// The repo's value, else the store's, else the default.
    pub fn setting(&self, repo: Option<&str>, setting: &Setting) -> Result<String> {
        for scope in repo.into_iter().chain([""]) {
            if let Some(value) =
                self.records().get(&SETTINGS, &key(&[scope.as_bytes(), setting.key.as_bytes()]))?
            {
                return Ok(value);
            }
        }
        Ok(setting.default.to_owned())
    }

    pub fn undo_window(&self, repo: &str) -> Result<Duration> {
        parse_duration(&self.setting(Some(repo), &Setting::UNDO_WINDOW)?)
    }
}
