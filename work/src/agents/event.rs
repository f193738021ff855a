//! What an agent says to its hook, in one form for all of them.

use std::path::PathBuf;

use sbx_store::{Error, Result};
use serde_json::Value;

use super::Agent;
use crate::verbs::Excerpt;

pub const MAX_EVENT_BYTES: usize = 256 << 20;
/// What fits in a request, with room to spare.
const SMALL_EVENT_BYTES: usize = 3 << 20;
const MAX_TEXT_BYTES: usize = 16 << 10;
const MAX_NAME_BYTES: usize = 256;

pub struct Event {
    pub(super) agent: Agent,
    pub(super) conversation: String,
    pub(super) transcript: Option<PathBuf>,
    /// Where it may be working, likeliest first.
    pub(super) dirs: Vec<PathBuf>,
    pub(super) what: What,
}

pub(super) enum What {
    Prompt { text: String, fingerprint: String },
    Tool(ToolCall),
    End,
}

pub(super) struct ToolCall {
    pub name: String,
    /// Empty if the agent gives none.
    pub id: String,
    /// As JSON.
    pub input: String,
    /// For a shell.
    pub command: Option<String>,
    pub file: Option<String>,
    pub output: Vec<u8>,
    pub exit_code: Option<i64>,
    pub has_failed: bool,
    pub duration_ms: Option<u64>,
}

/// JavaScript cuts text in the middle of a surrogate pair, and JSON's readers refuse the half.
pub(super) fn parse_json(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(bytes).or_else(|_| {
        let text = String::from_utf8_lossy(bytes);
        let (mut rest, mut whole) = (text.trim_start_matches('\u{feff}'), String::new());
        let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
        while let Some(at) = rest.find('\\') {
            whole += &rest[..at];
            rest = &rest[at..];
            let (length, is_sound) = match (unit(rest), rest.get(6..).and_then(unit)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (12, true),
                (Some(0xd800..0xe000), _) => (6, false),
                _ => (if rest.starts_with(r"\\") { 2 } else { 1 }, true),
            };
            whole += if is_sound { &rest[..length] } else { "\u{fffd}" };
            rest = &rest[length..];
        }
        serde_json::from_str(&(whole + rest))
    })
}

fn parse_event(bytes: &[u8]) -> Result<Value> {
    let event = parse_json(bytes).map_err(|error| Error::invalid("event", "JSON", error))?;
    match event.is_object() {
        true => Ok(event),
        false => Err(Error::invalid("event", "JSON", "it is not an object")),
    }
}

/// The same event, with no more of its long texts and lists than a commit would keep.
pub fn shrink_event(bytes: Vec<u8>) -> Result<Vec<u8>> {
    fn shrink(value: &mut Value, items: usize) {
        match value {
            Value::String(text) => *text = String::from_utf8_lossy(&excerpt(text)).into_owned(),
            Value::Array(list) => {
                list.truncate(items);
                list.iter_mut().for_each(|item| shrink(item, items));
            }
            Value::Object(fields) => fields.values_mut().for_each(|field| shrink(field, items)),
            _ => {}
        }
    }
    if bytes.len() <= SMALL_EVENT_BYTES {
        return Ok(bytes);
    }
    let mut event = parse_event(&bytes)?;
    for items in [1000, 10, 1] {
        shrink(&mut event, items);
        if let Some(small) = Some(event.to_string()).filter(|it| it.len() <= SMALL_EVENT_BYTES) {
            return Ok(small.into_bytes());
        }
    }
    Err(Error::limit("the size in bytes of an event's fields", SMALL_EVENT_BYTES))
}

fn excerpt(text: &str) -> Vec<u8> {
    let mut excerpt = Excerpt::default();
    excerpt.push(text.as_bytes());
    excerpt.finish()
}

fn clip(text: &str, limit: usize) -> String {
    let kept = text[..text.floor_char_boundary(limit)].replace('\0', "\u{fffd}");
    if text.len() > limit { kept + " ..." } else { kept }
}

/// The first of these fields that is there.
fn first<'a>(value: &'a Value, names: &[&str]) -> &'a Value {
    names.iter().map(|name| &value[name]).find(|found| !found.is_null()).unwrap_or(&Value::Null)
}

fn text(value: &Value, names: &[&str], limit: usize) -> Option<String> {
    first(value, names).as_str().filter(|text| !text.is_empty()).map(|text| clip(text, limit))
}

