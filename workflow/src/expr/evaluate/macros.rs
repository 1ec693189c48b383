//! Evaluates the macros that go through a list or a map.

use levada_proto::Value;

use super::{Evaluator, text_key};
use crate::expr::operand::{ListBuilder, MapBuilder, Operand};
use crate::expr::{Collection, Error, Macro, MacroKind, Term, functions};

/// What a macro's variables hold in one iteration.
struct Bindings {
    /// The index or the key, if the macro has two variables.
    key: Option<Operand>,
    item: Operand,
}

type Iterations<'a> = Box<dyn Iterator<Item = Bindings> + 'a>;

impl Evaluator<'_> {
    pub(super) fn run_macro(&mut self, definition: &Macro) -> Result<Operand, Error> {
        let range = self.opened(&definition.range)?;
        let iterations = iterations(&range, definition.has_two_variables)?;
        match &definition.kind {
            MacroKind::Quantify(decisive, test) => {
                self.decide(*decisive, iterations, |this, it| {
                    this.bound(it, |this| this.test(test))
                })
            }
            MacroKind::ExistsOne(test) => self.exists_one(iterations, test),
            MacroKind::Collect { keep, item, into: Collection::List } => {
                self.collect_list(iterations, keep.as_ref(), item)
            }
            MacroKind::Collect { keep, item, into } => {
                self.collect_map(iterations, keep.as_ref(), item, *into)
            }
            MacroKind::SortBy(key) => self.sort_by(iterations, key),
        }
    }

    fn bound<T>(&mut self, bindings: Bindings, evaluate: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.locals.len();
        self.locals.extend(bindings.key);
        self.locals.push(bindings.item);
        let result = evaluate(self);
        self.locals.truncate(outer);
        result
    }

    fn exists_one(&mut self, iterations: Iterations, test: &Term) -> Result<Operand, Error> {
        let mut hits = 0;
        for bindings in iterations {
            hits += u64::from(self.bound(bindings, |this| this.test(test))?);
        }
        Ok(Value::Bool(hits == 1).into())
    }

    /// Evaluates `item`, unless `keep` is false.
    fn kept(&mut self, keep: Option<&Term>, item: &Term) -> Result<Option<Operand>, Error> {
        match keep {
            Some(keep) if !self.test(keep)? => Ok(None),
            _ => self.maybe(item),
        }
    }

    fn collect_list(
        &mut self,
        iterations: Iterations,
        keep: Option<&Term>,
        item: &Term,
    ) -> Result<Operand, Error> {
        let mut list = ListBuilder::default();
        for bindings in iterations {
            if let Some(item) = self.bound(bindings, |this| this.kept(keep, item))? {
                list.push(item);
            }
        }
        Ok(list.finish()?)
    }

    fn collect_map(
        &mut self,
        iterations: Iterations,
        keep: Option<&Term>,
        item: &Term,
        into: Collection,
    ) -> Result<Operand, Error> {
        let mut map = MapBuilder::default();
        for bindings in iterations {
            let key = bindings.key.clone();
            match (self.bound(bindings, |this| this.kept(keep, item))?, into, key) {
                (None, ..) => {}
                (Some(value), Collection::Map, Some(key)) => {
                    let key = text_key(key)?;
                    self.budget.spend(1 + key.len() / 32)?;
                    map.insert(key, value)?;
                }
                (Some(entries), ..) => self.insert_all(entries, &mut map)?,
            }
        }
        Ok(map.finish()?)
    }

    fn insert_all(&mut self, entries: Operand, map: &mut MapBuilder) -> Result<(), Error> {
        let entries = self.budget.open(entries)?;
        let wrong = || format!("`transformMapEntry` needs maps, not {}", entries.type_name());
        for (key, value) in entries.entries().ok_or_else(wrong)? {
            self.budget.spend(2 + key.len() / 32)?;
            map.insert(key.clone(), value)?;
        }
        Ok(())
    }

    fn sort_by(&mut self, iterations: Iterations, key: &Term) -> Result<Operand, Error> {
        let (mut items, mut keys) = (Vec::new(), Vec::new());
        for bindings in iterations {
            self.budget.spend(2)?;
            items.push(bindings.item.clone());
            keys.push(self.bound(bindings, |this| this.opened(key))?);
        }
        functions::sort_by_keys(items, &keys, &mut self.budget)
    }
}

fn iterations(range: &Operand, has_two_variables: bool) -> Result<Iterations<'_>, Error> {
    if let Some(items) = range.items() {
        return Ok(Box::new(items.iter().zip(0..).map(move |(item, index)| Bindings {
            key: has_two_variables.then(|| Value::Int(index).into()),
            item,
        })));
    }
    let entries =
        range.entries().ok_or_else(|| format!("cannot go through {}", range.type_name()))?;
    Ok(Box::new(entries.map(move |(key, value)| {
        let key = Value::Text(key.clone()).into();
        if has_two_variables {
            Bindings { key: Some(key), item: value }
        } else {
            Bindings { key: None, item: key }
        }
    })))
}
