//! Finds the `${ }` parts of a YAML value.

use std::collections::HashMap;
use std::sync::Arc;

use levada_proto::Value;
use levada_proto::value::Entries;

use super::{Expression, Term, compile};
use crate::mistake::{Mistake, Span};
use crate::yaml::{Kind, Node};

pub(crate) struct Template {
    pub expression: Expression,
    /// The name behind each slot.
    pub reads: Vec<Read>,
}

/// A name, and where it is first used.
pub(crate) struct Read {
    pub name: String,
    pub span: Span,
    /// The value of the scalar at `span`.
    pub text: Arc<str>,
    pub offset: usize,
}

impl Template {
    pub fn empty_map() -> Self {
        Slots::default().finish(Term::Constant(Value::map(Entries::new())))
    }

    pub fn read(node: &Node) -> Result<Self, Mistake> {
        let mut slots = Slots::default();
        let term = node_term(node, &mut slots)?;
        Ok(slots.finish(term))
    }

    /// Reads a node that must be a single expression, because plain text is never right there.
    pub fn read_computed(node: &Node, what: &str, shape: &str) -> Result<Self, Mistake> {
        let mistake = node.expected(what, &format!("{shape} or one `${{ }}` that gives it"));
        let Kind::Text(text) = &node.kind else { return Err(mistake) };
        let mut slots = Slots::default();
        match text_term(text.trim(), node, &mut slots)? {
            term @ Term::Written(..) => Ok(slots.finish(term)),
            Term::Constant(_) => Err(mistake.help(format!("write `${{ {} }}`", text.trim()))),
            _ => Err(mistake.help("put all of it inside one `${ }`")),
        }
    }
}

#[derive(Default)]
pub(super) struct Slots {
    reads: Vec<Read>,
    by_name: HashMap<String, usize>,
}

impl Slots {
    pub fn slot(&mut self, name: &str, first_use: impl FnOnce() -> Read) -> usize {
        *self.by_name.entry(name.to_owned()).or_insert_with(|| {
            self.reads.push(first_use());
            self.reads.len() - 1
        })
    }

    fn finish(self, term: Term) -> Template {
        Template { expression: Expression(Arc::new(term)), reads: self.reads }
    }
}

fn node_term(node: &Node, slots: &mut Slots) -> Result<Term, Mistake> {
    Ok(match &node.kind {
        Kind::Null => Term::Constant(Value::Null),
        Kind::Bool(flag) => Term::Constant(Value::Bool(*flag)),
        Kind::Float(number) => Term::Constant(Value::Float(*number)),
        Kind::Integer(number) => Term::Constant(Value::integer(*number).ok_or_else(|| {
            node.mistake("this integer does not fit in 64 bits").help("put it in quotes")
        })?),
        Kind::Text(text) => text_term(text, node, slots)?,
        Kind::List(items) => {
            Term::List(items.iter().map(|item| node_term(item, slots)).collect::<Result<_, _>>()?)
        }
        Kind::Map(entries) => {
            let mut terms = Vec::with_capacity(entries.len());
            for entry in entries {
                if entry.key.replace("$${", "").contains("${") {
                    return Err(Mistake::new(entry.key_span.clone(), "a key cannot hold `${ }`").help(
                        "if it is a value, quote it; to compute a key, build the map in one expression",
                    ));
                }
                let key = Term::Constant(entry.key.replace("$${", "${").as_str().into());
                terms.push((key, node_term(&entry.value, slots)?));
            }
            Term::Map(terms)
        }
    })
}

fn text_term(mut text: &str, node: &Node, slots: &mut Slots) -> Result<Term, Mistake> {
    let whole: Arc<str> = text.into();
    let mut pieces = Vec::new();
    let mut literal = String::new();
    while let Some(open) = text.find("${") {
        if let Some(before) = text[..open].strip_suffix('$') {
            literal.extend([before, "${"]);
            text = &text[open + 2..];
            continue;
        }
        literal.push_str(&text[..open]);
        if !literal.is_empty() {
            pieces.push(Term::Constant(std::mem::take(&mut literal).as_str().into()));
        }
        let start = whole.len() - text.len() + open;
        let length = expression_length(&text[open..]).ok_or_else(|| {
            node.mistake("this `${` is never closed").inside(&whole, start).help(
                "close its quotes and its `}`, quote a value with ` #` in it, or write `$${` for a literal `${`",
            )
        })?;
        pieces.push(compile::compile(&whole, start..start + length, node.span.clone(), slots)?);
        text = &text[open + length..];
    }
    literal.push_str(text);
    if !literal.is_empty() || pieces.is_empty() {
        pieces.push(Term::Constant(literal.as_str().into()));
    }
    Ok(if pieces.len() == 1 { pieces.remove(0) } else { Term::Interpolate(pieces) })
}

/// Checks the total length of a file's expressions. That bounds the time to compile it, even if
/// aliases repeat a long one.
pub(crate) fn check_total_length(root: &Node) -> Result<(), Mistake> {
    const MAX_BYTES: usize = 1 << 20;
    let (mut pending, mut bytes) = (vec![root], 0);
    while let Some(node) = pending.pop() {
        match &node.kind {
            Kind::List(items) => pending.extend(items.iter().rev()),
            Kind::Map(entries) => pending.extend(entries.iter().rev().map(|entry| &entry.value)),
            Kind::Text(text) => bytes += expression_bytes(text),
            _ => {}
        }
        if bytes > MAX_BYTES {
            return Err(node
                .mistake(format!("a file may hold at most {} MiB of expressions", MAX_BYTES >> 20))
                .help("compute what repeats once, in a `value` step, and read that"));
        }
    }
    Ok(())
}

fn expression_bytes(mut text: &str) -> usize {
    let mut bytes = 0;
    while let Some(open) = text.find("${") {
        let is_literal = text[..open].ends_with('$');
        let length = if is_literal { Some(2) } else { expression_length(&text[open..]) };
        let Some(length) = length else { break };
        bytes += length;
        text = &text[open + length..];
    }
    bytes
}

/// Returns the length of the `${ }` that begins `text`. Braces in CEL's maps and strings do not end
/// it.
fn expression_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let (mut at, mut depth) = (1, 0);
    loop {
        match *bytes.get(at)? {
            b'{' => depth += 1,
            b'}' if depth == 1 => return Some(at + 1),
            b'}' => depth -= 1,
            quote @ (b'"' | b'\'') => {
                let raw = bytes[at - 1].eq_ignore_ascii_case(&b'r');
                let triple = [quote; 3];
                let fence =
                    if bytes[at..].starts_with(&triple) { &triple[..] } else { &triple[..1] };
                at += fence.len();
                while !bytes.get(at..)?.starts_with(fence) {
                    at += if !raw && bytes.get(at) == Some(&b'\\') { 2 } else { 1 };
                }
                at += fence.len() - 1;
            }
            _ => {}
        }
        at += 1;
    }
}