/// A tool's input as its commit keeps it.
pub(super) fn input_text(input: &Value) -> String {
    clip(&input.to_string(), MAX_TEXT_BYTES)
}

impl Event {
    /// `None` for one that is of no interest. `dir` is where the hook was run.
    pub fn parse(agent: Agent, bytes: &[u8], dir: Option<PathBuf>) -> Result<Option<Self>> {
        let event = parse_event(bytes)?;
        // Cursor also runs the hooks that were installed for Claude Code.
        let agent = if event["cursor_version"].is_string() { Agent::Cursor } else { agent };
        let name = event["hook_event_name"].as_str();
        let name =
            name.ok_or_else(|| Error::invalid("event", "JSON", "it has no hook_event_name"))?;
        let place = |agent: Agent| agent.events().iter().position(|known| *known == name);
        let what = match Agent::ALL.into_iter().find_map(place) {
            None => return Ok(None),
            Some(0) => What::Prompt {
                text: text(&event, &["prompt"], MAX_TEXT_BYTES).unwrap_or_default(),
                fingerprint: blake3::hash(bytes).to_string(),
            },
            Some(1) => What::End,
            Some(_) => What::Tool(ToolCall::of(&event, name.ends_with("Failure"))),
        };
        let path = |value: &Value| value.as_str().map(PathBuf::from).filter(|it| it.is_absolute());
        let roots = event["workspace_roots"].as_array().into_iter().flatten();
        Ok(Some(Self {
            agent,
            conversation: text(&event, &["conversation_id", "session_id"], MAX_NAME_BYTES)
                .unwrap_or_default(),
            transcript: path(&event["transcript_path"]),
            dirs: [&event["cwd"]].into_iter().chain(roots).filter_map(path).chain(dir).collect(),
            what,
        }))
    }
}

impl ToolCall {
    fn of(event: &Value, is_failure: bool) -> Self {
        // Cursor gives objects as JSON within a string.
        let opened = |value: &Value| {
            let inner = value.as_str().filter(|_| event["conversation_id"].is_string());
            let inner = inner.and_then(|text| parse_json(text.as_bytes()).ok());
            inner.filter(Value::is_object).unwrap_or_else(|| value.clone())
        };
        let input = opened(&event["tool_input"]);
        let result =
            opened(first(event, &["tool_response", "tool_output", "error", "error_message"]));
        let streams =
            ["llmContent", "output", "stdout", "stderr"].map(|name| result[name].as_str());
        let output = match &result {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            _ if streams.iter().any(Option::is_some) => {
                Vec::from_iter(streams.into_iter().flatten().filter(|it| !it.is_empty())).join("\n")
            }
            other => format!("{other:#}"),
        };
        let name = text(event, &["tool_name"], MAX_NAME_BYTES).unwrap_or("tool".into());
        let command = text(&input, &["command"], MAX_TEXT_BYTES).filter(|_| name != "apply_patch");
        let has_failed = is_failure || !result["error"].is_null();
        let stated = match (&result["llmContent"], output.lines().next()) {
            // Gemini CLI names a code only if it is not 0, after the output.
            (Value::String(_), _) => {
                let end = output.lines().rev().take(4);
                end.into_iter().find_map(|line| line.strip_prefix("Exit Code: "))
            }
            (_, line) => line.filter(|_| is_failure).and_then(|it| it.strip_prefix("Exit code ")),
        };
        let stated = stated.filter(|_| command.is_some()).and_then(|code| code.trim().parse().ok());
        Self {
            id: text(event, &["tool_use_id"], MAX_NAME_BYTES).unwrap_or_default(),
            input: input_text(&input),
            file: text(&input, &["file_path", "notebook_path", "path"], MAX_TEXT_BYTES),
            output: excerpt(&output),
            exit_code: first(&result, &["exit_code", "exitCode"]).as_i64().or(stated),
            duration_ms: first(event, &["duration_ms", "duration"]).as_f64().map(|ms| ms as u64),
            name,
            command,
            has_failed,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_surrogate_pair_is_replaced_and_nothing_else() {
        let parsed =
            parse_json(br#"["\ud83d", "\ud83d\ude00\ude00", "\\ud83d \n\u00e9"]"#).unwrap();
        assert_eq!(parsed, serde_json::json!(["\u{fffd}", "😀\u{fffd}", "\\ud83d \né"]));
        for broken in [&br#""\u"#[..], b"\\", "\"\\ué€\"".as_bytes()] {
            assert!(parse_json(broken).is_err());
        }
    }
}
