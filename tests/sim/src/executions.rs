//! The model's functions, with a fresh nonce in every number that they return.
//!
//! A nonce is a multiple of `STRIDE` added to the number. The model works modulo its factors, so
//! the workflow takes the same path and gives the same value whatever the nonces are.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::{Epoch, OpId, RunId, Value};
use levada_workflow::{Graph, OpKind};
use serde_json::Value as Json;

const STRIDE: u64 = 3 * 1009;

/// Unparsed, as values come from instances.
pub fn value(json: &Json) -> Value {
    Value::from_parts(Value::from_json(json.to_string().as_bytes()).unwrap().to_parts()).unwrap()
}

pub fn json(value: &Value) -> Json {
    serde_json::from_str(&value.to_json().unwrap().text).unwrap()
}

/// The first call, with its scope, of each `finally` that must follow this op.
pub fn cleanups_around<'a>(graph: &Graph, op: OpId, scope: &'a [u32]) -> Vec<(String, &'a [u32])> {
    let parts = graph.guards(op).map(|guard| graph.body(guard)).filter(|part| !part.is_finally);
    let cleanups = parts.filter_map(|part| {
        let block = graph.op(part.owner?);
        let OpKind::Try(parts) = block.kind else { return None };
        parts.finally.map(|_| (format!("{}_cleanup", block.label), &scope[..part.depth]))
    });
    cleanups.collect()
}

pub(crate) fn step_of(run: RunId, label: &str, scope: &[u32]) -> Step {
    (run, scope.iter().fold(label.to_owned(), |step, item| format!("{step}.{item}")))
}

/// A call's run, and its step with its items.
pub(crate) type Step = (RunId, String);

#[derive(Default)]
pub(crate) struct Executions {
    /// By nonce, less one: whose it is, and the nonces in its arguments.
    all: Vec<(Step, BTreeSet<u64>)>,
    /// The first epoch in which each was recorded.
    recorded: BTreeMap<Step, Epoch>,
    /// The first calls of the `finally` blocks that are due.
    pub cleanups: BTreeSet<Step>,
}

impl Executions {
    pub fn execute(
        &mut self,
        step: Step,
        epoch: Epoch,
        function: &str,
        arguments: &Value,
    ) -> Value {
        assert!(
            self.recorded.get(&step).is_none_or(|first| epoch <= *first),
            "{step:?} was recorded, and ran again"
        );
        let (arguments, seen) = without_nonces(json(arguments));
        self.all.push((step, seen));
        let mut result =
            levada_model::call(function, arguments["salt"].as_u64().unwrap(), &arguments["data"]);
        each_number(&mut result, &mut |number| number + STRIDE * self.all.len() as u64);
        value(&result)
    }

    pub fn note_recorded(&mut self, step: Step, epoch: Epoch) {
        self.recorded.entry(step).or_insert(epoch);
    }

    /// Checks that all the readers behind it saw one execution of each step, and gives its plain value.
    pub fn check_output(&self, run: RunId, output: Json) -> Json {
        let (output, nonces) = without_nonces(output);
        let (mut chosen, mut todo) = (BTreeMap::new(), Vec::from_iter(nonces));
        while let Some(nonce) = todo.pop() {
            let (step, seen) = &self.all[nonce as usize - 1];
            assert!(step.0 == run || step.1 == "in_child", "a value came from another run");
            match chosen.insert(step, nonce) {
                None => todo.extend(seen),
                Some(other) => {
                    assert_eq!(nonce, other, "the result mixes two executions of {step:?}")
                }
            }
        }
        output
    }

    pub fn check_cleanups(&self) {
        let made: BTreeSet<&Step> = self.all.iter().map(|(step, _)| step).collect();
        self.cleanups.iter().for_each(|step| assert!(made.contains(step), "{step:?} never ran"));
    }

    /// Under `step` durability that holds of every reader, even one whose work was lost.
    pub fn check_all_readers(&self) {
        let mut chosen = BTreeMap::new();
        for nonce in self.all.iter().flat_map(|(_, seen)| seen) {
            let step = &self.all[*nonce as usize - 1].0;
            assert_eq!(
                *chosen.entry(step).or_insert(nonce),
                nonce,
                "readers saw two executions of {step:?}"
            );
        }
    }
}

fn without_nonces(mut json: Json) -> (Json, BTreeSet<u64>) {
    let mut nonces = BTreeSet::new();
    each_number(&mut json, &mut |number| {
        nonces.extend((number >= STRIDE).then_some(number / STRIDE));
        number % STRIDE
    });
    (json, nonces)
}

fn each_number(json: &mut Json, change: &mut impl FnMut(u64) -> u64) {
    match json {
        Json::Number(number) => *number = change(number.as_u64().unwrap()).into(),
        Json::Array(items) => items.iter_mut().for_each(|item| each_number(item, change)),
        Json::Object(entries) => entries.values_mut().for_each(|item| each_number(item, change)),
        _ => {}
    }
}
