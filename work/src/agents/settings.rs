//! The hook in an agent's settings. Comments, order and layout stay as their owner has them.

use std::path::{Path, PathBuf};
use std::{fs, io};

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstRootNode};
use sbx_store::{Error, IoContext, Result, Store};
use serde::{Deserialize, Serialize};

use super::{Agent, own_file, replace_file, shell_line};

pub(super) const MAX_BYTES: usize = 4 << 20;
const BOM: &str = "\u{feff}";
const FOLDER: &str = "settings";

/// The text of a file of settings.
pub(super) struct Settings {
    agent: Agent,
    has_bom: bool,
    root: CstRootNode,
}

fn command_of(handler: &CstNode) -> Option<String> {
    handler.as_object()?.get("command")?.value()?.as_string_lit()?.decoded_value().ok()
}

impl Settings {
    pub fn parse(agent: Agent, bytes: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
        let plain = text.strip_prefix(BOM).unwrap_or(text);
        let root = CstRootNode::parse(plain, &ParseOptions::default());
        Ok(Self { agent, has_bom: text.starts_with(BOM), root: root.map_err(|it| it.to_string())? })
    }

    pub fn text(&self) -> String {
        format!("{}{}", if self.has_bom { BOM } else { "" }, self.root)
    }

    /// Each handler that runs sbx for `event`, with the element of the event's list that has it.
    fn ours(&self, event: &str) -> Vec<(CstNode, CstNode)> {
        let mark = format!(" hook run {}", self.agent.name());
        let list = || self.root.object_value()?.object_value("hooks")?.array_value(event);
        let mut found = Vec::new();
        for element in list().iter().flat_map(CstArray::elements) {
            let group = element.as_object().and_then(|group| group.array_value("hooks"));
            let handlers = group.map_or_else(|| vec![element.clone()], |group| group.elements());
            let is_ours = |it: &CstNode| command_of(it).is_some_and(|it| it.contains(&mark));
            found.extend(handlers.into_iter().filter(is_ours).map(|it| (it, element.clone())));
        }
        found
    }

    /// The hook's command, if it is installed.
    pub fn command(&self) -> Option<String> {
        let mut handlers = self.agent.events().iter().flat_map(|event| self.ours(event));
        handlers.find_map(|(handler, _)| command_of(&handler))
    }

    pub fn install(&self, command: &str) -> Result<(), String> {
        let object = |fields: Vec<(&str, CstInputValue)>| {
            CstInputValue::Object(fields.into_iter().map(|(k, v)| (k.into(), v)).collect())
        };
        let text = |text: &str| CstInputValue::String(text.into());
        let element = match self.agent {
            Agent::Cursor => object(vec![("command", text(command))]),
            _ => {
                let handler = object(vec![("type", text("command")), ("command", text(command))]);
                object(vec![("hooks", CstInputValue::Array(vec![handler]))])
            }
        };
        let top = self.root.object_value_or_create().ok_or("it is not a JSON object")?;
        if self.agent == Agent::Cursor && top.get("version").is_none() {
            top.append("version", CstInputValue::Number("1".into()));
        }
        let hooks = top.object_value_or_create("hooks").ok_or("its `hooks` is not an object")?;
        for event in self.agent.events() {
            if let [(only, _)] = &self.ours(event)[..]
                && command_of(only).as_deref() == Some(command)
            {
                continue;
            }
            self.remove_from(event);
            let list = hooks.array_value_or_create(event);
            list.ok_or_else(|| format!("its `{event}` is not a list"))?.append(element.clone());
        }
        Ok(())
    }

    /// Returns whether there was anything to remove.
    fn remove_from(&self, event: &str) -> bool {
        let found = self.ours(event);
        for (handler, element) in &found {
            let group = element.as_object().and_then(|group| group.array_value("hooks"));
            let is_shared = group.is_some_and(|group| group.elements().len() > 1);
            if is_shared { handler } else { element }.clone().remove();
        }
        !found.is_empty()
    }

