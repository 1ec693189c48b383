//! Hides secrets in what an instance prints and raises, and in the values that are shown.

mod bytes;
mod escapes;
mod values;

use std::collections::BTreeSet;
use std::sync::{Arc, LazyLock, OnceLock};

use aho_corasick::{AhoCorasick, MatchKind};
use levada_proto::Failure;
use levada_system::blocking;
use regex::Regex;
use serde_json::Value;

/// The shortest text that is hidden. Hiding shorter ones would spoil more text than it protects.
const SHORTEST_HIDDEN: usize = 4;
/// The most cuts that are examined in one text. A trace may quote several messages that were cut.
const MAX_CUTS: usize = 1000;
const STARS: &str = "***";

/// What an SDK writes where it has cut a long message or trace.
static CUT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r" \[[0-9]+ characters cut\] ?").expect("it is valid"));

#[derive(Clone, Default)]
pub struct Mask(Option<Arc<Hidden>>);

struct Hidden {
    texts: BTreeSet<String>,
    searcher: AhoCorasick,
    /// Finds the texts in bytes. It is built when it is first needed.
    in_bytes: OnceLock<bytes::ByteSearcher>,
}

impl Mask {
    /// Makes a mask that hides each line of each secret, as logs pass line by line. If a secret is
    /// JSON, the strings in it are hidden too. So are the usual escaped forms of all these.
    pub fn new<'a>(secrets: impl Iterator<Item = &'a String>) -> Self {
        let mut texts = BTreeSet::new();
        for secret in secrets {
            add_lines(&mut texts, secret);
            add_strings(&mut texts, &serde_json::from_str(secret).unwrap_or_default());
        }
        texts.extend(Vec::from_iter(texts.iter().flat_map(|text| escapes::forms_of(text))));
        Self((!texts.is_empty()).then(|| {
            let searcher =
                AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&texts);
            let searcher = searcher.expect("secrets are small");
            Arc::new(Hidden { searcher, texts, in_bytes: OnceLock::new() })
        }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) async fn failure(&self, mut failure: Box<Failure>) -> Box<Failure> {
        if self.is_empty() {
            return failure;
        }
        // Its cost depends on the sizes of both the failure and the secrets.
        let mask = self.clone();
        blocking(move || {
            mask.hide_in(&mut failure);
            failure
        })
        .await
    }

    /// Masks a failure's types, message and trace. Blocks.
    pub fn hide_in(&self, failure: &mut Failure) {
        failure.types.iter_mut().for_each(|text| *text = self.text(std::mem::take(text)));
        for text in [&mut failure.message].into_iter().chain(&mut failure.trace) {
            *text = self.text_with_cuts(text);
        }
    }

    /// Also hides the start of a secret that ends at a cut, and the end of one that follows it.
    pub fn text_with_cuts(&self, text: &str) -> String {
        let Some(Hidden { texts, searcher, .. }) = self.0.as_deref() else {
            return text.to_owned();
        };
        let mut spans: Vec<_> = searcher.find_iter(text).map(|found| found.range()).collect();
        let halves =
            || texts.iter().flat_map(|it| it.char_indices().skip(1).map(|(at, _)| it.split_at(at)));
        for cut in CUT.find_iter(text).take(MAX_CUTS) {
            let (before, after) = (&text[..cut.start()], &text[cut.end()..]);
            let heads = halves().filter(|(head, _)| before.ends_with(head)).map(|it| it.0.len());
            let tails = halves().filter(|(_, tail)| after.starts_with(tail)).map(|it| it.1.len());
            spans.extend(heads.max().map(|length| cut.start() - length..cut.start()));
            spans.extend(tails.max().map(|length| cut.end()..cut.end() + length));
        }
        spans.sort_by_key(|span| span.start);
        let (mut masked, mut done) = (String::new(), 0);
        for span in spans {
            if span.start >= done {
                masked.extend([&text[done..span.start], STARS]);
            }
            done = done.max(span.end);
        }
        masked + &text[done..]
    }

    /// Masks the start of a longer text, which may end in the middle of a secret.
    pub fn start_of_text(&self, start: &str) -> String {
        const MARK: &str = " [0 characters cut]";
        self.text_with_cuts(&[start, MARK].concat()).trim_end_matches(MARK).to_owned()
    }

    /// Returns where to break a line that has not ended, so that no secret is cut in two.
    pub(crate) fn safe_break(&self, line: &[u8]) -> usize {
        let Some(hidden) = &self.0 else { return line.len() };
        let place = line.len().saturating_sub(hidden.searcher.max_pattern_len());
        let before = hidden.searcher.find_iter(line).take_while(|found| found.start() < place);
        before.last().map_or(place, |found| found.end().max(place))
    }

    pub fn text(&self, text: String) -> String {
        let Some(hidden) = &self.0 else { return text };
        let mut masked = String::with_capacity(text.len());
        hidden.searcher.replace_all_with(&text, &mut masked, |_, _, masked| {
            masked.push_str(STARS);
            true
        });
        masked
    }
}

