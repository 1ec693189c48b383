//! Expressions: CEL's syntax, parsed by the `cel` crate and evaluated here over Levada's values,
//! so that maps keep their order, bytes are not copied and the cost is bounded.

mod comparison;
mod compile;
mod evaluate;
mod functions;
mod operand;
mod operators;
mod parse;
mod patterns;
mod re2;
mod template;
mod time;
mod time_slice;

use std::sync::Arc;

use levada_proto::value::ValueError;
use levada_proto::{Value, limits};
use operand::{Items, Operand};
pub(crate) use template::{Template, check_total_length};
pub use time_slice::{SliceExceeded, TimeSlice};

/// A YAML value with its `${ }` parts compiled. It reads names through numbered slots.
#[derive(Clone, Debug)]
pub(crate) struct Expression(Arc<Term>);

#[derive(Debug)]
enum Term {
    Constant(Value),
    Slot(usize),
    /// A macro's variable, identified by the number of variables that were bound before it.
    Local(usize),
    /// An item that is an optional with no value is left out.
    List(Vec<Term>),
    /// An entry whose value is an optional with no value is left out.
    Map(Vec<(Term, Term)>),
    /// Text with expressions inside.
    Interpolate(Vec<Term>),
    /// One `${ }`, kept to be quoted in errors.
    Written(Arc<str>, Box<Term>),
    /// `a.b` and `a[b]`: the target and the key.
    Index(Box<[Term; 2]>),
    Optional(Box<Optional>),
    /// An optional, and what is made of it.
    Unwrap(Box<Term>, Unwrap),
    Has(Box<Term>, Arc<str>),
    /// A list, cut into lists of at most that many items.
    Batches(Expression, usize),
    /// `&&` or `||`: the value that decides it, and the two sides.
    Logic(bool, Box<[Term; 2]>),
    Conditional(Box<[Term; 3]>),
    Operator(operators::Operator, Box<[Term; 2]>),
    Function(&'static functions::Function, Vec<Term>),
    /// `cel.bind`: a variable's value, and the term that reads it.
    Bind(Box<[Term; 2]>),
    Macro(Box<Macro>),
}

/// A term that may have no value. The compiler sees to it that each is unwrapped, so no operand is
/// an optional.
#[derive(Debug)]
enum Optional {
    None,
    Of(Term),
    NonZero(Term),
    /// `a.?b` and `a[?b]`. The target may be an optional too.
    Index {
        target: Term,
        key: Term,
    },
    First(Term),
    Last(Term),
    Or(Term, Term),
    /// `optMap` and `optFlatMap`: an optional, and the term that reads its value as a variable.
    Map(Term, Term),
    Conditional([Term; 3]),
}

#[derive(Debug)]
enum Unwrap {
    Value,
    HasValue,
    OrValue(Box<Term>),
}

/// A macro that goes through a list or a map.
#[derive(Debug)]
struct Macro {
    range: Term,
    /// Whether it binds an index or a key and then its value, rather than one item or key.
    has_two_variables: bool,
    kind: MacroKind,
}

#[derive(Debug)]
enum MacroKind {
    /// `exists` or `all`: the value that decides it, and the test.
    Quantify(bool, Term),
    ExistsOne(Term),
    Collect {
        keep: Option<Term>,
        item: Term,
        into: Collection,
    },
    SortBy(Term),
}

#[derive(Clone, Copy, Debug)]
enum Collection {
    /// `map`, `filter` and `transformList`.
    List,
    /// `transformMap`, which keeps the keys.
    Map,
    /// `transformMapEntry`, which joins maps.
    Entries,
}

impl Expression {
    /// Returns an expression that gives the value of slot 0.
    pub fn slot() -> Self {
        Self(Arc::new(Term::Slot(0)))
    }

    /// Returns an expression that gives a list of the value of slot 0 alone.
    pub fn list_of_slot() -> Self {
        Self(Arc::new(Term::List(vec![Term::Slot(0)])))
    }

    pub fn in_batches(self, size: u32) -> Self {
        Self(Arc::new(Term::Batches(self, size as usize)))
    }

