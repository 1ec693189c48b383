//! The beginning of a value that is too large to keep or to show whole.

use levada_proto::Value;
use levada_proto::value::Entries;

/// The most values in a preview. With `TEXT_BYTES`, this bounds its size and the time to make it.
const VALUES: usize = 64;
/// The most items that are shown of a list.
const ITEMS: usize = 5;
const TEXT_BYTES: usize = 200;
/// The most JSON that is parsed for a preview.
const PARSED_BYTES: u64 = 64 << 10;

/// Returns a small value with no bytes, which says in brackets what it leaves out. It never reads
/// from the store, and holds on to no part of `value`.
pub(crate) fn preview(value: &Value) -> Value {
    Room { values: VALUES, parsed_bytes: PARSED_BYTES }.cut(value)
}

struct Room {
    values: usize,
    parsed_bytes: u64,
}

impl Room {
    fn cut(&mut self, value: &Value) -> Value {
        self.values = self.values.saturating_sub(1);
        let left = self.parsed_bytes.checked_sub(value.unpacking_cost());
        self.parsed_bytes = left.unwrap_or(self.parsed_bytes);
        match left.and_then(|_| value.unpacked().ok()) {
            None => note(format!("about {} bytes", value.weight().total_bytes())),
            Some(Value::Bytes(blob)) => note(format!("{} bytes", blob.len())),
            Some(Value::Text(text)) => cut_to(text, TEXT_BYTES).as_str().into(),
            Some(Value::List(items)) => {
                let has_room = |item| (self.values > 0).then(|| self.cut(item));
                let mut shown = Vec::from_iter(items.iter().take(ITEMS).map_while(has_room));
                let more = items.len() - shown.len();
                shown.extend((more > 0).then(|| note(format!("{more} items"))));
                Value::list(shown)
            }
            Some(Value::Map(entries)) => {
                let mut shown = Entries::new();
                for (key, item) in entries.iter() {
                    if self.values == 0 {
                        shown.insert(
                            "...".into(),
                            note(format!("{} keys", entries.len() - shown.len())),
                        );
                        break;
                    }
                    shown.insert(cut_to(key, TEXT_BYTES).into(), self.cut(item));
                }
                Value::map(shown)
            }
            Some(scalar) => scalar.clone(),
        }
    }
}

fn note(what: String) -> Value {
    format!("[{what} cut]").as_str().into()
}

/// Keeps about `most_bytes` of a text, half from each end. By the mark between them, a mask finds a
/// secret that crosses the cut.
pub(super) fn cut_to(text: &str, most_bytes: usize) -> String {
    if text.len() <= most_bytes {
        return text.to_owned();
    }
    let head = text.floor_char_boundary(most_bytes / 2);
    let tail = text.ceil_char_boundary(text.len() - most_bytes / 2);
    // Counting the characters of a huge text would take too long, so its bytes stand for them.
    let middle = &text[head..tail];
    let count = if middle.len() <= 1 << 20 { middle.chars().count() } else { middle.len() };
    format!("{} [{count} characters cut] {}", &text[..head], &text[tail..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_preview_is_small_and_says_what_it_leaves_out() {
        let numbers = || Value::list((0..1000).map(Value::Int).collect());
        let wide = (0..1000).map(|key| (key.to_string().into(), numbers())).collect();
        let value = Value::record([
            ("data", Value::Bytes(vec![0; 70_000].into())),
            ("text", "é".repeat(1000).as_str().into()),
            ("wide", Value::map(wide)),
        ]);
        let text = preview(&value).to_json().unwrap().text;
        let said =
            ["[70000 bytes cut]", "é [900 characters cut] é", "4,\"[995 items cut]", "keys cut]"];
        assert!(said.iter().all(|piece| text.contains(piece)) && text.len() < 2000, "{text}");
    }
}