fn add_lines(texts: &mut BTreeSet<String>, text: &str) {
    let lines = text.lines().map(str::trim);
    texts.extend(lines.filter(|line| line.len() >= SHORTEST_HIDDEN).map(Into::into));
}

fn add_strings(texts: &mut BTreeSet<String>, json: &Value) {
    match json {
        Value::String(text) => add_lines(texts, text),
        Value::Array(items) => items.iter().for_each(|item| add_strings(texts, item)),
        Value::Object(entries) => entries.values().for_each(|value| add_strings(texts, value)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(secrets: &[&str]) -> Mask {
        Mask::new(Vec::from_iter(secrets.iter().map(|secret| secret.to_string())).iter())
    }

    #[test]
    fn no_break_in_a_line_lets_a_secret_through() {
        let mask = mask(&["sesame", "abab"]);
        let line = "one sesame two abab sesamesesame three";
        for read in 0..=line.len() {
            let (first, rest) = line.split_at(mask.safe_break(&line.as_bytes()[..read]));
            let whole = mask.text(first.into()) + &mask.text(rest.into());
            assert_eq!(whole, "one *** two *** ****** three", "after {read} bytes");
        }
    }

    #[test]
    fn no_cut_in_an_error_lets_any_part_of_a_secret_through() {
        let (mask, message) = (mask(&["ÄBCDÉFGÄ", "GOOD"]), "xx ÄBCDÉFGÄ yy ÄBCDÉFGÄGOOD zz");
        let places = || message.char_indices().map(|(at, _)| at);
        for (from, to) in places().flat_map(|from| places().map(move |to| (from, to))) {
            let cut = format!("{} [9 characters cut] {}", &message[..from], &message[to..]);
            let masked = mask.text_with_cuts(&cut);
            assert!(!masked.contains(char::is_uppercase), "{masked}");
            let start = mask.start_of_text(&message[..from]);
            assert!(!start.contains(|c: char| c.is_uppercase() || c == '['), "{start}");
        }
    }

    #[test]
    fn escaped_forms_are_hidden() {
        let mask = mask(&[r#"pä"s'/\😀"#]);
        let forms = [
            r#"pä\"s'/\\😀"#,
            r#"pä\\\"s'/\\\\😀"#,
            r#"p\u00e4\"s'/\\\ud83d\ude00"#,
            r#"p\u00E4\"s'\/\\\uD83D\uDE00"#,
            r#"pä"s\'/\\😀"#,
            r#"p\xc3\xa4"s\'/\\\xf0\x9f\x98\x80"#,
            "p%C3%A4%22s%27%2F%5C%F0%9F%98%80",
            "p%C3%A4%22s%27/%5C%F0%9F%98%80",
        ];
        forms.iter().for_each(|form| assert_eq!(mask.text(format!("<{form}>")), "<***>"));
    }

    #[test]
    fn a_value_is_masked_in_its_strings_keys_numbers_and_bytes() {
        use levada_proto::Value;
        let mask = mask(&["sésame", "31415"]);
        let plain = r#"{"sésame": "a s\u00e9same", "***": [31415, 3141], "n": 1.0}"#;
        let plain = Value::from_json(plain.as_bytes()).unwrap();
        let masked = mask.value(&plain, false).unwrap().unwrap();
        let expected = r#"{"***":"a ***","*** (2)":["***",3141],"n":1.0}"#;
        assert_eq!(masked.to_json().unwrap().text, expected);
        assert!(mask.value(&masked, false).unwrap().is_none());

        let wide = |text: &str| Vec::from_iter(text.chars().flat_map(|c| (c as u32).to_le_bytes()));
        let bytes = Value::Bytes(["<sésame>".into(), wide("<sésame>")].concat().into());
        let Some(Value::Bytes(masked)) = mask.value(&bytes, false).unwrap() else { panic!() };
        assert_eq!(masked.contents().unwrap(), ["<*******>".into(), wide("<******>")].concat());
    }

    #[test]
    fn the_strings_in_a_json_secret_are_hidden() {
        let mask = mask(&[r#"{"user": {"keys": ["first\nsecond", "caf\u00e9"]}, "on": "no"}"#]);
        let printed = r"{'user': {'keys': ['first\nsecond', 'café']}, 'on': 'no'}";
        assert_eq!(
            mask.text(printed.into()),
            r"{'user': {'keys': ['***\n***', '***']}, 'on': 'no'}"
        );
    }
}
