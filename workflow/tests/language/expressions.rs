use levada_proto::Value;
use levada_proto::value::Entries;

use crate::{output, sent, valid, with_expression, with_output};

pub const EXPRESSIONS: &str = include_str!("expressions.txt");

pub fn input() -> Value {
    let json = r#"{"n": 3, "half": 0.5, "top": 18446744073709551615, "name": "Zoë", "nothing": null,
        "list": [3, 1, 2], "map": {"z": 1, "a": 2}, "code": "${ 1 + 1 }"}"#;
    let Ok(Value::Map(map)) = Value::from_json(json.as_bytes()) else { unreachable!() };
    let mut entries = Entries::clone(&map);
    entries.insert("data".into(), Value::Bytes("héllo".as_bytes().to_vec().into()));
    Value::map(entries)
}

/// Each line is `code => JSON` or `code => error: the message's end`.
pub fn rows(table: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| line.split_once(" => ").unwrap())
}

fn check(table: &str, source: fn(&str) -> String) {
    let mut wrong = Vec::new();
    for (code, expected) in rows(table) {
        let workflow = valid(&source(code));
        let got = output(&workflow, &input());
        assert_eq!(output(&workflow, &sent(&input())), got, "{code}, on another node");
        let right = match (&got, expected.strip_prefix("error: ")) {
            (Err(message), Some(end)) => message.ends_with(end),
            _ => got.as_deref() == Ok(expected),
        };
        if !right {
            wrong.push(format!("{code} => {got:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn expressions_give_their_values() {
    check(EXPRESSIONS, with_expression);
}

#[test]
fn yaml_gives_its_values() {
    check(include_str!("templates.txt"), |yaml| with_output(&yaml.replace('⏎', "\n")));
}

#[test]
fn bytes_pass_through_without_a_copy() {
    let input = Value::Bytes(vec![7; 1 << 20].into());
    let workflow = valid(&with_expression("[{'a': input}].map(x, x.a)[0]"));
    let (_, finish) = workflow.graph.ops().last().unwrap();
    let result = finish.kind.formulas()[0].evaluate(&|_| input.clone());
    let (Ok(Value::Bytes(result)), Value::Bytes(input)) = (result, &input) else { panic!() };
    assert_eq!(result.identity(), input.identity());
}

#[test]
fn a_steps_id_may_be_the_name_of_a_type() {
    let steps = "[{id: list, value: 1}]";
    let workflow = valid(&format!("name: t\nsteps: {steps}\noutput: ${{ type(list) == list }}"));
    assert_eq!(output(&workflow, &Value::list(Vec::new())).as_deref(), Ok("true"));
    assert_eq!(output(&workflow, &Value::Null).as_deref(), Ok("false"));
}

#[test]
fn sleep_reads_the_text_of_any_duration() {
    for nanos in [0, 1, 1_500_000_000, 86_400_000_000_001] {
        let code = format!("duration('{nanos}ns')");
        let text = output(&valid(&with_expression(&code)), &Value::Null).unwrap();
        let length = levada_workflow::duration_of(&text.trim_matches('"').into(), "`sleep`");
        assert_eq!(length, Ok(std::time::Duration::from_nanos(nanos)));
    }
}
