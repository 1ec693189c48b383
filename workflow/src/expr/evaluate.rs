//! Walks an expression's terms.

use levada_proto::Value;
use levada_proto::value::Entries;

use super::patterns::Patterns;
use super::{Budget, Error, Macro, Term, TimeSlice, functions, quoted};

/// The cost of an error that is made and then ignored, in terms that take as long.
const ERROR_UNITS: usize = 50;

pub(super) struct Evaluator<'a> {
    read: &'a dyn Fn(usize) -> Value,
    locals: Vec<Value>,
    budget: Budget<'a>,
    patterns: Patterns,
}

impl<'a> Evaluator<'a> {
    pub fn new(read: &'a dyn Fn(usize) -> Value, slice: &'a TimeSlice) -> Self {
        Self { read, locals: Vec::new(), budget: Budget::new(slice), patterns: Patterns::default() }
    }

    pub fn term(&mut self, term: &Term) -> Result<Value, Error> {
        self.budget.spend(1)?;
        match term {
            Term::Constant(value) => Ok(value.clone()),
            Term::Slot(slot) => Ok((self.read)(*slot)),
            Term::Local(depth) => Ok(self.locals[*depth].clone()),
            Term::Written(text, inner) => {
                self.term(inner).map_err(|error| Error(format!("{text}: {}", error.0)))
            }
            Term::List(items) => Ok(Value::list(self.terms(items)?).within_limits()?),
            Term::Map(entries) => self.map(entries),
            Term::Interpolate(pieces) => self.interpolate(pieces),
            Term::Index { target, key, .. } => {
                let target = self.term(target)?;
                let (target, key) = (self.open_for_look_up(target)?, self.key(key)?);
                look_up(&target, &key)?.ok_or_else(|| missing(&target, &key))
            }
            Term::Batches(list, size) => match self.opened(&list.0)? {
                Value::List(items) => {
                    self.budget.spend(items.len())?;
                    Ok(Value::list(
                        items.chunks(*size).map(|batch| Value::list(batch.into())).collect(),
                    ))
                }
                // The `foreach` says what is wrong with it.
                other => Ok(other),
            },
            Term::Unwrap { optional, default } => match (self.optional(optional)?, default) {
                (found, None) => Ok(Value::Bool(found.is_some())),
                (Some(value), Some(_)) => Ok(value),
                (None, Some(default)) => self.term(default),
            },
            Term::Has(target, key) => match self.opened(target)? {
                Value::Map(map) => Ok(Value::Bool(map.contains_key(key))),
                other => Err(format!("`has` needs a map, not {}", other.type_name()).into()),
            },
            Term::Logic(decisive, sides) => self.decide(*decisive, sides.iter(), Self::test),
            Term::Conditional(terms) => {
                let [test, yes, no] = &**terms;
                let chosen = if self.test(test)? { yes } else { no };
                self.term(chosen)
            }
            Term::Operator(operator, sides) => {
                let (left, right) = (self.opened(&sides[0])?, self.opened(&sides[1])?);
                operator.apply(&left, &right, &mut self.budget)
            }
            Term::Function(function, arguments) => {
                let arguments = arguments.iter().map(|argument| self.opened(argument));
                let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
                function.call(&arguments, &mut self.budget, &mut self.patterns)
            }
            Term::Macro { range, kind } => self.run_macro(range, kind),
        }
    }

    fn terms(&mut self, terms: &[Term]) -> Result<Vec<Value>, Error> {
        terms.iter().map(|term| self.term(term)).collect()
    }

    /// Evaluates a term, and unpacks its value so that it can be looked into.
    fn opened(&mut self, term: &Term) -> Result<Value, Error> {
        match self.term(term)? {
            packed @ Value::Packed(_) => Ok(self.budget.unpack(&packed)?.clone()),
            value => Ok(value),
        }
    }

    /// The keys of an array are those of its format, such as `shape`.
    fn open_for_look_up(&mut self, target: Value) -> Result<Value, Error> {
        match target {
            Value::Packed(_) => {
                target.format().map_or_else(|| self.budget.unpack(&target).cloned(), Ok)
            }
            other => Ok(other),
        }
    }

    /// Evaluates a map's key, and pays for hashing all of it.
    fn key(&mut self, term: &Term) -> Result<Value, Error> {
        let key = self.opened(term)?;
        self.budget.spend_on_reading(&key)?;
        Ok(key)
    }

    fn test(&mut self, term: &Term) -> Result<bool, Error> {
        match self.opened(term)? {
            Value::Bool(flag) => Ok(flag),
            other => {
                Err(format!("a condition must be a boolean, not {}", other.type_name()).into())
            }
        }
    }

