//! Finds what is valid in a file, and probably not meant.

use std::sync::LazyLock;

use levada_proto::{Failure, FailureKind, Value};
use regex::Regex;

use crate::mistake::Mistake;
use crate::yaml::{Kind, Node};

const MAX_WARNINGS: usize = 20;

pub(crate) fn find(root: &Node) -> Vec<Mistake> {
    let mut found = Vec::new();
    let Kind::Map(entries) = &root.kind else { return found };
    for entry in entries {
        let check = match &*entry.key {
            "functions" | "defaults" => expression_in_setting,
            "steps" | "on_failure" => unknown_field_of_error,
            _ => continue,
        };
        each_text(&entry.value, &mut |node, text| {
            if found.len() < MAX_WARNINGS && text.contains("${") {
                found.extend(check(node, text));
            }
        });
    }
    found
}

fn each_text(node: &Node, visit: &mut impl FnMut(&Node, &str)) {
    match &node.kind {
        Kind::Text(text) => visit(node, text),
        Kind::List(items) => items.iter().for_each(|item| each_text(item, visit)),
        Kind::Map(entries) => entries.iter().for_each(|entry| each_text(&entry.value, visit)),
        _ => {}
    }
}

/// A shell's `${NAME}` has no space and no dot, and is not warned of unless it is all of a value.
fn expression_in_setting(node: &Node, text: &str) -> Option<Mistake> {
    static EXPRESSION: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{(\s|\w+\.)|^\$\{[^}]*\}$"));
    EXPRESSION.is_match(text).then(|| {
        node.mistake("a function's settings take no expressions, so this stays as it is written")
            .help("pass the value in a step's `with`, or use `secrets` or `deploy --env`")
    })
}

fn unknown_field_of_error(node: &Node, text: &str) -> Option<Mistake> {
    static EXPRESSION: LazyLock<Regex> = LazyLock::new(|| pattern(r"\$\{[^}]*"));
    // Quoted text is matched too, so that nothing inside it is.
    static FIELD: LazyLock<Regex> =
        LazyLock::new(|| pattern(r#"'[^']*'|"[^"]*"|[^\w.?]error\.\??(\w+)(\s*\()?"#));
    let Value::Map(known) = Failure::new(FailureKind::Failed, "").to_value() else { return None };
    let uses = EXPRESSION.find_iter(text).flat_map(|found| FIELD.captures_iter(found.as_str()));
    let mut fields = uses.filter(|found| found.get(2).is_none()).filter_map(|found| found.get(1));
    let wrong = fields.find(|field| !known.contains_key(field.as_str()))?.as_str();
    Some(
        node.mistake(format!("`error` has no `{wrong}`"))
            .suggest(wrong, known.keys().map(|key| &**key)),
    )
}

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}
