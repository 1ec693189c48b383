//! What a term gives: a value, or something that exists only inside an expression.

use std::sync::Arc;

use jiff::SignedDuration;
use jiff::civil::DateTime;
use levada_proto::Value;
use levada_proto::value::{Entries, ValueError};

/// A value, a timestamp or a duration. The last two carry the text that they become when they leave
/// the expression.
#[derive(Clone, Debug)]
pub(super) enum Operand {
    Plain(Value),
    /// In UTC. jiff's own timestamps end a day before CEL's do.
    Timestamp(DateTime, Arc<str>),
    Duration(SignedDuration, Arc<str>),
    /// A list or a map with a timestamp or a duration somewhere inside.
    Mixed(Arc<Mixed>),
}

#[derive(Debug)]
pub(super) struct Mixed {
    /// The list or the map, as it leaves the expression.
    value: Value,
    /// The children that are not plain, in the order of their positions.
    typed: Vec<(usize, Operand)>,
}

impl Operand {
    pub fn into_value(self) -> Value {
        match self {
            Self::Plain(value) => value,
            Self::Timestamp(_, text) | Self::Duration(_, text) => Value::Text(text),
            Self::Mixed(mixed) => mixed.value.clone(),
        }
    }

    /// Returns the value, unless this is a timestamp or a duration. Any inside it show as text.
    pub fn as_value(&self) -> Option<&Value> {
        match self {
            Self::Plain(value) => Some(value),
            Self::Mixed(mixed) => Some(&mixed.value),
            Self::Timestamp(..) | Self::Duration(..) => None,
        }
    }

    /// Returns the child at a position of this list or map, given the value that stands there.
    pub fn child(&self, position: usize, value: &Value) -> Self {
        if let Self::Mixed(mixed) = self
            && let Ok(found) = mixed.typed.binary_search_by_key(&position, |child| child.0)
        {
            return mixed.typed[found].1.clone();
        }
        Self::Plain(value.clone())
    }

    /// Returns the items, if this is a list.
    pub fn items(&self) -> Option<Items<'_>> {
        let Value::List(values) = self.as_value()? else { return None };
        Some(Items { list: self, values })
    }

    /// Returns the keys and their values, if this is a map.
    pub fn entries(&self) -> Option<impl ExactSizeIterator<Item = (&Arc<str>, Self)>> {
        let Value::Map(map) = self.as_value()? else { return None };
        Some(map.iter().enumerate().map(|(position, (key, it))| (key, self.child(position, it))))
    }

    /// Returns the value of a key, if this is a map that has it.
    pub fn field(&self, key: &str) -> Option<Self> {
        let Value::Map(map) = self.as_value()? else { return None };
        map.get_full(key).map(|(position, _, value)| self.child(position, value))
    }

    /// Returns the type, as it reads in a sentence.
    pub fn type_name(&self) -> &'static str {
        match self {
            Self::Plain(value) => value.type_name(),
            Self::Timestamp(..) => "a timestamp",
            Self::Duration(..) => "a duration",
            Self::Mixed(mixed) => mixed.value.type_name(),
        }
    }

    fn holding(value: Value, typed: Vec<(usize, Self)>) -> Result<Self, ValueError> {
        let value = value.within_limits()?;
        Ok(if typed.is_empty() {
            Self::Plain(value)
        } else {
            Self::Mixed(Arc::new(Mixed { value, typed }))
        })
    }

    /// Returns the value that stands for this child, and notes the child unless it is plain.
    fn placed(self, position: usize, typed: &mut Vec<(usize, Self)>) -> Value {
        if !matches!(self, Self::Plain(_)) {
            typed.push((position, self.clone()));
        }
        self.into_value()
    }

    pub fn list(items: impl IntoIterator<Item = Self>) -> Result<Self, ValueError> {
        let items = items.into_iter();
        let mut list = ListBuilder::with_capacity(items.size_hint().0);
        items.for_each(|item| list.push(item));
        list.finish()
    }
}

impl From<Value> for Operand {
    fn from(value: Value) -> Self {
        Self::Plain(value)
    }
}

/// The items of a list.
#[derive(Clone, Copy)]
pub(super) struct Items<'a> {
    list: &'a Operand,
    pub values: &'a [Value],
}

impl<'a> Items<'a> {
    pub fn len(self) -> usize {
        self.values.len()
    }

    pub fn get(self, position: usize) -> Option<Operand> {
        self.values.get(position).map(|value| self.list.child(position, value))
    }

    pub fn iter(self) -> impl DoubleEndedIterator<Item = Operand> + ExactSizeIterator + use<'a> {
        self.values.iter().enumerate().map(move |(position, it)| self.list.child(position, it))
    }
}

#[derive(Default)]
pub(super) struct ListBuilder {
    values: Vec<Value>,
    typed: Vec<(usize, Operand)>,
}

impl ListBuilder {
    pub fn with_capacity(items: usize) -> Self {
        Self { values: Vec::with_capacity(items), typed: Vec::new() }
    }

    pub fn push(&mut self, item: Operand) {
        self.values.push(item.placed(self.values.len(), &mut self.typed));
    }

    pub fn finish(self) -> Result<Operand, ValueError> {
        Operand::holding(Value::list(self.values), self.typed)
    }
}

#[derive(Default)]
pub(super) struct MapBuilder {
    values: Entries,
    typed: Vec<(usize, Operand)>,
}

impl MapBuilder {
    pub fn with_capacity(entries: usize) -> Self {
        Self { values: Entries::with_capacity(entries), typed: Vec::new() }
    }

    /// Adds an entry. If the key was there already, that is an error.
    pub fn insert(&mut self, key: Arc<str>, value: Operand) -> Result<(), String> {
        let value = value.placed(self.values.len(), &mut self.typed);
        match self.values.insert_full(key, value) {
            (_, None) => Ok(()),
            (position, Some(_)) => {
                let key = super::quoted(&self.values.keys()[position]);
                Err(format!("the key {key} is there twice"))
            }
        }
    }

    pub fn finish(self) -> Result<Operand, ValueError> {
        Operand::holding(Value::map(self.values), self.typed)
    }
}
