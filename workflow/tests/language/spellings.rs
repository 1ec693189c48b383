//! Different ways to write one workflow.

use std::time::Duration;

use crate::expressions::input;
use crate::graphs::outline;
use crate::valid;

const PLAIN: &str = r#"name: t
functions:
  f: {handler: m.f, memory: 1Gi, env: {V: "3.10", W: "no"}}
  g: {handler: m.g, memory: 1Gi, env: {V: "3.10", W: "no"}}
steps:
  - call: f
    with: {city: "São Paulo 😀", "on": "no", text: "one\ntwo ${ input.n }"}
  - call: g
    with: {city: "São Paulo 😀", "on": "no", text: "one\ntwo ${ input.n }"}
output: 10
"#;

const ANCHORED: &str = "--- # déjà vu
name: t
functions:
  f: &settings
    handler: m.f
    memory: 1024MiB
    env: {V: 3.10, W: no}
  g: {<<: *settings, handler: m.g}
steps:
- call: f
  with: &arguments
    city: São Paulo 😀  # où
    on: no
    text: |-
      one
      two ${ input.n }
- {call: g, with: *arguments}
output: 010
";

const WITH_DEFAULTS: &str = r#"{"name": "t", "durability": "none", "description": "In JSON",
"defaults": {"memory": "1Gi", "timeout": 300, "env": {"V": "3.10", "W": "yes"}},
"functions": {"f": {"handler": "m.f", "env": {"W": "no"}}, "g": {"handler": "m.g", "env": {"W": "no"}}},
"steps": [
  {"call": "f", "with": {"city": "S\u00e3o Paulo 😀", "on": "no", "text": "one\ntwo ${ input.n }"}},
  {"call": "g", "with": {"city": "S\u00e3o Paulo 😀", "on": "no", "text": "one\ntwo ${ input.n }"}}],
"output": 10}
"#;

fn meaning(source: &str) -> Vec<String> {
    let workflow = valid(source);
    let settings = workflow.functions.iter().map(|function| {
        format!("{:?}", (&function.handler, function.memory_bytes, function.timeout, &function.env))
    });
    let formulas = workflow.graph.ops().flat_map(|(_, op)| op.kind.formulas());
    let values = formulas.map(|f| f.evaluate(&|_| input()).unwrap().to_json().unwrap().text);
    settings.chain(values).chain([outline(&workflow)]).collect()
}

#[test]
fn every_spelling_gives_the_same_graph() {
    for source in [PLAIN, ANCHORED, WITH_DEFAULTS] {
        for variant in [
            source.to_owned(),
            source.trim_end().to_owned(),
            source.replace('\n', "\r\n"),
            format!("\u{feff}{}", source.replace('\n', "\r\n")),
            format!("{}{source}", "# a comment\n".repeat(5000)),
        ] {
            assert_eq!(meaning(&variant), meaning(PLAIN), "{variant:?}");
        }
    }
}

#[test]
fn durations_and_sizes_mean_what_they_say() {
    let function = |setting: String| {
        let source = format!("name: t\nsteps: []\nfunctions:\n  f: {{handler: m.f, {setting}}}");
        valid(&source).functions.remove(0)
    };
    for (text, millis) in
        [("250ms", 250), ("5m", 300_000), ("1h30m", 5_400_000), ("7d", 604_800_000), ("1.5", 1500)]
    {
        assert_eq!(function(format!("timeout: {text}")).timeout, Duration::from_millis(millis));
    }
    for (text, bytes) in
        [("512Mi", 512 << 20), ("512MiB", 512 << 20), ("1.5Gi", 3 << 29), ("500MB", 500_000_000)]
    {
        assert_eq!(function(format!("memory: {text}")).memory_bytes, bytes);
    }
}
