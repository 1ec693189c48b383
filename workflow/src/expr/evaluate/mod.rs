//! Walks an expression's terms.

mod macros;
mod optionals;

use std::sync::Arc;

use levada_proto::Value;

use super::operand::Operand::{self, Plain};
use super::operand::{ListBuilder, MapBuilder};
use super::operators::Operator;
use super::patterns::Patterns;
use super::{Budget, Error, Term, TimeSlice, Unwrap, functions, quoted};

/// The cost of an error that is made and then ignored, in terms that take as long.
const ERROR_UNITS: usize = 50;

pub(super) struct Evaluator<'a> {
    read: &'a dyn Fn(usize) -> Value,
    locals: Vec<Operand>,
    budget: Budget<'a>,
    patterns: Patterns,
}

impl<'a> Evaluator<'a> {
    pub fn new(read: &'a dyn Fn(usize) -> Value, slice: &'a TimeSlice) -> Self {
        Self { read, locals: Vec::new(), budget: Budget::new(slice), patterns: Patterns::default() }
    }

    pub fn term(&mut self, term: &Term) -> Result<Operand, Error> {
        self.budget.spend(1)?;
        match term {
            Term::Constant(value) => Ok(Plain(value.clone())),
            Term::Slot(slot) => Ok(Plain((self.read)(*slot))),
            Term::Local(depth) => Ok(self.locals[*depth].clone()),
            Term::Written(text, inner) => match self.term(inner) {
                Ok(result) => Ok(Plain(result.into_value())),
                Err(error) => Err(Error(format!("{text}: {}", error.0))),
            },
            Term::List(items) => self.list(items),
            Term::Map(entries) => self.map(entries),
            Term::Interpolate(pieces) => self.interpolate(pieces),
            Term::Index(terms) => self.index(terms),
            Term::Batches(list, size) => self.batches(&list.0, *size),
            Term::Optional(_) => self.unwrap(term, &Unwrap::Value),
            Term::Unwrap(optional, how) => self.unwrap(optional, how),
            Term::Has(target, key) => self.has(target, key),
            Term::Logic(decisive, sides) => self.decide(*decisive, sides.iter(), Self::test),
            Term::Conditional(terms) => {
                let chosen = self.choose(terms)?;
                self.term(chosen)
            }
            Term::Operator(operator, sides) => self.operator(*operator, sides),
            Term::Function(function, arguments) => self.function(function, arguments),
            Term::Bind(terms) => {
                let value = self.term(&terms[0])?;
                self.with(value, |this| this.term(&terms[1]))
            }
            Term::Macro(definition) => self.run_macro(definition),
        }
    }

    /// Evaluates a term, and unpacks its value so that it can be looked into.
    fn opened(&mut self, term: &Term) -> Result<Operand, Error> {
        let operand = self.term(term)?;
        self.budget.open(operand)
    }

    fn operator(&mut self, operator: Operator, sides: &[Term; 2]) -> Result<Operand, Error> {
        let (left, right) = (self.opened(&sides[0])?, self.opened(&sides[1])?);
        operator.apply(&left, &right, &mut self.budget)
    }

    fn function(
        &mut self,
        function: &functions::Function,
        arguments: &[Term],
    ) -> Result<Operand, Error> {
        let mut operands = Vec::with_capacity(arguments.len());
        for argument in arguments {
            operands.push(self.opened(argument)?);
        }
        function.call(&operands, &mut self.budget, &mut self.patterns)
    }

    fn index(&mut self, [target, key]: &[Term; 2]) -> Result<Operand, Error> {
        let target = self.term(target)?;
        let (target, key) = (self.open_for_look_up(target)?, self.key(key)?);
        look_up(&target, &key)?.ok_or_else(|| missing(&target, &key))
    }

    fn has(&mut self, target: &Term, key: &str) -> Result<Operand, Error> {
        let target = self.opened(target)?;
        match target.as_value() {
            Some(Value::Map(map)) => Ok(Value::Bool(map.contains_key(key)).into()),
            _ => Err(format!("`has` needs a map, not {}", target.type_name()).into()),
        }
    }

    fn batches(&mut self, list: &Term, size: usize) -> Result<Operand, Error> {
        match self.opened(list)? {
            Plain(Value::List(items)) => {
                self.budget.spend(items.len())?;
                let batches = items.chunks(size).map(|batch| Value::list(batch.into()));
                Ok(Value::list(batches.collect()).into())
            }
            // The `foreach` says what is wrong with it.
            other => Ok(other),
        }
    }

    /// The keys of an array are those of its format, such as `shape`.
    fn open_for_look_up(&mut self, target: Operand) -> Result<Operand, Error> {
        match &target {
            Plain(packed @ Value::Packed(_)) if let Some(format) = packed.format() => {
                Ok(Plain(format))
            }
            _ => self.budget.open(target),
        }
    }

