//! The key `tolerate` of a `foreach`.
//!
//! Each item's steps are inside a `try`. The item's value is then a list of its steps' value, or
//! the map `error` if they failed.

use levada_proto::Value;
use levada_proto::value::ValueError;

use crate::mistake::Mistake;
use crate::yaml::{Kind, Node};

/// How many items may fail.
#[derive(Clone, Copy, Debug)]
pub enum Tolerance {
    Items(u32),
    Percent(f64),
}

impl Tolerance {
    pub(crate) fn read(node: &Node) -> Result<Self, Mistake> {
        let percent = match &node.kind {
            Kind::Integer(_) => return node.count("`tolerate`", 0).map(Self::Items),
            Kind::Text(text) => text.strip_suffix('%').and_then(|it| it.trim().parse().ok()),
            _ => None,
        };
        percent.filter(|percent| (0.0..=100.0).contains(percent)).map(Self::Percent).ok_or_else(
            || {
                node.mistake("`tolerate` must be a number of items, or a share up to 100%")
                    .help("write `3` or `5%`")
            },
        )
    }

    /// Returns how many of that many items may fail.
    pub fn allowed(self, items: usize) -> usize {
        match self {
            Self::Items(count) => count as usize,
            // The addition keeps a rounding error from costing a whole item.
            Self::Percent(percent) => (items as f64 * percent / 100.0 + 1e-9) as usize,
        }
    }

    /// Returns true if an item's value says that it failed.
    pub fn has_failed(item: &Value) -> bool {
        matches!(item.unpacked(), Ok(Value::Map(_)))
    }

    /// Returns the block's value, `{results, failures}`, from those of its items.
    pub fn gather(items: Vec<Value>) -> Result<Value, ValueError> {
        let (mut results, mut failures) = (Vec::new(), Vec::new());
        for (item, index) in items.into_iter().zip(0..) {
            match item.unpacked()? {
                Value::List(one) => results.extend(one.iter().cloned()),
                _ => failures.push(Value::record([("index", Value::Int(index)), ("error", item)])),
            }
        }
        Value::record([("results", Value::list(results)), ("failures", Value::list(failures))])
            .within_limits()
    }
}
