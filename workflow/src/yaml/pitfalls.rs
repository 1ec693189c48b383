//! The places where YAML does not read a file as its author meant it.

use super::{Kind, Node};
use crate::mistake::{Mistake, Span};

/// Explains a syntax error, in terms of the line's `${ }` where that is the likely cause.
pub(super) fn explain_syntax(source: &str, span: Span, reason: &str) -> Mistake {
    let at = source.floor_char_boundary(span.start);
    let line_start = source[..at].rfind(['\n', '\r']).map_or(0, |end| end + 1);
    let line = source[line_start..].split(['\n', '\r']).next().unwrap_or_default();
    let before = &source[line_start..at];
    if let Some((open, in_brackets)) = bare_expression(line) {
        let mistake = |message| {
            Mistake::new(line_start + open..line_start + open, message)
                .help("put the whole value in quotes, such as \"${ input.name }\"")
        };
        // The bracket may have been opened on an earlier line.
        if in_brackets || before.len() == open + 1 {
            return mistake("YAML does not allow an unquoted `${ }` inside `{ }` or `[ ]`");
        }
        if source[at..].starts_with(':') {
            return mistake("YAML does not allow `: ` in an unquoted value");
        }
    }
    Mistake::new(span, format!("not valid YAML: {reason}")).help(if reason.contains("tab") {
        "indent with spaces, not tabs"
    } else if before.contains("\"${") {
        "inside \"…\", write an expression's strings as '…', and `\\` as `\\\\`"
    } else if source[at..].starts_with(':') {
        "put a value with `: ` in it in quotes, or check this line's indentation"
    } else {
        "check the indentation, quotes and brackets here and just above"
    })
}

/// Finds the first `${` outside quotes, and says whether a `{` or `[` is open around it.
fn bare_expression(line: &str) -> Option<(usize, bool)> {
    let (mut quote, mut brackets, mut previous) = (None, 0, ' ');
    for (at, c) in line.char_indices() {
        match (quote, c) {
            (Some('"'), '"') if previous == '\\' => {}
            (Some(open), _) if c == open => quote = None,
            (Some(_), _) => {}
            (None, '"' | '\'') if !previous.is_alphanumeric() => quote = Some(c),
            (None, '{') if previous == '$' => return Some((at - 1, brackets > 0)),
            (None, '{' | '[') => brackets += 1,
            (None, '}' | ']') => brackets -= 1,
            (None, '#') if previous == ' ' => break,
            _ => {}
        }
        previous = c;
    }
    None
}

/// Catches what YAML would otherwise change in silence.
pub(super) fn check_scalars(source: &str, node: &mut Node) -> Result<(), Mistake> {
    let written = source.get(node.span.clone()).unwrap_or_default();
    match &mut node.kind {
        Kind::List(items) => return items.iter_mut().try_for_each(|n| check_scalars(source, n)),
        Kind::Map(entries) => {
            return entries.iter_mut().try_for_each(|e| check_scalars(source, &mut e.value));
        }
        Kind::Float(_) if written.bytes().all(|b| matches!(b, b'0'..=b'9' | b'-' | b'+')) => {
            // YAML 1.2 reads `010` as ten. One too large stays too large, and is refused later.
            node.kind = Kind::Integer(written.parse().unwrap_or(i128::MAX));
        }
        // Only YAML 1.1 has these prefixes, so such a scalar is text.
        Kind::Integer(_)
            if ["0b", "0B", "0O", "0X"]
                .iter()
                .any(|radix| written.trim_start_matches(['+', '-']).starts_with(radix)) =>
        {
            node.kind = Kind::Text(written.to_owned());
        }
        _ => {}
    }
    if matches!(node.kind, Kind::Bool(_) | Kind::Integer(_) | Kind::Float(_)) {
        node.written = written.to_owned();
    }
    let ends_its_line = written.trim_end_matches(' ').ends_with(['\n', '\r']);
    if written.starts_with(['"', '\'']) || ends_its_line {
        return Ok(());
    }
    let rest = source.get(node.span.end..).unwrap_or_default();
    let rest = rest.trim_start_matches([' ', '\t', ':']);
    let comment = rest.strip_prefix('#').and_then(|comment| comment.split(['\n', '\r']).next());
    if comment.is_some_and(|comment| comment.contains("${") && !comment.starts_with(' ')) {
        let at = source.len() - rest.len();
        return Err(Mistake::new(at..at, "YAML takes the rest of this line for a comment")
            .help("put the whole value in quotes, such as \"Order #${ id }\""));
    }
    Ok(())
}
