//! `levada.yaml`, and the expressions of one that is valid.

#![no_main]

use levada_proto::Value;
use levada_workflow::{FILE_NAME, Workflow};

/// With the names that the seeds use.
const INPUT: &str = r#"{"n": 3, "half": 0.5, "top": 18446744073709551615, "name": "Zoë",
    "nothing": null, "list": [3, 1, 2], "map": {"z": 1, "a": 2}}"#;

libfuzzer_sys::fuzz_target!(|source: &str| {
    let workflow = match Workflow::parse(source, FILE_NAME.as_ref()) {
        Ok(workflow) => workflow,
        Err(invalid) => return assert!(invalid.to_string().contains(FILE_NAME)),
    };
    let input = Value::from_json(INPUT.as_bytes()).unwrap();
    for formula in workflow.graph.ops().flat_map(|(_, op)| op.kind.formulas()) {
        if let Ok(value) = formula.evaluate(&|_| input.clone()) {
            value.within_limits().unwrap();
        }
    }
});
