//! The language, through the crate's public interface.

mod expressions;
mod folders;
mod graphs;
mod limits;
mod manual;
mod mistakes;
mod mutations;
mod schedules;
mod spellings;

use std::path::Path;

use levada_proto::Value;
use levada_workflow::{Invalid, Source, Workflow};

fn parse(source: &str) -> Result<Workflow, Invalid> {
    Workflow::parse(source, Path::new("levada.yaml"))
}

fn valid(source: &str) -> Workflow {
    parse(source).unwrap_or_else(|invalid| panic!("{invalid}"))
}

fn refusal(source: &str) -> String {
    parse(source).map(drop).expect_err("the workflow is invalid").to_string()
}

/// The cases of a data file: each follows a line `=== title`.
fn cases(file: &str) -> impl Iterator<Item = (&str, &str)> {
    file.split("=== ").skip(1).map(|case| case.split_once('\n').unwrap())
}

/// A workflow with no steps and this YAML as its `output`.
fn with_output(yaml: &str) -> String {
    format!("name: t\nsteps: []\noutput: {yaml}\n")
}

fn with_expression(code: &str) -> String {
    with_output(&format!("|-\n  ${{ {code} }}"))
}

/// The output as JSON, of a workflow that reads only `input` and `run`.
fn output(workflow: &Workflow, input: &Value) -> Result<String, String> {
    let (_, finish) = workflow.graph.ops().last().unwrap();
    let value = finish.kind.formulas()[0].evaluate(&|source| match source {
        Source::Run => Value::from_json(br#"{"id":"r1","scheduled_at":null}"#).unwrap(),
        _ => input.clone(),
    })?;
    Ok(value.to_json().map_err(|error| error.to_string())?.text)
}

/// The value as another node receives it.
fn sent(value: &Value) -> Value {
    Value::from_parts(value.to_parts()).unwrap()
}
