//! From an expression's text to CEL's syntax tree.

use cel::common::ast::{Expr, IdedExpr, SelectExpr, SourceInfo};
use cel::parser::{ParseError, Parser};

use crate::mistake::Mistake;
use crate::names::CEL_KEYWORDS;

/// How deep an expression may nest. Evaluation recurses that deep, on threads with ordinary stacks.
pub(super) const MAX_DEPTH: u16 = 100;
const MAX_BYTES: usize = 16 << 10;

pub(super) struct Parsed {
    pub tree: IdedExpr,
    positions: SourceInfo,
}

impl Parsed {
    /// Returns where a part of the tree stands in the code.
    pub fn offset(&self, tree: &IdedExpr) -> usize {
        self.positions.offset_for(tree.id).map_or(0, |(start, _)| start as usize)
    }
}

/// Parses an expression. `mistake` makes an error at an offset in `code`.
pub(super) fn parse(
    code: &str,
    mistake: &dyn Fn(usize, &str) -> Mistake,
) -> Result<Parsed, Mistake> {
    if code.trim().is_empty() {
        return Err(mistake(0, "this expression is empty").help("write `$${` for a literal `${`"));
    }
    if code.len() > MAX_BYTES {
        let message = format!("an expression may be at most {} KiB long", MAX_BYTES >> 10);
        return Err(
            mistake(0, &message).help("write data as YAML in a `value` step, and read that")
        );
    }
    if let Some(tree) = plain_path(code.trim_ascii()) {
        return Ok(Parsed { tree, positions: SourceInfo::default() });
    }
    let parser = Parser::new().max_recursion_depth(MAX_DEPTH).enable_optional_syntax(true);
    let errors = match parser.parse_with_source_info(code) {
        Ok((tree, positions)) => return Ok(Parsed { tree, positions }),
        Err(failure) => failure.errors,
    };
    if errors.iter().any(|error| error.msg.contains("Recursion limit")) {
        return Err(too_deep(|message| mistake(0, message)));
    }
    // Errors that only follow from a syntax error may stand before it.
    let first = errors.iter().find(|error| error.msg.starts_with(SYNTAX)).or(errors.first());
    let (offset, reason) = first.map(|error| explain(code, error)).unwrap_or_default();
    Err(mistake(offset, &format!("not a valid expression: {reason}"))
        .help("expressions are CEL, such as `input.n + 1`, `a == 1 && !b` or `c ? 'x' : 'y'`"))
}

pub(super) fn too_deep(mistake: impl FnOnce(&str) -> Mistake) -> Mistake {
    mistake(&format!("an expression may nest or chain at most {MAX_DEPTH} deep"))
        .help("split it over several `value` steps")
}

/// Parses a plain `a.b.c`. Most expressions are that, and CEL's parser is needlessly slow for them.
fn plain_path(code: &str) -> Option<IdedExpr> {
    let is_name = |word: &str| {
        word.starts_with(|c: char| !c.is_ascii_digit())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && !CEL_KEYWORDS.contains(&word)
    };
    let mut words = code.split('.');
    if !words.clone().all(is_name) || words.clone().count() > MAX_DEPTH.into() {
        return None;
    }
    let root = IdedExpr { id: 0, expr: Expr::Ident(words.next()?.to_owned()) };
    Some(words.fold(root, |operand, field| {
        let select =
            SelectExpr { operand: Box::new(operand), field: field.to_owned(), test: false };
        IdedExpr { id: 0, expr: Expr::Select(select) }
    }))
}

const SYNTAX: &str = "Syntax error: ";

/// Returns an error's offset, and its reason without the parser's jargon.
fn explain(code: &str, error: &ParseError) -> (usize, String) {
    let [line, column] = [error.pos.0, error.pos.1].map(|from_one| from_one.max(1) as usize - 1);
    let line_start: usize = code.split_inclusive('\n').take(line).map(str::len).sum();
    let in_line: usize = code[line_start..].chars().take(column).map(char::len_utf8).sum();
    let offset = line_start + in_line;
    let reason = match code[offset..].split_whitespace().next() {
        _ if !error.msg.starts_with(SYNTAX) => error.msg.clone(),
        Some(word) => format!("`{word}` does not fit here"),
        None => "it ends too early".to_owned(),
    };
    (offset, reason)
}
