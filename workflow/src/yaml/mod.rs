//! YAML as a tree that knows its positions, and typed access to it.

mod load;
mod pitfalls;

use indexmap::IndexSet;
pub(crate) use load::parse;

use crate::keys::Key;
use crate::mistake::{Mistake, Span};

/// The longest text in a setting, which `defaults` may copy to every function.
const MAX_SETTING_BYTES: usize = 1000;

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

impl Node {
    pub fn mistake(&self, message: impl Into<String>) -> Mistake {
        Mistake::new(self.span.clone(), message)
    }

    /// Returns a mistake that says what `what` should have been.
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

    pub fn short_text(&self, what: &str) -> Result<&str, Mistake> {
        match self.text(what)? {
            text if (1..=MAX_SETTING_BYTES).contains(&text.len()) => Ok(text),
            _ => Err(self.mistake(format!("{what} must be 1 to {MAX_SETTING_BYTES} bytes long"))),
        }
    }

    pub fn list(&self, what: &str) -> Result<&[Node], Mistake> {
        match &self.kind {
            Kind::List(items) => Ok(items),
            _ => Err(self.expected(what, "a list, each item after a `- `")),
        }
    }

    /// Reads a list, where a lone item need not be wrapped in one.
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

    /// Reads a scalar as it is written. In an argument or a variable, a version such as 3.10 must
    /// not become 3.1.
    pub fn word(&self, what: &str) -> Result<String, Mistake> {
        match &self.kind {
            Kind::Text(text) if text.contains('\0') => {
                Err(self.mistake(format!("{what} cannot hold a zero byte")))
            }
            Kind::Text(text) => Ok(text.clone()),
            Kind::Bool(_) | Kind::Integer(_) | Kind::Float(_) => Ok(self.written.clone()),
            _ => Err(self.expected(what, "text or a number")),
        }
    }

    pub fn choice<T: Copy, const N: usize>(
        &self,
        key: &str,
        choices: [(&str, T); N],
    ) -> Result<T, Mistake> {
        let text = self.text(&format!("`{key}`"))?;
        let unknown = || {
            self.mistake(format!("unknown {key} `{text}`"))
                .suggest(text, choices.map(|choice| choice.0))
        };
        choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1).ok_or_else(unknown)
    }

    /// Reads a map that may hold only the `known` keys.
    pub fn fields(
        &self,
        what: &str,
        known: impl IntoIterator<Item = &'static Key>,
    ) -> Result<Fields<'_>, Mistake> {
        let known: IndexSet<&str> = known.into_iter().map(|key| key.name).collect();
        let entries = self.entries(what)?;
        let Some(Entry { key, key_span, .. }) =
            entries.iter().find(|entry| !known.contains(&*entry.key))
        else {
            return Ok(Fields { node: self, entries });
        };
        Err(Mistake::new(key_span.clone(), format!("unknown key `{key}` in {what}"))
            .suggest(key, known.iter().copied()))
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