    fn map(&mut self, entries: &[(Term, Term)]) -> Result<Value, Error> {
        let mut map = Entries::with_capacity(entries.len());
        for (key, value) in entries {
            let key = match self.key(key)? {
                Value::Text(key) => key,
                other => {
                    return Err(format!("a key must be a string, not {}", other.type_name()).into());
                }
            };
            if let (index, Some(_)) = map.insert_full(key, self.term(value)?) {
                return Err(format!("the key {} is there twice", quoted(&map.keys()[index])).into());
            }
        }
        Ok(Value::map(map).within_limits()?)
    }

    fn interpolate(&mut self, pieces: &[Term]) -> Result<Value, Error> {
        let mut text = String::new();
        for piece in pieces {
            let value = self.opened(piece)?;
            let piece_text =
                functions::as_text(&value, &mut self.budget).map_err(|error| match piece {
                    Term::Written(written, _) => Error(format!("{written}: {}", error.0)),
                    _ => error,
                })?;
            text.push_str(&piece_text);
        }
        Ok(Value::Text(text.into()))
    }

    fn optional(&mut self, term: &Term) -> Result<Option<Value>, Error> {
        let Term::Index { target, key, optional: true } = term else {
            return self.term(term).map(Some);
        };
        let Some(target) = self.optional(target)? else { return Ok(None) };
        match self.open_for_look_up(target)? {
            Value::Null => Ok(None),
            target => look_up(&target, &self.key(key)?),
        }
    }

    /// Evaluates `&&`, `||`, `exists` or `all`. As in CEL, one decisive answer outweighs errors in
    /// the others, whatever their order.
    fn decide<T>(
        &mut self,
        decisive: bool,
        subjects: impl Iterator<Item = T>,
        mut test: impl FnMut(&mut Self, T) -> Result<bool, Error>,
    ) -> Result<Value, Error> {
        let mut first_error = None;
        for subject in subjects {
            match test(self, subject) {
                Ok(answer) if answer == decisive => return Ok(Value::Bool(decisive)),
                Ok(_) => {}
                Err(error) if self.budget.is_spent() => return Err(error),
                Err(error) => {
                    self.budget.spend(ERROR_UNITS)?;
                    first_error.get_or_insert(error);
                }
            }
        }
        first_error.map_or(Ok(Value::Bool(!decisive)), Err)
    }

    fn run_macro(&mut self, range: &Term, kind: &Macro) -> Result<Value, Error> {
        let range = self.opened(range)?;
        let items: Box<dyn Iterator<Item = Value>> = match &range {
            Value::List(items) => Box::new(items.iter().cloned()),
            Value::Map(map) => Box::new(map.keys().cloned().map(Value::Text)),
            other => return Err(format!("cannot go through {}", other.type_name()).into()),
        };
        match kind {
            Macro::Quantify(decisive, test) => {
                self.decide(*decisive, items, |this, item| this.with(item, |this| this.test(test)))
            }
            Macro::ExistsOne(test) => {
                let hits = items.map(|item| self.with(item, |this| this.test(test)).map(u64::from));
                Ok(Value::Bool(hits.sum::<Result<u64, _>>()? == 1))
            }
            Macro::Collect { keep, item: result } => {
                let results = items.filter_map(|item| {
                    let collected = self.with(item, |this| match keep {
                        Some(keep) if !this.test(keep)? => Ok(None),
                        _ => this.term(result).map(Some),
                    });
                    collected.transpose()
                });
                Ok(Value::list(results.collect::<Result<_, _>>()?).within_limits()?)
            }
        }
    }

    fn with<T>(&mut self, local: Value, evaluate: impl FnOnce(&mut Self) -> T) -> T {
        self.locals.push(local);
        let result = evaluate(self);
        self.locals.pop();
        result
    }
}

fn look_up(target: &Value, key: &Value) -> Result<Option<Value>, Error> {
    match (target, key) {
        (Value::Map(map), Value::Text(key)) => Ok(map.get(key).cloned()),
        (Value::List(items), _) if let Some(index) = key.as_integer() => {
            Ok(usize::try_from(index).ok().and_then(|index| items.get(index)).cloned())
        }
        (_, Value::Text(key)) => {
            Err(format!("cannot read key {} of {}", quoted(key), target.type_name()).into())
        }
        _ => Err(format!("cannot index {} with {}", target.type_name(), key.type_name()).into()),
    }
}

fn missing(target: &Value, key: &Value) -> Error {
    const KEYS_SHOWN: usize = 10;
    Error(match (target, key) {
        (Value::Map(map), Value::Text(key)) if map.is_empty() => {
            format!("no key {}: the map is empty", quoted(key))
        }
        (Value::Map(map), Value::Text(key)) => {
            let keys: Vec<_> = map.keys().take(KEYS_SHOWN).map(|key| quoted(key)).collect();
            let more = if map.len() > KEYS_SHOWN { " and more" } else { "" };
            format!("no key {}; the map has {}{more}", quoted(key), keys.join(", "))
        }
        (Value::List(items), _) if let Some(index) = key.as_integer() => {
            format!("no item {index} in a list of {}", items.len())
        }
        _ => "no such item".to_owned(),
    })
}
