//! From text to the tree, within limits.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{Error, Location, MessageFormatter, Spanned, UserMessageFormatter};

use super::{Entry, Kind, Node, pitfalls};
use crate::mistake::{Mistake, Span};

// These limits count an alias as all that it stands for.
const MAX_NODES: usize = 500_000;
const MAX_TEXT_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 90;

pub(crate) fn parse(source: &str) -> Result<Node, Mistake> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        emit_comments: false,
        allow_numeric_underscores: false,
        null_as_string: true,
        reject_unsupported_tags: true,
        budget: serde_saphyr::budget! {
            enforce_alias_anchor_ratio: false,
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            max_events: 3 * MAX_NODES,
            max_aliases: MAX_NODES,
            max_anchors: MAX_NODES,
            max_merge_keys: MAX_NODES,
        },
    };
    let mut root: Node = serde_saphyr::from_str_with_options(source, options)
        .map_err(|error| explain(source, &error))?;
    pitfalls::check_scalars(source, &mut root)?;
    Ok(root)
}

fn explain(source: &str, error: &Error) -> Mistake {
    let at = error.location().map_or(0, |location| offset_of(source, &location));
    let span = at..at;
    let mistake = |message: &str| Mistake::new(span.clone(), message);
    let too_deep = || {
        mistake(&format!("lists and maps may nest at most {MAX_DEPTH} deep"))
            .help("flatten the blocks, or pass deep data as input")
    };
    match error.original_error() {
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. }
        | Error::AliasReplayStackDepthExceeded { .. } => too_deep(),
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => mistake(&format!(
            "with its aliases written out, a file may hold at most {MAX_NODES} values and {} MiB of text",
            MAX_TEXT_BYTES >> 20
        ))
        .help("repeat steps with `foreach`, and pass data as input"),
        Error::DuplicateMappingKey { key, .. } => {
            let key = key.as_deref().unwrap_or_default();
            mistake(&format!("the key `{key}` is here twice"))
                .help("remove one; if a new step begins here, put `- ` before it")
        }
        Error::MultipleDocuments { .. } => {
            mistake("a second YAML document begins here").help("give each workflow its own folder")
        }
        Error::UnknownAnchor { .. } => mistake("no anchor of this name comes before this alias")
            .help("mark the value with `&name` first; put text that begins with `*` in quotes"),
        Error::RecursiveReferencesRequireWeakTypes { .. } => {
            mistake("this alias is inside its own anchor").help("move it out of that value")
        }
        Error::MergeValueNotMapOrSeqOfMaps { .. } => {
            mistake("`<<` merges only maps").help("write `<<: *name`, for a map marked `&name`")
        }
        Error::Unexpected { expected: "string scalar", .. } => {
            mistake("a key must be text").help("an expression is written `${ }`, not `{{ }}`; put other text in quotes")
        }
        Error::NonFiniteFloat { .. } => {
            mistake("a number must be finite").help("if this is text, put it in quotes")
        }
        Error::UnsupportedTag { .. } => mistake("YAML takes the `!` before this for a tag, which has no meaning here")
            .help("put text that begins with `!` in quotes"),
        other => match UserMessageFormatter.format_message(other) {
            reason if reason.contains("recursion limit") => too_deep(),
            reason => pitfalls::explain_syntax(source, span.clone(), &reason),
        },
    }
}

/// Converts a line and a column, which is all that a syntax error has, to an offset.
fn offset_of(source: &str, location: &Location) -> usize {
    let ends_line = |at: &usize| !source[*at..].starts_with("\r\n");
    let breaks = source.match_indices(['\n', '\r']).map(|(at, _)| at).filter(ends_line);
    let lines_before = location.line().saturating_sub(1) as usize;
    let line_start = breaks.take(lines_before).last().map_or(0, |at| at + 1);
    let before = source[line_start..].chars().take(location.column().saturating_sub(1) as usize);
    line_start + before.map(char::len_utf8).sum::<usize>()
}

fn span_of(location: &Location) -> Span {
    let start = location.span().byte_offset().unwrap_or(0) as usize;
    start..start + location.span().byte_len().unwrap_or(0) as usize
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::<Kind>::deserialize(yaml)?;
        Ok(Self {
            kind: value,
            span: span_of(&defined),
            line: defined.line(),
            written: String::new(),
        })
    }
}

impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(yaml: D) -> Result<Self, D::Error> {
        yaml.deserialize_any(KindVisitor)
    }
}

struct KindVisitor;

impl<'de> Visitor<'de> for KindVisitor {
    type Value = Kind;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("text, a number, a boolean, a list or a map")
    }

    fn visit_unit<E>(self) -> Result<Kind, E> {
        Ok(Kind::Null)
    }

    fn visit_none<E>(self) -> Result<Kind, E> {
        Ok(Kind::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Kind, E> {
        Ok(Kind::Bool(flag))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Kind, E> {
        Ok(Kind::Integer(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Kind, E> {
        Ok(Kind::Integer(number.into()))
    }

    fn visit_i128<E>(self, number: i128) -> Result<Kind, E> {
        Ok(Kind::Integer(number))
    }

    fn visit_u128<E>(self, number: u128) -> Result<Kind, E> {
        Ok(Kind::Integer(number.try_into().unwrap_or(i128::MAX)))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Kind, E> {
        Ok(Kind::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Kind, E> {
        Ok(Kind::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut yaml: A) -> Result<Kind, A::Error> {
        let items = std::iter::from_fn(|| yaml.next_element().transpose());
        items.collect::<Result<_, _>>().map(Kind::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut yaml: A) -> Result<Kind, A::Error> {
        let mut entries = Vec::new();
        while let Some(key) = yaml.next_key::<Spanned<String>>()? {
            let key_span = span_of(&key.defined);
            entries.push(Entry { key: key.value, key_span, value: yaml.next_value()? });
        }
        Ok(Kind::Map(entries))
    }
}