    fn uninstall(&self) {
        let hooks = self.root.object_value().and_then(|top| top.get("hooks"));
        let Some((events, hooks)) = hooks.and_then(|it| Some((it.object_value()?, it))) else {
            return;
        };
        for event in self.agent.events().iter().filter(|event| self.remove_from(event)) {
            if events.array_value(event).is_some_and(|list| list.elements().is_empty()) {
                events.get(event).into_iter().for_each(|empty| empty.remove());
            }
        }
        if events.properties().is_empty() {
            hooks.remove();
        }
    }
}

/// What a file was before the hook went in, so that it can be given back to the byte.
#[derive(Serialize, Deserialize)]
struct Original {
    /// `None` if there was none.
    text: Option<String>,
    had_folder: bool,
}

fn refusal(path: &Path) -> impl Fn(String) -> Error {
    move |reason| Error::invalid("settings file", path.as_os_str().as_encoded_bytes(), reason)
}

fn read(agent: Agent, path: &Path) -> Result<Option<Settings>> {
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(stat) if !stat.is_file() => return Err(refusal(path)("it is not a file".into())),
        Ok(stat) if stat.len() > MAX_BYTES as u64 => {
            return Err(Error::limit(format!("the size in bytes of {path:?}"), MAX_BYTES));
        }
        _ => {}
    }
    Settings::parse(agent, &fs::read(path).context("read", path)?).map(Some).map_err(refusal(path))
}

fn original_path(store: &Store, path: &Path) -> PathBuf {
    own_file(store.path(), FOLDER, path.as_os_str().as_encoded_bytes())
}

/// A change of settings that is known to be possible.
pub struct Installation {
    path: PathBuf,
    old: Option<String>,
    was_installed: bool,
    new: String,
}

impl Installation {
    /// `sbx` is the words that run it.
    pub fn plan(agent: Agent, path: &Path, sbx: &[String]) -> Result<Self> {
        let found = read(agent, path)?;
        let old = found.as_ref().map(Settings::text);
        let settings = found.map_or_else(|| Settings::parse(agent, b""), Ok);
        let settings = settings.map_err(refusal(path))?;
        let was_installed = settings.command().is_some();
        let words = sbx.iter().map(String::as_str).chain(["hook", "run", agent.name()]);
        settings.install(&shell_line(words)).map_err(refusal(path))?;
        Ok(Self { path: path.into(), old, was_installed, new: settings.text() })
    }

    /// Returns whether it changed anything.
    pub fn apply(self, store: &Store) -> Result<bool> {
        if self.old.as_ref() == Some(&self.new) {
            return Ok(false);
        }
        if !self.was_installed {
            let had_folder = self.path.parent().is_some_and(Path::exists);
            let original = serde_json::json!(Original { text: self.old, had_folder }).to_string();
            replace_file(&original_path(store, &self.path), original.as_bytes(), false)?;
        }
        replace_file(&self.path, self.new.as_bytes(), true).map(|()| true)
    }
}

/// Returns whether the hook was there.
pub fn uninstall(store: &Store, agent: Agent, path: &Path) -> Result<bool> {
    let Some(settings) = read(agent, path)? else { return Ok(false) };
    let Some(command) = settings.command() else { return Ok(false) };
    let kept = original_path(store, path);
    let is_all_that_changed = |original: &Original| {
        let again = Settings::parse(agent, original.text.as_deref().unwrap_or("").as_bytes());
        again.is_ok_and(|again| again.install(&command).is_ok() && again.text() == settings.text())
    };
    let original = serde_json::from_slice(&fs::read(&kept).unwrap_or_default()).ok();
    match original.filter(is_all_that_changed) {
        Some(Original { text: Some(text), .. }) => replace_file(path, text.as_bytes(), true)?,
        Some(Original { text: None, had_folder }) => {
            fs::remove_file(path).context("remove", path)?;
            // It stays if the agent has put anything there since.
            let _ = path.parent().filter(|_| !had_folder).map(fs::remove_dir);
        }
        None => {
            settings.uninstall();
            replace_file(path, settings.text().as_bytes(), true)?;
        }
    }
    let _ = fs::remove_file(kept);
    Ok(true)
}
