//! Cutting an agent's transcript, which is a line of JSON for each record, after a tool call.
//!
//! An agent records a call's result only after its hook has run. So a commit has the transcript up to
//! the call, and the result comes from a later copy, or else from the commit's own output.

use std::collections::HashSet;
use std::os::unix::fs::FileExt;

use bstr::ByteSlice;
use sbx_store::history::Transcript;
use serde_json::{Value, json};

use super::Agent;
use super::event::{input_text, parse_json};

/// How far from its end Codex's transcript is searched for the command that has just run.
const RECENT_BYTES: u64 = 1 << 20;
/// Providers sign these, and refuse them once they are changed.
const SIGNED: [&str; 4] = ["thinking", "signature", "encrypted_content", "thoughtSignature"];

pub(super) struct Call<'a> {
    pub id: &'a str,
    pub tool: &'a str,
    pub input: &'a str,
    pub output: &'a str,
}

/// Each record with the offset of its end. A line that is still being written is none.
fn records(bytes: &[u8]) -> impl Iterator<Item = (usize, Value)> {
    let ends = bytes.lines_with_terminator().scan(0, |end, line| {
        *end += line.len();
        Some((*end, line))
    });
    ends.filter_map(|(end, line)| Some((end, parse_json(line).ok().filter(Value::is_object)?)))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Codex's event does not have it.
pub(super) fn codex_exit_code(transcript: &Transcript, call: &str) -> Option<i64> {
    let start = transcript.size.saturating_sub(RECENT_BYTES);
    let mut recent = vec![0; (transcript.size - start) as usize];
    transcript.file.read_exact_at(&mut recent, start).ok().filter(|()| !call.is_empty())?;
    recent.lines().rev().filter(|line| line.contains_str(call)).find_map(|line| {
        let item = &parse_json(line).ok()?["payload"]["item"];
        item["exit_code"].as_i64().filter(|_| item["id"] == call)
    })
}

pub(super) fn whole(bytes: &[u8]) -> Vec<Value> {
    records(bytes).map(|(_, record)| record).collect()
}

/// Whether the model has said anything. Agents resume no conversation in which it has not.
pub(super) fn has_answer(records: &[Value]) -> bool {
    records.iter().any(|record| {
        let payload = &record["payload"];
        matches!(record["type"].as_str(), Some("assistant" | "gemini"))
            || payload["role"] == "assistant"
            || payload["call_id"].is_string()
    })
}

/// The records of `bytes` up to the call's result, if it has that. The hook saw `seen` of them.
pub(super) fn through(agent: Agent, bytes: &[u8], seen: usize, call: &Call) -> Option<Vec<Value>> {
    if agent == Agent::Gemini {
        return through_gemini(bytes, seen, call);
    }
    let mut kept = Vec::new();
    for (_, record) in records(bytes).filter(|_| !call.id.is_empty()) {
        let payload = &record["payload"];
        let is_result = items(&record["message"]["content"]).any(|it| it["tool_use_id"] == call.id)
            || (payload["call_id"] == call.id
                && payload["type"].as_str().is_some_and(|kind| kind.ends_with("call_output")));
        kept.push(record);
        if is_result {
            return Some(kept);
        }
    }
    None
}

/// Its events name no call. Its records repeat a message, with all its calls, as those make progress.
fn through_gemini(bytes: &[u8], seen: usize, call: &Call) -> Option<Vec<Value>> {
    let (mut kept, mut finished) = (Vec::new(), HashSet::new());
    for (end, mut record) in records(bytes) {
        let calls = Vec::from_iter(items(&record["toolCalls"]).enumerate());
        let is_new = |it: &Value| !it["result"].is_null() && !finished.contains(&it["id"]);
        let new = Vec::from_iter(calls.into_iter().filter(|(_, it)| is_new(it)));
        let named = new.iter().filter(|(_, it)| it["name"] == call.tool && end > seen);
        let is_asked = |it: &Value| input_text(&it["args"]) == call.input;
        // A tool may rewrite its input, which then matches no call's.
        let is_any_asked = items(&record["toolCalls"]).any(is_asked);
        let found = named.into_iter().find(|(_, it)| is_asked(it) || !is_any_asked).map(|it| it.0);
        finished.extend(Vec::from_iter(new.iter().map(|(_, it)| it["id"].clone())));
        if let Some((at, calls)) =
            found.zip(record.get_mut("toolCalls").and_then(Value::as_array_mut))
        {
            calls.truncate(at + 1);
            kept.push(record);
            return Some(kept);
        }
        kept.push(record);
    }
    None
}

/// The record that gives the call its result, if `records` have the call.
pub(super) fn result(agent: Agent, records: &[Value], call: &Call, uuid: &str) -> Option<Value> {
    let mut newest = records.iter().rev();
    match agent {
        Agent::Claude => {
            let has_call =
                |it: &&Value| items(&it["message"]["content"]).any(|it| it["id"] == call.id);
            let asked = newest.find(has_call)?;
            let block =
                json!({"type": "tool_result", "tool_use_id": call.id, "content": call.output});
            let mut record = json!({
                "type": "user", "uuid": uuid, "parentUuid": asked["uuid"],
                "message": {"role": "user", "content": [block]},
            });
            for key in ["sessionId", "timestamp", "cwd", "version", "userType", "isSidechain"] {
                record[key] = asked[key].clone();
            }
            Some(record)
        }
        Agent::Codex => {
            let is_call =
                |it: &&Value| it["type"] == "response_item" && it["payload"]["call_id"] == call.id;
            let kind = format!("{}_output", newest.find(is_call)?["payload"]["type"].as_str()?);
            let last = records.last()?;
            Some(json!({
                "timestamp": last["timestamp"],
                "ordinal": last["ordinal"].as_u64().map(|ordinal| ordinal.saturating_add(1)),
                "type": "response_item",
                "payload": {"type": kind, "call_id": call.id, "output": call.output},
            }))
        }
        Agent::Gemini => {
            let mut record = newest.find(|it| it["toolCalls"].is_array())?.clone();
            let calls = record["toolCalls"].as_array_mut()?;
            let is_open = |it: &Value| it["name"] == call.tool && it["result"].is_null();
            let at =
                calls.iter().position(|it| is_open(it) && input_text(&it["args"]) == call.input);
            calls.truncate(at.or(calls.iter().position(is_open))? + 1);
            let open = calls.last_mut()?;
            let response = json!({"output": call.output});
            let response = json!({"id": open["id"], "name": call.tool, "response": response});
            open["result"] = json!([{"functionResponse": response}]);
            open["status"] = "success".into();
            Some(record)
        }
        Agent::Cursor => None,
    }
}

/// Gives a record to a new conversation, which may be in another directory. Each pair is old and new.
pub(super) fn transplant(value: &mut Value, ids: (&str, &str), dirs: (&str, &str)) {
    match value {
        Value::String(text) if text == ids.0 => *text = ids.1.into(),
        Value::String(text) if dirs.0 != dirs.1 && dirs.0.len() > 1 => *text = moved(text, dirs),
        Value::Array(items) => items.iter_mut().for_each(|item| transplant(item, ids, dirs)),
        Value::Object(fields) => {
            let plain = fields.iter_mut().filter(|(key, _)| !SIGNED.contains(&key.as_str()));
            plain.for_each(|(_, field)| transplant(field, ids, dirs));
        }
        _ => {}
    }
}

/// Otherwise the agent of a fork would go on using the original's files, by their absolute paths.
fn moved(text: &str, (old, new): (&str, &str)) -> String {
    let is_in_name = |c: char| c.is_alphanumeric() || "-_".contains(c);
    let (mut out, mut done) = (String::new(), 0);
    for (at, _) in text.match_indices(old) {
        let (before, after) = (&text[..at], &text[at + old.len()..]);
        let is_longer = after.strip_prefix('.').unwrap_or(after).starts_with(is_in_name);
        // Arguments are JSON within JSON, where a line ends in `\n`.
        if !is_longer && (!before.ends_with(is_in_name) || before.ends_with(r"\n")) {
            out.extend([&text[done..at], new]);
            done = at + old.len();
        }
    }
    out + &text[done..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_move() {
        let text = "/a/ws /a/ws/f \"/a/ws\" /a/ws2 /a/ws.old /b/a/ws file:///a/ws in /a/ws.";
        let expected = "/new /new/f \"/new\" /a/ws2 /a/ws.old /b/a/ws file:///new in /new.";
        assert_eq!(moved(text, ("/a/ws", "/new")), expected);
    }

    #[test]
    fn the_later_calls_of_a_gemini_message_are_cut_off() {
        let call = |id: u8, done: bool| json!({"id": id, "name": "write", "args": {"n": id % 2}, "result": done.then_some(id)});
        let line = |calls: Vec<Value>| format!("{}\n", json!({"toolCalls": calls}));
        let seen = line(vec![call(1, true)]) + &line([2, 3, 4].map(|id| call(id, false)).into());
        let all = seen.clone() + &line([2, 3, 4].map(|id| call(id, true)).into());
        let wanted = Call { id: "", tool: "write", input: r#"{"n":1}"#, output: "" };
        let kept = through(Agent::Gemini, all.as_bytes(), seen.len(), &wanted).unwrap();
        assert_eq!(kept[2..], [json!({"toolCalls": [call(2, true), call(3, true)]})]);
    }
}
