//! The walk at a `switch`, a `foreach` or a `loop`.

use levada_engine::DEFAULT_WINDOW;
use levada_proto::{OpId, Value};
use levada_system::blocking_if_large;
use levada_workflow::{BodyId, Case, Formula, OpKind, Tolerance};

use super::digest::Digest;
use super::layout::ops_in;
use super::steps::MAX_IDS;
use super::subject::Read;
use super::survey::{Match, match_items};
use super::walk::{Position, Purpose, Walk};
use crate::host::Host;

impl Position {
    /// Returns the position inside an item or an iteration. `earlier` is its number in the survey.
    fn inside(&self, entry: u32, earlier: Option<u32>) -> Self {
        let mut position = self.clone();
        position.scope.push(entry);
        position.path = position.path.zip(earlier).map(|(mut path, entry)| {
            path.push(entry);
            path
        });
        position
    }
}

impl<H: Host> Walk<'_, H> {
    pub async fn switch(&mut self, cases: &[Case], position: &Position) -> Read<Option<Value>> {
        for Case { when, body } in cases {
            let holds = match when {
                Some(when) => self.holds(when, position, &Value::Null).await,
                None => Some(true),
            };
            match holds {
                Some(true) => return self.body(*body, position, Value::Null).await,
                Some(false) => {}
                None => return Ok(None),
            }
        }
        Ok(Some(Value::Null))
    }

    /// Walks a `foreach`. If it has `tolerate` and has not succeeded, a redrive tries its failed
    /// items again.
    pub async fn foreach(
        &mut self,
        op: OpId,
        list: &Formula,
        position: &Position,
    ) -> Read<Option<Value>> {
        let Some(Value::List(items)) = self.evaluate(list, position, &Value::Null, true).await
        else {
            return Ok(None);
        };
        if let Some(index) = self.item_in_focus(op, position) {
            let (body, position) =
                (self.graph.op(op).kind.bodies()[0], position.inside(index, None));
            if let Some(item) = items.get(index as usize) {
                self.body(body, &position, item.clone()).await?;
            }
            return Ok(None);
        }
        let before = (self.wanted.len(), self.omitted.len(), self.signature, self.interrupted);
        let (value, failed) = self.items(op, &items, position).await?;
        let is_redrive = matches!(self.purpose, Purpose::Redrive | Purpose::Match { .. });
        if value.is_some() || failed == 0 || !is_redrive || position.is_settled {
            return Ok(value);
        }
        self.wanted.truncate(before.0);
        self.omitted.truncate(before.1);
        (self.signature, self.interrupted) = (before.2, before.3);
        let retried =
            self.graph.op(op).kind.bodies().first().map(|body| self.graph.body(*body).ops[1]);
        self.items(op, &items, &Position { retried, ..position.clone() }).await.map(|_| None)
    }

    /// Walks a `foreach`'s items. Returns its value, and how many failed under `tolerate`.
    async fn items(
        &mut self,
        op: OpId,
        items: &[Value],
        position: &Position,
    ) -> Read<(Option<Value>, usize)> {
        let OpKind::Foreach { concurrency, tolerance, body, .. } = self.graph.op(op).kind else {
            unreachable!("only a foreach has items")
        };
        let (earlier, mut failed) = (self.earlier_items(op, position, items).await, 0);
        let (mut results, mut unfinished) = (Vec::new(), 0);
        for (item, index) in items.iter().zip(0..) {
            self.pacer.pace().await;
            let found = earlier.as_ref().map_or(Match::Same(index), |all| all[index as usize]);
            let mut position = position.inside(index, found.index());
            position.is_replacement |= matches!(found, Match::Replaces(_));
            // An item with no record matters only if it may have been under way.
            let may_have_begun = unfinished == 0
                || unfinished < concurrency.unwrap_or(DEFAULT_WINDOW) && self.interrupted < MAX_IDS;
            let value = match self.has_records(op, body, &position)
                || may_have_begun && !self.has_idled_too_long()
            {
                true => self.body(body, &position, item.clone()).await?,
                false => None,
            };
            failed += usize::from(tolerance.is_some() && value.is_some() && self.was_handled);
            unfinished += u32::from(value.is_none());
            results.extend(value.filter(|_| self.needs_value(op)));
        }
        let value = match tolerance {
            _ if unfinished > 0 => None,
            None => Value::list(results).within_limits().ok(),
            Some(tolerance) if failed > tolerance.allowed(items.len()) => None,
            Some(_) => Tolerance::gather(results).ok(),
        };
        Ok((value, failed))
    }

    /// Walks a `loop`, and returns its value if the records finish it.
    pub async fn repeat(
        &mut self,
        op: OpId,
        first: &Formula,
        condition: &Formula,
        body: BodyId,
        position: &Position,
    ) -> Read<Option<Value>> {
        let (mut next, mut iteration) =
            (self.evaluate(first, position, &Value::Null, false).await, 0);
        while let Some(state) = next {
            let inner = position.inside(iteration, Some(iteration));
            next = match self.holds(condition, position, &state).await {
                Some(false) => return Ok(Some(state)),
                Some(true) if self.has_records(op, body, &inner) || !self.has_idled_too_long() => {
                    self.body(body, &inner, state).await?
                }
                _ => None,
            };
            iteration += 1;
        }
        Ok(None)
    }

    async fn holds(&self, condition: &Formula, position: &Position, state: &Value) -> Option<bool> {
        let value = self.evaluate(condition, position, state, true).await?;
        if let Value::Bool(holds) = value { Some(holds) } else { None }
    }

    /// Finds each item in the survey. Returns None unless the walk is matching one.
    async fn earlier_items(
        &mut self,
        op: OpId,
        position: &Position,
        items: &[Value],
    ) -> Option<Vec<Match>> {
        let address = self.address(op, position)?;
        let mut digests = Vec::with_capacity(items.len());
        for item in items {
            self.pacer.pace().await;
            digests.push(self.digests.of(item.clone()).await);
        }
        let Some(earlier) = self.earlier() else {
            self.survey.lists.insert(address, digests.into());
            return None;
        };
        let earlier = earlier.lists.get(&address).cloned().unwrap_or_default();
        let cost = ((digests.len() + earlier.len()) * size_of::<Digest>()) as u64;
        Some(blocking_if_large(cost, move || match_items(&digests, &earlier)).await)
    }

    fn has_records(&mut self, op: OpId, body: BodyId, position: &Position) -> bool {
        if let Some(earlier) = self.earlier() {
            return self.address(op, position).is_some_and(|it| earlier.recorded.contains(&it));
        }
        let has_some =
            self.stored.inside(&position.scope, ops_in(self.graph, body)).next().is_some();
        if has_some && matches!(self.purpose, Purpose::Survey) {
            self.survey.recorded.extend(self.address(op, position));
        }
        has_some
    }
}
