//! Keeping a result small enough for an agent's context.

use serde_json::Value;

pub const MAX_BYTES: usize = 32 << 10;
pub const MAX_ITEMS: usize = 200;
/// Ids and most paths are shorter, and are never cut.
const MIN_TEXT_BYTES: usize = 256;

/// The start and the end of a stream, so that two fit in a result.
#[derive(Default)]
pub struct Ends {
    kept: Vec<u8>,
    left_out: usize,
}

impl Ends {
    const START_BYTES: usize = MAX_BYTES / 8;
    const BYTES: usize = MAX_BYTES / 3;

    pub fn push(&mut self, data: &[u8]) {
        self.kept.extend(data);
        if let Some(excess) = self.kept.len().checked_sub(Self::BYTES) {
            self.left_out += self.kept.drain(Self::START_BYTES..Self::START_BYTES + excess).len();
        }
    }

    pub fn into_text(mut self) -> String {
        if self.left_out > 0 {
            let gap = format!("\n[{} bytes left out]\n", self.left_out);
            self.kept.splice(Self::START_BYTES..Self::START_BYTES, gap.bytes());
        }
        String::from_utf8_lossy(&self.kept).into()
    }
}

/// Shortens lists and texts until `result` is within [`MAX_BYTES`], and marks it if any was.
pub fn fit(mut result: Value) -> Value {
    let (mut items, mut text_bytes) = (MAX_ITEMS, MAX_BYTES);
    loop {
        if let Value::Object(fields) = &mut result
            && fields
                .values_mut()
                .fold(false, |was_cut, field| cut(field, items, text_bytes) | was_cut)
        {
            fields.insert("truncated".into(), true.into());
        }
        if result.to_string().len() <= MAX_BYTES || items == 0 {
            return result;
        } else if text_bytes > MIN_TEXT_BYTES {
            text_bytes = MIN_TEXT_BYTES.max(text_bytes * 3 / 4);
        } else {
            items /= 2;
        }
    }
}

fn cut(value: &mut Value, items: usize, text_bytes: usize) -> bool {
    let mut was_cut = false;
    match value {
        Value::String(text) if text.len() > text_bytes => {
            text.truncate(text.floor_char_boundary(text_bytes));
            was_cut = true;
        }
        Value::Array(list) => {
            was_cut = list.len() > items;
            list.truncate(items);
            list.iter_mut().for_each(|item| was_cut |= cut(item, items, text_bytes));
        }
        Value::Object(fields) => {
            // A record keeps its few fields; a map of metadata does not.
            let (before, mut count) = (fields.len(), 0);
            fields.retain(|name, _| {
                count += 1;
                count <= items.max(8) && name.len() <= text_bytes
            });
            was_cut = fields.len() < before;
            fields.values_mut().for_each(|field| was_cut |= cut(field, items, text_bytes));
        }
        _ => {}
    }
    was_cut
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_result_fits_and_keeps_its_id() {
        let wide: serde_json::Map<_, _> =
            (0..300).map(|key| (key.to_string(), "é\u{1}".repeat(100).into())).collect();
        for large in [json!("é".repeat(100_000)), json!(vec!["x"; 1000]), json!(vec![wide; 5])] {
            let result = fit(json!({ "id": "a".repeat(64), "large": large }));
            assert!(result.to_string().len() <= MAX_BYTES);
            assert_eq!(
                (&result["id"], &result["truncated"]),
                (&json!("a".repeat(64)), &json!(true))
            );
        }
        assert_eq!(fit(json!({ "small": [1] })), json!({ "small": [1] }));
    }
}
