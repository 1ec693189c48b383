//! YAML as a tree that knows its positions, and typed access to it.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, Spanned, UserMessageFormatter};

use crate::mistake::{Mistake, Span};

const MAX_NODES: usize = 1_000_000;
const MAX_DEPTH: usize = 90;

const QUOTE_IT: &str = "put the whole value in quotes, such as \"${ input.name }\"";

#[derive(Debug)]
pub(crate) struct Node {
    pub kind: Kind,
    pub span: Span,
    pub line: u64,
    /// A number or a boolean as it stands in the file.
    pub written: String,
}

#[derive(Debug)]
pub(crate) enum Kind {
    Null,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub key_span: Span,
    pub value: Node,
}

pub(crate) fn parse(source: &str) -> Result<Node, Mistake> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        allow_numeric_underscores: false,
        null_as_string: true,
        reject_unsupported_tags: true,
        budget: serde_saphyr::budget! {
            enforce_alias_anchor_ratio: false,
            max_depth: MAX_DEPTH,
            max_nodes: MAX_NODES,
            max_events: 2 * MAX_NODES,
            max_merge_keys: MAX_NODES,
        },
    };
    let mut root: Node = serde_saphyr::from_str_with_options(source, options)
        .map_err(|error| syntax_mistake(source, &error))?;
    check_scalars(source, &mut root)?;
    Ok(root)
}

fn syntax_mistake(source: &str, error: &serde_saphyr::Error) -> Mistake {
    let location = error.location();
    let rendered = error.render_with_formatter(&UserMessageFormatter);
    let message = rendered.split(" at line ").next().unwrap_or(&rendered);
    let span = location.as_ref().map_or(0..0, span_of);
    let line = location.and_then(|at| source.lines().nth(at.line().saturating_sub(1) as usize));
    let mistake = Mistake::new(span, format!("not valid YAML: {message}"));
    match line.and_then(|line| line.split_once("${")) {
        Some((before, _)) if !before.ends_with(['"', '\'']) => mistake.help(format!(
            "YAML does not allow a bare `${{ }}` inside `{{ }}` or `[ ]`, or with `: ` in it; {QUOTE_IT}"
        )),
        _ => mistake,
    }
}

/// Catches what YAML would otherwise change in silence.
fn check_scalars(source: &str, node: &mut Node) -> Result<(), Mistake> {
    let written = source.get(node.span.clone()).unwrap_or_default();
    match &mut node.kind {
        Kind::List(items) => return items.iter_mut().try_for_each(|n| check_scalars(source, n)),
        Kind::Map(entries) => {
            return entries.iter_mut().try_for_each(|e| check_scalars(source, &mut e.value));
        }
        Kind::Float(_) if written.bytes().all(|b| matches!(b, b'0'..=b'9' | b'-' | b'+')) => {
            // YAML 1.2 reads `010` as ten. One too large stays too large, and is refused later.
            node.kind = Kind::Integer(written.parse().unwrap_or(i128::MAX));
        }
        _ => {}
    }
    if matches!(node.kind, Kind::Bool(_) | Kind::Integer(_) | Kind::Float(_)) {
        node.written = written.to_owned();
    }
    if written.starts_with(['"', '\'']) {
        return Ok(());
    }
    let rest = source.get(node.span.end..).unwrap_or_default();
    let rest = rest.trim_start_matches([' ', '\t', ':']);
    let comment = rest.strip_prefix('#').and_then(|comment| comment.lines().next());
    if comment.is_some_and(|comment| comment.contains("${") && !comment.starts_with(' ')) {
        let at = source.len() - rest.len();
        return Err(Mistake::new(at..at, "YAML takes the rest of this line for a comment")
            .help("put the whole value in quotes, such as \"Order #${ id }\""));
    }
    Ok(())
}

fn span_of(location: &Location) -> Span {
    let start = location.span().byte_offset().unwrap_or(0) as usize;
    start..start + location.span().byte_len().unwrap_or(0) as usize
}

impl Node {
    pub fn mistake(&self, message: impl Into<String>) -> Mistake {
        Mistake::new(self.span.clone(), message)
    }

    /// A mistake that says what `what` should have been.
    pub fn expected(&self, what: &str, shape: &str) -> Mistake {
        let found = match &self.kind {
            Kind::Null => "nothing",
            Kind::Bool(_) => "a boolean",
            Kind::Integer(_) | Kind::Float(_) => "a number",
            Kind::Text(_) => "text",
            Kind::List(_) => "a list",
            Kind::Map(_) => "a map",
        };
        self.mistake(format!("{what} must be {shape}, but here is {found}"))
    }

    pub fn text(&self, what: &str) -> Result<&str, Mistake> {
        match &self.kind {
            Kind::Text(text) => Ok(text),
            _ => Err(self.expected(what, "text")),
        }
    }

    pub fn list(&self, what: &str) -> Result<&[Node], Mistake> {
        match &self.kind {
            Kind::List(items) => Ok(items),
            _ => Err(self.expected(what, "a list, each item after a `- `")),
        }
    }

    /// A list, where a lone item need not be wrapped in one.
    pub fn one_or_more(&self) -> &[Node] {
        match &self.kind {
            Kind::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self, what: &str) -> Result<&[Entry], Mistake> {
        match &self.kind {
            Kind::Map(entries) => Ok(entries),
            _ => Err(self.expected(what, "a map of keys to values")),
        }
    }

    pub fn count(&self, what: &str, least: u32) -> Result<u32, Mistake> {
        const MOST: u32 = 1_000_000;
        let shape = format!("a whole number from {least} to {MOST}");
        match self.kind {
            Kind::Integer(n) if (least.into()..=MOST.into()).contains(&n) => Ok(n as u32),
            Kind::Integer(_) | Kind::Float(_) => {
                Err(self.mistake(format!("{what} must be {shape}")))
            }
            _ => Err(self.expected(what, &shape)),
        }
    }

    /// A map that may hold only the `known` keys. `planned` keys belong to the language, but this
    /// release cannot honour them.
    pub fn fields(
        &self,
        what: &str,
        known: &[&str],
        planned: &[&str],
    ) -> Result<Fields<'_>, Mistake> {
        let entries = self.entries(what)?;
        let Some(entry) = entries.iter().find(|entry| !known.contains(&entry.key.as_str())) else {
            return Ok(Fields { node: self, entries });
        };
        let (key, span) = (&entry.key, entry.key_span.clone());
        Err(if planned.contains(&key.as_str()) {
            Mistake::new(span, format!("this release of Levada does not support `{key}`"))
        } else {
            Mistake::new(span, format!("unknown key `{key}` in {what}"))
                .suggest(key, known.iter().copied())
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    pub node: &'a Node,
    pub entries: &'a [Entry],
}

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value)
    }

    pub fn require(&self, key: &str, help: &str) -> Result<&'a Node, Mistake> {
        self.get(key).ok_or_else(|| self.node.mistake(format!("`{key}` is missing")).help(help))
    }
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
