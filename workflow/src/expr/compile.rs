//! From CEL's syntax tree to a `Term`, refusing whatever could not be evaluated.

use std::ops::Range;
use std::sync::Arc;

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, LiteralValue, operators as names,
};
use levada_proto::Value;

use super::operators::Operator;
use super::parse::{self, Parsed};
use super::patterns::Patterns;
use super::template::{Read, Slots};
use super::{Budget, Macro, Term, TimeSlice, functions};
use crate::mistake::{Mistake, Span, shorten};

/// How much of an expression its errors quote.
const QUOTED_CHARS: usize = 200;

/// The names that look like functions, but have a syntax of their own.
const MACROS: &[(&str, &str)] = &[
    ("has", "has(map.key)"),
    ("map", "list.map(x, result)"),
    ("filter", "list.filter(x, test)"),
    ("all", "list.all(x, test)"),
    ("exists", "list.exists(x, test)"),
    ("exists_one", "list.exists_one(x, test)"),
    ("orValue", "map.?key.orValue(default)"),
    ("hasValue", "map.?key.hasValue()"),
];

/// Compiles the whole `${ }` at `range` in `text`, the value of the YAML scalar at `span`.
pub(super) fn compile(
    text: &Arc<str>,
    range: Range<usize>,
    span: Span,
    slots: &mut Slots,
) -> Result<Term, Mistake> {
    let start = range.start + 2;
    let parsed = parse::parse(&text[start..range.end - 1], &|offset, message| {
        Mistake::new(span.clone(), message).inside(text, start + offset)
    })?;
    let mut compiler =
        Compiler { text, start, span, parsed: &parsed, slots, locals: Vec::new(), depth: 0 };
    let term = compiler.term(&parsed.tree)?;
    Ok(Term::Written(shorten(&text[range], QUOTED_CHARS).into(), Box::new(term)))
}

struct Compiler<'a> {
    text: &'a Arc<str>,
    /// Where the expression's code begins in `text`.
    start: usize,
    span: Span,
    parsed: &'a Parsed,
    slots: &'a mut Slots,
    locals: Vec<String>,
    depth: u16,
}

