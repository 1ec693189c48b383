//! Evaluates the terms that may have no value.

use levada_proto::Value;

use super::{Evaluator, look_up};
use crate::expr::operand::Operand::{self, Plain};
use crate::expr::{Error, Optional, Term, Unwrap, functions};

impl Evaluator<'_> {
    /// Evaluates a term that may be an optional.
    pub(super) fn maybe(&mut self, term: &Term) -> Result<Option<Operand>, Error> {
        match term {
            Term::Optional(optional) => self.optional(optional),
            _ => self.term(term).map(Some),
        }
    }

    pub(super) fn unwrap(&mut self, optional: &Term, how: &Unwrap) -> Result<Operand, Error> {
        match (self.maybe(optional)?, how) {
            (found, Unwrap::HasValue) => Ok(Value::Bool(found.is_some()).into()),
            (Some(value), _) => Ok(value),
            (None, Unwrap::OrValue(default)) => self.term(default),
            (None, Unwrap::Value) => Err("`value` needs an optional that has one".into()),
        }
    }

    fn optional(&mut self, optional: &Optional) -> Result<Option<Operand>, Error> {
        self.budget.spend(1)?;
        match optional {
            Optional::None => Ok(None),
            Optional::Of(term) => self.term(term).map(Some),
            Optional::NonZero(term) => self.non_zero(term),
            Optional::Index { target, key } => self.optional_index(target, key),
            Optional::First(list) => self.item("first", list, |_| 0),
            Optional::Last(list) => self.item("last", list, |length| length.saturating_sub(1)),
            Optional::Or(first, second) => match self.maybe(first)? {
                None => self.maybe(second),
                found => Ok(found),
            },
            Optional::Map(source, result) => match self.maybe(source)? {
                Some(value) => self.with(value, |this| this.maybe(result)),
                None => Ok(None),
            },
            Optional::Conditional(terms) => {
                let chosen = self.choose(terms)?;
                self.maybe(chosen)
            }
        }
    }

    fn non_zero(&mut self, term: &Term) -> Result<Option<Operand>, Error> {
        let value = self.term(term)?;
        Ok((!functions::is_zero(&self.budget.open(value.clone())?)).then_some(value))
    }

    fn optional_index(&mut self, target: &Term, key: &Term) -> Result<Option<Operand>, Error> {
        let Some(target) = self.maybe(target)? else { return Ok(None) };
        match self.open_for_look_up(target)? {
            Plain(Value::Null) => Ok(None),
            target => look_up(&target, &self.key(key)?),
        }
    }

    /// Returns the item at the position that `position` gives for the list's length.
    fn item(
        &mut self,
        name: &str,
        list: &Term,
        position: fn(usize) -> usize,
    ) -> Result<Option<Operand>, Error> {
        let list = self.opened(list)?;
        let items = list.items();
        let items =
            items.ok_or_else(|| format!("`{name}` needs a list, not {}", list.type_name()))?;
        Ok(items.get(position(items.len())))
    }
}
