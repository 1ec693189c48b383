use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use crate::{Branch, CallKey, Case, Kind, PAYLOAD, Step, Term, written};

/// Computes the result of one of the functions that random workflows call.
pub fn call(function: &str, salt: u64, data: &Value) -> Value {
    let first = digest(salt, data);
    match function {
        "digest" => json!(first),
        "spread" => (first..first + first % 4).collect(),
        "wrap" => json!({"salt": salt, "digest": [first]}),
        other => panic!("no function `{other}`"),
    }
}

fn digest(salt: u64, data: &Value) -> u64 {
    match data {
        Value::Object(entries) => {
            digest(salt, &entries.iter().map(|(key, item)| json!([key.len(), item])).collect())
        }
        Value::Array(items) => items.iter().fold(salt, |salt, item| digest(salt + 1, item)),
        other => (salt * 31 + other.as_u64().unwrap_or(7)) % 1009,
    }
}

/// The latest calls that have surely ended.
type Ended = BTreeSet<CallKey>;

pub(crate) fn workflow(yaml: String, steps: &[Step], output: Option<&Term>, input: Value) -> Case {
    let mut run = Interpreter {
        names: HashMap::from([("input".to_owned(), input.clone())]),
        scope: Vec::new(),
        case: Case {
            yaml,
            input,
            output: None,
            calls: Default::default(),
            catches: false,
            signals: Vec::new(),
            met: BTreeSet::new(),
        },
    };
    let last = run.sequence(steps, &mut Ended::new());
    run.case.output = last.map(|last| output.map_or(last, |output| run.term(output)));
    run.case
}

struct Interpreter {
    names: HashMap<String, Value>,
    scope: Vec<u32>,
    case: Case,
}

impl Interpreter {
    fn sequence(&mut self, steps: &[Step], ended: &mut Ended) -> Option<Value> {
        for pair in steps.windows(2).filter(|pair| matches!(pair[0].kind, Kind::Switch(_))) {
            self.note("a step after a switch", matches!(pair[1].kind, Kind::Call { .. }));
        }
        steps.iter().try_fold(Value::Null, |_, step| self.step(step, ended))
    }

    fn step(&mut self, Step { id, kind }: &Step, ended: &mut Ended) -> Option<Value> {
        let value = match kind {
            Kind::Call { function, salt, data } => {
                self.note_call(id, ended);
                call(function, *salt, &self.term(data))
            }
            Kind::Value(term) => self.term(term),
            Kind::Fail | Kind::Raise | Kind::Wait(None) => {
                self.note("a failure", true);
                return None;
            }
            Kind::Sleep(_) => Value::Null,
            Kind::Wait(Some(indexes)) => {
                self.note("a signal", true);
                let name = |name, index| format!("{name}-{}", self.names[index]);
                self.case.signals.push(indexes.iter().fold(id.clone(), name));
                json!(PAYLOAD)
            }
            Kind::Child { salt, data } => {
                self.note("a child", true);
                self.note_call(id, ended);
                call("digest", *salt, &self.term(data))
            }
            Kind::Loop { iterations, steps } => {
                (0..*iterations).try_fold(json!([0, 0]), |state, iteration| {
                    self.note("a second turn", iteration == 1);
                    self.names.insert(format!("{id}_state"), state);
                    self.scope.push(iteration as u32);
                    let value = self.sequence(steps, ended);
                    self.scope.pop();
                    Some(json!([iteration + 1, value?]))
                })?
            }
            Kind::Try { steps, catch, finally } => {
                let mut value = self.part(steps, ended);
                if let (None, Some(steps)) = (&value, catch) {
                    self.note("a catch", true);
                    self.case.catches = true;
                    value = self.part(steps, ended);
                }
                if let Some(steps) = finally {
                    self.note("a finally after a failure", value.is_none());
                    self.part(steps, ended)?;
                }
                value?
            }
            Kind::Steps(steps) => self.sequence(steps, ended)?,
            Kind::Parallel(branches) => self.parallel(branches, ended)?,
            Kind::Switch(cases) => {
                let holds = |when: &Term| self.term(when) == true;
                let chosen = cases.iter().find(|(when, _)| when.as_ref().is_none_or(holds));
                self.note("a switch that matches nothing", chosen.is_none());
                chosen.map_or(Some(Value::Null), |(_, steps)| self.sequence(steps, ended))?
            }
            Kind::Foreach { list, steps, .. } => self.foreach(id, self.term(list), steps, ended)?,
        };
        self.names.insert(id.clone(), value.clone());
        Some(value)
    }

    /// Interprets one part of a `try`. If it fails, its calls are not required, as they may not be
    /// made.
    fn part(&mut self, steps: &[Step], ended: &mut Ended) -> Option<Value> {
        let before = (self.case.calls.clone(), ended.clone());
        let value = self.sequence(steps, ended);
        if value.is_none() {
            (self.case.calls, *ended) = before;
        }
        value
    }

    fn parallel(&mut self, branches: &[Branch], ended: &mut Ended) -> Option<Value> {
        let mut ends: Vec<Ended> = Vec::new();
        for Branch { step, needs, .. } in branches {
            let is_switch = |n: &usize| matches!(branches[*n].step.kind, Kind::Switch(_));
            self.note("a join after a switch", needs.len() > 1 && needs.iter().any(is_switch));
            let mut before = ended.clone();
            before.extend(needs.iter().flat_map(|need| ends[*need].clone()));
            self.step(step, &mut before)?;
            ends.push(before);
        }
        ended.extend(ends.into_iter().flatten());
        let ids = written(branches).into_iter().map(|branch| &branch.step.id);
        Some(ids.map(|id| (id.clone(), self.names[id].clone())).collect())
    }

    fn foreach(
        &mut self,
        id: &str,
        list: Value,
        steps: &[Step],
        ended: &mut Ended,
    ) -> Option<Value> {
        let Value::Array(items) = list else { panic!("the generator gives lists") };
        self.note("an empty list", items.is_empty());
        self.note("a nested foreach", !items.is_empty() && !self.scope.is_empty());
        let before = ended.clone();
        let item = |(item, index)| {
            self.names.insert(format!("{id}_item"), item);
            self.names.insert(format!("{id}_index"), json!(index));
            self.scope.push(index);
            let mut own = before.clone();
            let value = self.sequence(steps, &mut own);
            self.scope.pop();
            ended.extend(own);
            value
        };
        // Items are side by side, so those after one that fails may want their signals too.
        let values: Vec<_> = items.into_iter().zip(0u32..).map(item).collect();
        values.into_iter().collect()
    }

    fn term(&self, term: &Term) -> Value {
        match term {
            Term::Number(number) => json!(number),
            Term::Name(name) => self.names[name].clone(),
            Term::Attempts => json!(1),
            Term::List(items) => items.iter().map(|item| self.term(item)).collect(),
            Term::Leaves(name, remainder) => {
                json!(self.names[name].as_u64().expect("it is a number") % 3 == *remainder)
            }
        }
    }

    fn note_call(&mut self, id: &str, ended: &mut Ended) {
        let key = (id.to_owned(), self.scope.clone());
        self.case.calls.insert(key.clone(), std::mem::replace(ended, [key].into()));
    }

    fn note(&mut self, what: &'static str, happened: bool) {
        self.case.met.extend(happened.then_some(what));
    }
}
