//! The manual's workflows and expressions are true.

use levada_proto::Value;

use crate::{graphs, output, valid, with_expression};

const MANUAL: &str = include_str!("../../../docs/language.md");

fn blocks(language: &str) -> Vec<&'static str> {
    let pages = [
        MANUAL,
        include_str!("../../../docs/triggers.md"),
        include_str!("../../../docs/other-languages.md"),
    ];
    let fenced = pages.into_iter().flat_map(|page| page.split("```").skip(1).step_by(2));
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn every_workflow_in_the_manual_is_valid() {
    let examples = blocks("yaml");
    assert!(examples.len() >= 5);
    examples.iter().for_each(|example| graphs::assert_sound(&valid(example)));
}

#[test]
fn every_expression_in_the_manual_has_the_value_shown() {
    let (_, table) = MANUAL.split_once("| example | value | notes |\n|---|---|---|\n").unwrap();
    let rows: Vec<_> = table.lines().take_while(|line| !line.is_empty()).collect();
    assert!(rows.len() >= 20);
    for row in rows {
        let [_, code, _, expected, ..] = row.split('`').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let result = output(&valid(&with_expression(code)), &Value::Null);
        assert_eq!(result.as_deref(), Ok(expected), "{code}");
    }
}