    /// Evaluates a map's key, and pays for hashing all of it.
    fn key(&mut self, term: &Term) -> Result<Operand, Error> {
        let key = self.opened(term)?;
        if let Plain(key) = &key {
            self.budget.spend_on_reading(key)?;
        }
        Ok(key)
    }

    fn test(&mut self, term: &Term) -> Result<bool, Error> {
        match self.opened(term)? {
            Plain(Value::Bool(flag)) => Ok(flag),
            other => {
                Err(format!("a condition must be a boolean, not {}", other.type_name()).into())
            }
        }
    }

    fn choose<'t>(&mut self, [test, yes, no]: &'t [Term; 3]) -> Result<&'t Term, Error> {
        Ok(if self.test(test)? { yes } else { no })
    }

    fn list(&mut self, items: &[Term]) -> Result<Operand, Error> {
        let mut list = ListBuilder::with_capacity(items.len());
        for item in items {
            if let Some(item) = self.maybe(item)? {
                list.push(item);
            }
        }
        Ok(list.finish()?)
    }

    fn map(&mut self, entries: &[(Term, Term)]) -> Result<Operand, Error> {
        let mut map = MapBuilder::with_capacity(entries.len());
        for (key, value) in entries {
            let key = text_key(self.key(key)?)?;
            if let Some(value) = self.maybe(value)? {
                map.insert(key, value)?;
            }
        }
        Ok(map.finish()?)
    }

    fn interpolate(&mut self, pieces: &[Term]) -> Result<Operand, Error> {
        let mut text = String::new();
        for piece in pieces {
            let value = self.opened(piece)?.into_value();
            let piece_text =
                functions::as_text(&value, &mut self.budget).map_err(|error| match piece {
                    Term::Written(written, _) => Error(format!("{written}: {}", error.0)),
                    _ => error,
                })?;
            text.push_str(&piece_text);
        }
        Ok(Value::Text(text.into()).into())
    }

    /// Evaluates `&&`, `||`, `exists` or `all`. As in CEL, one decisive answer outweighs errors in
    /// the others, whatever their order.
    fn decide<T>(
        &mut self,
        decisive: bool,
        subjects: impl Iterator<Item = T>,
        mut test: impl FnMut(&mut Self, T) -> Result<bool, Error>,
    ) -> Result<Operand, Error> {
        let mut first_error = None;
        for subject in subjects {
            match test(self, subject) {
                Ok(answer) if answer == decisive => return Ok(Value::Bool(decisive).into()),
                Ok(_) => {}
                Err(error) if self.budget.is_spent() => return Err(error),
                Err(error) => {
                    self.budget.spend(ERROR_UNITS)?;
                    first_error.get_or_insert(error);
                }
            }
        }
        first_error.map_or(Ok(Value::Bool(!decisive).into()), Err)
    }

    /// Evaluates with one more variable.
    fn with<T>(&mut self, local: Operand, evaluate: impl FnOnce(&mut Self) -> T) -> T {
        self.locals.push(local);
        let result = evaluate(self);
        self.locals.pop();
        result
    }
}

fn text_key(key: Operand) -> Result<Arc<str>, Error> {
    match key {
        Plain(Value::Text(key)) => Ok(key),
        other => Err(format!("a key must be a string, not {}", other.type_name()).into()),
    }
}

fn look_up(target: &Operand, key: &Operand) -> Result<Option<Operand>, Error> {
    match (target.as_value(), key) {
        (Some(Value::Map(_)), Plain(Value::Text(key))) => Ok(target.field(key)),
        (Some(Value::List(_)), Plain(key)) if let Some(index) = key.as_integer() => {
            Ok(usize::try_from(index).ok().and_then(|index| target.items()?.get(index)))
        }
        (_, Plain(Value::Text(key))) => {
            Err(format!("cannot read key {} of {}", quoted(key), target.type_name()).into())
        }
        _ => Err(format!("cannot index {} with {}", target.type_name(), key.type_name()).into()),
    }
}

fn missing(target: &Operand, key: &Operand) -> Error {
    const KEYS_SHOWN: usize = 10;
    Error(match (&target.clone().into_value(), &key.clone().into_value()) {
        (Value::Map(map), Value::Text(key)) if map.is_empty() => {
            format!("no key {}: the map is empty", quoted(key))
        }
        (Value::Map(map), Value::Text(key)) => {
            let keys: Vec<_> = map.keys().take(KEYS_SHOWN).map(|key| quoted(key)).collect();
            let more = if map.len() > KEYS_SHOWN { " and more" } else { "" };
            format!("no key {}; the map has {}{more}", quoted(key), keys.join(", "))
        }
        (Value::List(items), key) if let Some(index) = key.as_integer() => {
            format!("no item {index} in a list of {}", items.len())
        }
        _ => "no such item".to_owned(),
    })
}
