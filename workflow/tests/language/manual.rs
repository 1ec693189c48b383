//! The manual's workflows and expressions are true.

use levada_proto::Value;

use crate::{graphs, output, valid, with_expression};

const EXPRESSIONS: &str = include_str!("../../../docs/expressions.md");

fn blocks(language: &str) -> Vec<&'static str> {
    let pages = [
        EXPRESSIONS,
        include_str!("../../../docs/language.md"),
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
    let tables = EXPRESSIONS.split("| example | value | notes |\n|---|---|---|\n").skip(1);
    let rows = tables.flat_map(|table| table.lines().take_while(|line| !line.is_empty()));
    let rows = Vec::from_iter(rows);
    assert!(rows.len() >= 90);
    let (t, _) = EXPRESSIONS.split_once("`t` is `").unwrap().1.split_once('`').unwrap();
    for row in rows {
        let [_, code, _, expected, ..] = row.split('`').collect::<Vec<_>>()[..] else {
            panic!("{row}")
        };
        let result =
            output(&valid(&with_expression(&format!("cel.bind(t, {t}, {code})"))), &Value::Null);
        assert_eq!(result.as_deref(), Ok(expected), "{code}");
    }
}
