//! Each execution of a call leaves a fresh nonce in every number that it returns.
//!
//! A nonce is a multiple of `STRIDE` added to the number. The model works modulo its factors, so
//! the workflow takes the same path and gives the same value whatever the nonces are.

use std::collections::BTreeSet;

use levada_proto::Value;
use serde_json::Value as Json;

const STRIDE: u64 = 3 * 1009;

/// Converts JSON to a value that is unparsed, as values from instances are.
pub fn value(json: &Json) -> Value {
    Value::from_parts(Value::from_json(json.to_string().as_bytes()).unwrap().to_parts()).unwrap()
}

pub fn json(value: &Value) -> Json {
    serde_json::from_str(&value.to_json().unwrap().text).unwrap()
}

/// Marks a value as that of the execution with this index.
pub(crate) fn with_nonce(mut json: Json, execution: usize) -> Json {
    each_number(&mut json, &mut |number| number + STRIDE * (execution as u64 + 1));
    json
}

/// Returns the plain value, and the indexes of the executions that it came from.
pub(crate) fn without_nonces(mut json: Json) -> (Json, BTreeSet<usize>) {
    let mut executions = BTreeSet::new();
    each_number(&mut json, &mut |number| {
        executions.extend((number / STRIDE).checked_sub(1).map(|index| index as usize));
        number % STRIDE
    });
    (json, executions)
}

fn each_number(json: &mut Json, change: &mut impl FnMut(u64) -> u64) {
    match json {
        Json::Number(number) => *number = change(number.as_u64().unwrap()).into(),
        Json::Array(items) => items.iter_mut().for_each(|item| each_number(item, change)),
        Json::Object(entries) => entries.values_mut().for_each(|item| each_number(item, change)),
        _ => {}
    }
}