    /// Returns an expression that maps the nth key to the value of slot n.
    pub fn map_of_slots<'a>(keys: impl Iterator<Item = &'a str>) -> Self {
        let entry = |(slot, key): (usize, &str)| (Term::Constant(key.into()), Term::Slot(slot));
        Self(Arc::new(Term::Map(keys.enumerate().map(entry).collect())))
    }

    /// Returns true if this is one `${ }` that holds only a name.
    pub fn is_bare_name(&self) -> bool {
        matches!(&*self.0, Term::Written(_, term) if matches!(**term, Term::Slot(_)))
    }

    pub fn is_constant(&self) -> bool {
        matches!(*self.0, Term::Constant(_))
    }

    pub fn evaluate(
        &self,
        read: &dyn Fn(usize) -> Value,
        slice: &TimeSlice,
    ) -> Result<Value, String> {
        let result =
            evaluate::Evaluator::new(read, slice).term(&self.0).map_err(|error| error.0)?;
        result.into_value().within_limits().map_err(|error| error.to_string())
    }
}

/// Why an expression has no value.
struct Error(String);

impl<T: std::fmt::Display> From<T> for Error {
    fn from(error: T) -> Self {
        Self(error.to_string())
    }
}

/// Quotes a user's string for an error message.
fn quoted(text: &str) -> String {
    format!("{:?}", crate::mistake::shorten(text, 60))
}

/// Bounds the recursion of a walk through a value. Documents inside documents may each be as deep as
/// the limit.
fn check_depth(depth: u32) -> Result<(), Error> {
    if depth > limits::VALUE_DEPTH { Err(ValueError::TooDeep.into()) } else { Ok(()) }
}

/// Bounds the time and the memory of one evaluation.
struct Budget<'a> {
    units_left: u64,
    slice: &'a TimeSlice,
}

impl<'a> Budget<'a> {
    /// The most that one evaluation may cost. A unit is one term, one item of a list, or 32 bytes
    /// of text.
    const UNITS: u64 = 10_000_000;

    fn new(slice: &'a TimeSlice) -> Self {
        Self { units_left: Self::UNITS, slice }
    }

    fn spend(&mut self, units: usize) -> Result<(), Error> {
        self.units_left = self.units_left.saturating_sub(units as u64);
        if self.units_left == 0 {
            return Err("it takes too many operations; do this work in a function".into());
        }
        Ok(self.slice.pay(units as u64)?)
    }

    fn spend_on_bytes(&mut self, bytes: usize) -> Result<(), Error> {
        self.spend(bytes / 32)
    }

    /// Spends on sorting by keys that have `bytes` in all.
    fn spend_on_sorting(&mut self, keys: usize, bytes: usize) -> Result<(), Error> {
        let rounds = keys.checked_ilog2().unwrap_or(0) as usize + 1;
        self.spend_on_bytes(bytes.saturating_mul(rounds))
    }

    /// Spends on work that reads a string or bytes from end to end.
    fn spend_on_reading(&mut self, value: &Value) -> Result<(), Error> {
        match value {
            Value::Text(text) => self.spend_on_bytes(text.len()),
            Value::Bytes(bytes) => {
                self.spend_on_bytes(bytes.len())?;
                self.wait_for_store(value)
            }
            _ => Ok(()),
        }
    }

    /// Ends a short slice if some of the value is in the store, where a read may block.
    fn wait_for_store(&self, value: &Value) -> Result<(), Error> {
        Ok(self.slice.pay(if value.weight().stored { u64::MAX } else { 0 })?)
    }

    /// Parses a value's outermost layer. Only the slice pays, as it may have been parsed before.
    fn unpack<'v>(&self, value: &'v Value) -> Result<&'v Value, Error> {
        self.slice.pay_to_unpack(value)?;
        Ok(value.unpacked()?)
    }

    /// Unpacks an operand, so that it can be looked into.
    fn open(&self, operand: Operand) -> Result<Operand, Error> {
        match operand {
            Operand::Plain(packed @ Value::Packed(_)) => Ok(self.unpack(&packed)?.clone().into()),
            other => Ok(other),
        }
    }

    fn open_all(&self, items: Items) -> Result<Vec<Operand>, Error> {
        items.iter().map(|item| self.open(item)).collect()
    }

    fn is_spent(&self) -> bool {
        self.units_left == 0 || self.slice.is_exceeded()
    }
}