impl Compiler<'_> {
    fn offset(&self, tree: &IdedExpr) -> usize {
        let offset = self.start + self.parsed.offset(tree);
        let Expr::Call(call) = &tree.expr else { return offset };
        // The parser places a call at its parenthesis.
        let before = self.text.get(..offset).unwrap_or_default().trim_end();
        before.strip_suffix(call.func_name.as_str()).map_or(offset, str::len)
    }

    fn mistake(&self, tree: &IdedExpr, message: &str) -> Mistake {
        Mistake::new(self.span.clone(), message).inside(self.text, self.offset(tree))
    }

    fn boxed(&mut self, tree: &IdedExpr) -> Result<Box<Term>, Mistake> {
        self.term(tree).map(Box::new)
    }

    fn term(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        let term = self.maybe_optional(tree)?;
        if is_optional(&term) {
            return Err(self
                .mistake(tree, "an optional value must be unwrapped")
                .help("end it with `.orValue(DEFAULT)` or `.hasValue()`"));
        }
        Ok(term)
    }

    fn maybe_optional(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        // The parser counts brackets and chains apart; evaluation recurses through both.
        if self.depth > parse::MAX_DEPTH {
            return Err(parse::too_deep(|message| self.mistake(tree, message)));
        }
        self.depth += 1;
        let term = self.translate(tree);
        self.depth -= 1;
        term
    }

    fn translate(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        Ok(match &tree.expr {
            Expr::Literal(literal) => Term::Constant(self.literal(tree, literal)?),
            Expr::Ident(name) => self.name(tree, name),
            Expr::Select(select) if select.test => {
                Term::Has(self.boxed(&select.operand)?, select.field.as_str().into())
            }
            Expr::Select(select) => {
                self.check_run_field(&select.operand, &select.field)?;
                self.index(&select.operand, Term::Constant(select.field.as_str().into()), false)?
            }
            Expr::List(list) if list.optional_indices.is_empty() => Term::List(
                list.elements.iter().map(|item| self.term(item)).collect::<Result<_, _>>()?,
            ),
            Expr::Map(map) => {
                let entries = map.entries.iter().map(|entry| match &entry.expr {
                    EntryExpr::MapEntry(entry) if !entry.optional => {
                        Ok((self.term(&entry.key)?, self.term(&entry.value)?))
                    }
                    _ => Err(self.unsupported(tree)),
                });
                Term::Map(entries.collect::<Result<_, _>>()?)
            }
            Expr::Call(call) => self.call(tree, call)?,
            Expr::Comprehension(expanded) => self.comprehension(tree, expanded)?,
            _ => return Err(self.unsupported(tree)),
        })
    }

    fn unsupported(&self, tree: &IdedExpr) -> Mistake {
        self.mistake(tree, "expressions have no messages and no optional entries")
            .help("write a map as `{'key': value}` and a list as `[a, b]`")
    }

    fn literal(&self, tree: &IdedExpr, literal: &LiteralValue) -> Result<Value, Mistake> {
        Ok(match literal {
            LiteralValue::Null => Value::Null,
            LiteralValue::Boolean(flag) => Value::Bool(**flag),
            LiteralValue::Int(number) => Value::Int(**number),
            LiteralValue::UInt(number) => Value::integer((**number).into()).unwrap_or_default(),
            LiteralValue::Double(number) if number.is_finite() => Value::Float(**number),
            LiteralValue::Double(_) => return Err(self.mistake(tree, "this number is too large")),
            LiteralValue::String(text) => text.inner().into(),
            LiteralValue::Bytes(bytes) => Value::Bytes(bytes.inner().to_vec().into()),
        })
    }

    fn name(&mut self, tree: &IdedExpr, name: &str) -> Term {
        if let Some(depth) = self.locals.iter().rposition(|local| local == name) {
            return Term::Local(depth);
        }
        let offset = self.offset(tree);
        Term::Slot(self.slots.slot(name, || Read {
            name: name.to_owned(),
            span: self.span.clone(),
            text: self.text.clone(),
            offset,
        }))
    }

    fn check_run_field(&self, target: &IdedExpr, field: &str) -> Result<(), Mistake> {
        const FIELDS: [&str; 2] = ["id", "scheduled_at"];
        let is_run = matches!(&target.expr, Expr::Ident(name) if name == "run");
        if is_run && !FIELDS.contains(&field) && !self.locals.iter().any(|local| local == "run") {
            let message = format!("`run` has no field `{field}`");
            return Err(self.mistake(target, &message).suggest(field, FIELDS));
        }
        Ok(())
    }

    fn index(&mut self, target: &IdedExpr, key: Term, optional: bool) -> Result<Term, Mistake> {
        let target = self.maybe_optional(target)?;
        // After one `?`, the rest of the path is optional too.
        let optional = optional || is_optional(&target);
        Ok(Term::Index { target: Box::new(target), key: Box::new(key), optional })
    }

    fn call(&mut self, tree: &IdedExpr, call: &CallExpr) -> Result<Term, Mistake> {
        let name = call.func_name.as_str();
        Ok(match (name, call.target.as_deref(), call.args.as_slice()) {
            (names::INDEX | names::OPT_INDEX | names::OPT_SELECT, None, [target, key]) => {
                let key = self.term(key)?;
                self.index(target, key, name != names::INDEX)?
            }
            (names::LOGICAL_AND | names::LOGICAL_OR, None, [left, right]) => {
                Term::Logic(name == names::LOGICAL_OR, [self.term(left)?, self.term(right)?].into())
            }
            (names::CONDITIONAL, None, [test, yes, no]) => {
                Term::Conditional([self.term(test)?, self.term(yes)?, self.term(no)?].into())
            }
            ("orValue", Some(optional), [default]) => self.unwrap(optional, Some(default))?,
            ("hasValue", Some(optional), []) => self.unwrap(optional, None)?,
            (_, None, [left, right]) if let Some(operator) = Operator::named(name) => {
                Term::Operator(operator, [self.term(left)?, self.term(right)?].into())
            }
            _ => self.function(tree, call)?,
        })
    }

    fn unwrap(&mut self, optional: &IdedExpr, default: Option<&IdedExpr>) -> Result<Term, Mistake> {
        let (tree, optional) = (optional, self.maybe_optional(optional)?);
        if !is_optional(&optional) {
            return Err(self
                .mistake(tree, "`orValue` and `hasValue` need an optional value")
                .help("mark the key that may be missing, as in `input.?size.orValue(10)`"));
        }
        let default = default.map(|default| self.boxed(default)).transpose()?;
        Ok(Term::Unwrap { optional: Box::new(optional), default })
    }

    fn function(&mut self, tree: &IdedExpr, call: &CallExpr) -> Result<Term, Mistake> {
        let name = call.func_name.as_str();
        let qualified = match call.target.as_deref().map(|target| &target.expr) {
            Some(Expr::Ident(namespace)) => functions::named(&format!("{namespace}.{name}")),
            _ => None,
        };
        let receiver = call.target.as_deref().filter(|_| qualified.is_none());
        let function = qualified.or_else(|| functions::named(name)).ok_or_else(|| {
            let mistake = self.mistake(tree, &format!("expressions have no function `{name}`"));
            match name {
                "len" | "length" => mistake.help("did you mean `size`?"),
                _ if let Some(usage) = macro_usage(name) => self
                    .mistake(tree, &format!("wrong arguments for `{name}`"))
                    .help(format!("write `{usage}`")),
                _ => mistake
                    .help("do this work in one of the workflow's functions")
                    .suggest(name, functions::names().chain(MACROS.iter().map(|entry| entry.0))),
            }
        })?;
        let arguments = receiver.into_iter().chain(&call.args).map(|argument| self.term(argument));
        let arguments: Vec<Term> = arguments.collect::<Result<_, _>>()?;
        if !function.arguments.contains(&arguments.len()) {
            let message = format!("wrong number of arguments for `{name}`");
            return Err(self.mistake(tree, &message).help(format!("write `{}`", function.usage)));
        }
        if let ("matches", [_, Term::Constant(Value::Text(pattern))]) = (name, &arguments[..]) {
            Patterns::default()
                .matches("", pattern, &mut Budget::new(&TimeSlice::unlimited()))
                .map_err(|error| {
                    self.mistake(call.args.last().unwrap_or(tree), &error.0).help(
                        "a pattern is a regular expression, with no look-around or backreferences",
                    )
                })?;
        }
        Ok(Term::Function(function, arguments))
    }

    /// Recovers the macro from its expansion, which would copy its result for every item.
    fn comprehension(
        &mut self,
        tree: &IdedExpr,
        expanded: &ComprehensionExpr,
    ) -> Result<Term, Mistake> {
        let range = self.boxed(&expanded.iter_range)?;
        self.locals.push(expanded.iter_var.clone());
        let kind = match as_call(&expanded.loop_step) {
            Some((names::LOGICAL_OR, [_, test])) => Macro::Quantify(true, self.term(test)?),
            Some((names::LOGICAL_AND, [_, test])) => Macro::Quantify(false, self.term(test)?),
            Some((names::CONDITIONAL, [test, step, _])) => match appended(step) {
                Some(item) => {
                    Macro::Collect { keep: Some(self.term(test)?), item: self.term(item)? }
                }
                None => Macro::ExistsOne(self.term(test)?),
            },
            _ => {
                let item = appended(&expanded.loop_step).ok_or_else(|| self.unsupported(tree))?;
                Macro::Collect { keep: None, item: self.term(item)? }
            }
        };
        self.locals.pop();
        Ok(Term::Macro { range, kind: Box::new(kind) })
    }
}

fn is_optional(term: &Term) -> bool {
    matches!(term, Term::Index { optional: true, .. })
}

fn as_call(tree: &IdedExpr) -> Option<(&str, &[IdedExpr])> {
    match &tree.expr {
        Expr::Call(call) => Some((&call.func_name, &call.args)),
        _ => None,
    }
}

/// Returns the `item` of `result + [item]`.
fn appended(step: &IdedExpr) -> Option<&IdedExpr> {
    match as_call(step)? {
        (names::ADD, [_, IdedExpr { expr: Expr::List(list), .. }]) => list.elements.first(),
        _ => None,
    }
}

fn macro_usage(name: &str) -> Option<&'static str> {
    MACROS.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
}
