//! A workflow as JSON, which is YAML too.

use serde_json::{Value, json};

use crate::{Kind, Step, Term, written};

pub(crate) fn workflow(seed: u64, body: &[Step], output: Option<&Term>) -> String {
    let mut file = json!({
        "name": format!("seed{seed}"),
        "durability": "run",
        "functions": {
            "digest": {"handler": "model.digest"},
            "spread": {"handler": "model.spread"},
            "wrap": {"handler": "model.wrap"},
        },
        "steps": steps(body),
    });
    if let Some(output) = output {
        file["output"] = term(output);
    }
    format!("{file:#}")
}

fn steps(steps: &[Step]) -> Value {
    steps.iter().map(step).collect()
}

fn step(Step { id, kind }: &Step) -> Value {
    let mut step = match kind {
        Kind::Call { function, salt, data } => {
            let mut with = json!({"salt": salt, "data": term(data)});
            if id.ends_with("_cleanup") {
                with["undoes"] = json!("${ error != null }");
            }
            json!({"call": function, "with": with})
        }
        Kind::Value(value) => json!({"value": term(value)}),
        Kind::Fail => json!({"fail": "as planned"}),
        Kind::Raise => json!({"fail": "${ error }"}),
        Kind::Sleep(milliseconds) => json!({"sleep": format!("{milliseconds}ms")}),
        Kind::Wait(None) => json!({"wait": "never", "timeout": "50ms"}),
        Kind::Wait(Some(indexes)) => {
            json!({"wait": indexes.iter().fold(id.clone(), |name, index| format!("{name}-${{ {index} }}"))})
        }
        Kind::Child { salt, data } => {
            json!({"workflow": "child", "with": {"salt": salt, "data": term(data)}})
        }
        Kind::Loop { iterations, steps: inner } => {
            let (state, last) = (format!("{id}_state"), &inner[inner.len() - 1].id);
            let next = json!({"value": format!("${{ [{state}[0] + 1, {last}] }}")});
            let body: Value = inner.iter().map(step).chain([next]).collect();
            json!({"loop": [0, 0], "as": state, "while": format!("${{ {state}[0] < {iterations} }}"), "steps": body})
        }
        Kind::Try { steps: inner, catch, finally } => {
            let parts =
                [("try", Some(inner)), ("catch", catch.as_ref()), ("finally", finally.as_ref())];
            parts.into_iter().filter_map(|(key, part)| Some((key, steps(part?)))).collect()
        }
        Kind::Steps(inner) => json!({"steps": steps(inner)}),
        Kind::Parallel(branches) => {
            let children = written(branches).into_iter().map(|branch| {
                let mut child = step(&branch.step);
                if !branch.needs.is_empty() {
                    child["needs"] = branch.needs.iter().map(|n| &*branches[*n].step.id).collect();
                }
                child
            });
            json!({"parallel": children.collect::<Value>()})
        }
        Kind::Switch(cases) => {
            let cases = cases.iter().map(|(when, inner)| match when {
                Some(when) => json!({"when": term(when), "steps": steps(inner)}),
                None => json!({"steps": steps(inner)}),
            });
            json!({"switch": cases.collect::<Value>()})
        }
        Kind::Foreach { list, concurrency, steps: inner } => {
            let (item, index) = (format!("{id}_item"), format!("{id}_index"));
            let mut block =
                json!({"foreach": term(list), "as": item, "index": index, "steps": steps(inner)});
            if let Some(concurrency) = concurrency {
                block["concurrency"] = json!(concurrency);
            }
            block
        }
    };
    step["id"] = json!(id);
    step
}

fn term(of: &Term) -> Value {
    match of {
        Term::Number(number) => json!(number),
        Term::Name(name) => json!(format!("${{ {name} }}")),
        Term::Attempts => json!("${ error.attempts }"),
        Term::List(items) => items.iter().map(term).collect(),
        Term::Leaves(name, remainder) => json!(format!("${{ {name} % 3 == {remainder} }}")),
    }
}
