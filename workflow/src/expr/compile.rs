//! From CEL's syntax tree to a `Term`, refusing whatever could not be evaluated.

use std::sync::Arc;

use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, IdedExpr, LiteralValue, operators as names,
};
use levada_proto::Value;

use super::operators::Operator;
use super::template::{Read, Slots};
use super::{Macro, Term, functions};
use crate::mistake::{Mistake, Span};

const MAX_DEPTH: u16 = 96;
const MAX_BYTES: usize = 64 << 10;

/// Compiles `written`, a whole `${ }`, which stands in the YAML scalar at `span`.
pub(super) fn compile(written: &str, span: Span, slots: &mut Slots) -> Result<Term, Mistake> {
    let mut compiler = Compiler { written: written.into(), span, slots, locals: Vec::new() };
    let code = &written[2..written.len() - 1];
    if code.trim().is_empty() {
        return Err(compiler.mistake("", "this expression is empty"));
    }
    if code.len() > MAX_BYTES {
        let message = format!("an expression may be at most {} KiB long", MAX_BYTES >> 10);
        return Err(compiler.mistake("", &message));
    }
    let parser = cel::parser::Parser::new().max_recursion_depth(MAX_DEPTH);
    let tree = parser.enable_optional_syntax(true).parse(code).map_err(|errors| {
        let (message, column) = errors.errors.first().map_or(("", 0), |error| {
            (error.msg.as_str(), if error.pos.0 == 1 { error.pos.1.max(0) as usize + 1 } else { 0 })
        });
        let message = message.trim_start_matches("Syntax error: ");
        let message = message.split(" expecting {").next().unwrap_or(message);
        let message = message.replace("mismatched input '<EOF>'", "it ends too early");
        Mistake::new(compiler.span.clone(), format!("not a valid expression: {message}"))
            .inside(written, column)
            .help("expressions are CEL, such as `input.n + 1`, `a && !b` or `c ? 'x' : 'y'`")
    })?;
    let term = compiler.term(&tree)?;
    Ok(Term::Written(compiler.written, Box::new(term)))
}

struct Compiler<'a> {
    written: Arc<str>,
    span: Span,
    slots: &'a mut Slots,
    locals: Vec<String>,
}

impl Compiler<'_> {
    fn mistake(&self, word: &str, message: &str) -> Mistake {
        Mistake::new(self.span.clone(), message)
            .inside(&self.written, position(&self.written, word))
    }

    fn boxed(&mut self, tree: &IdedExpr) -> Result<Box<Term>, Mistake> {
        self.term(tree).map(Box::new)
    }

    fn term(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        let term = self.maybe_optional(tree)?;
        if is_optional(&term) {
            return Err(self
                .mistake("", "an optional value must be unwrapped")
                .help("end it with `.orValue(DEFAULT)` or `.hasValue()`"));
        }
        Ok(term)
    }

    fn maybe_optional(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        Ok(match &tree.expr {
            Expr::Literal(literal) => Term::Constant(self.literal(literal)?),
            Expr::Ident(name) => self.name(name),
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
                    _ => Err(self.unsupported()),
                });
                Term::Map(entries.collect::<Result<_, _>>()?)
            }
            Expr::Call(call) => self.call(call)?,
            Expr::Comprehension(expanded) => self.comprehension(expanded)?,
            _ => return Err(self.unsupported()),
        })
    }

    fn unsupported(&self) -> Mistake {
        self.mistake("", "Levada's expressions have no messages and no optional entries")
    }

    fn literal(&self, literal: &LiteralValue) -> Result<Value, Mistake> {
        Ok(match literal {
            LiteralValue::Null => Value::Null,
            LiteralValue::Boolean(flag) => Value::Bool(**flag),
            LiteralValue::Int(number) => Value::Int(**number),
            LiteralValue::UInt(number) => Value::integer((**number).into()).unwrap_or_default(),
            LiteralValue::Double(number) if number.is_finite() => Value::Float(**number),
            LiteralValue::Double(_) => return Err(self.mistake("", "this number is too large")),
            LiteralValue::String(text) => text.inner().into(),
            LiteralValue::Bytes(bytes) => Value::Bytes(bytes.inner().to_vec().into()),
        })
    }

    fn name(&mut self, name: &str) -> Term {
        if let Some(depth) = self.locals.iter().rposition(|local| local == name) {
            return Term::Local(depth);
        }
        Term::Slot(self.slots.slot(name, || Read {
            name: name.to_owned(),
            span: self.span.clone(),
            expression: self.written.clone(),
            characters_in: position(&self.written, name),
        }))
    }

    fn check_run_field(&self, target: &IdedExpr, field: &str) -> Result<(), Mistake> {
        const FIELDS: [&str; 2] = ["id", "scheduled_at"];
        let is_run = matches!(&target.expr, Expr::Ident(name) if name == "run");
        if is_run && !FIELDS.contains(&field) && !self.locals.iter().any(|local| local == "run") {
            let message = format!("`run` has no field `{field}`");
            return Err(self.mistake("run", &message).suggest(field, FIELDS));
        }
        Ok(())
    }

    fn index(&mut self, target: &IdedExpr, key: Term, optional: bool) -> Result<Term, Mistake> {
        let target = self.maybe_optional(target)?;
        // After one `?`, the rest of the path is optional too.
        let optional = optional || is_optional(&target);
        Ok(Term::Index { target: Box::new(target), key: Box::new(key), optional })
    }

    fn call(&mut self, call: &CallExpr) -> Result<Term, Mistake> {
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
            _ => self.function(call)?,
        })
    }

    fn unwrap(&mut self, optional: &IdedExpr, default: Option<&IdedExpr>) -> Result<Term, Mistake> {
        let optional = self.maybe_optional(optional)?;
        if !is_optional(&optional) {
            return Err(self
                .mistake("", "`orValue` and `hasValue` need an optional value")
                .help("mark the key that may be missing, as in `input.?size.orValue(10)`"));
        }
        let default = default.map(|default| self.boxed(default)).transpose()?;
        Ok(Term::Unwrap { optional: Box::new(optional), default })
    }

    fn function(&mut self, call: &CallExpr) -> Result<Term, Mistake> {
        let name = call.func_name.as_str();
        let qualified = match call.target.as_deref().map(|target| &target.expr) {
            Some(Expr::Ident(namespace)) => functions::named(&format!("{namespace}.{name}")),
            _ => None,
        };
        let receiver = call.target.as_deref().filter(|_| qualified.is_none());
        let function = qualified.or_else(|| functions::named(name)).ok_or_else(|| {
            let mistake = self.mistake(name, &format!("expressions have no function `{name}`"));
            match name {
                "len" | "length" => mistake.help("did you mean `size`?"),
                _ => mistake.suggest(name, functions::names()),
            }
        })?;
        let arguments = receiver.into_iter().chain(&call.args).map(|argument| self.term(argument));
        let arguments: Vec<Term> = arguments.collect::<Result<_, _>>()?;
        if !function.arguments.contains(&arguments.len()) {
            let message = format!("wrong number of arguments for `{name}`");
            return Err(self.mistake(name, &message).help(format!("write `{}`", function.usage)));
        }
        Ok(Term::Function(function, arguments))
    }

    /// Recovers the macro from its expansion, which would copy its result for every item.
    fn comprehension(&mut self, expanded: &ComprehensionExpr) -> Result<Term, Mistake> {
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
                let item = appended(&expanded.loop_step).ok_or_else(|| self.unsupported())?;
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

/// The `item` of `result + [item]`.
fn appended(step: &IdedExpr) -> Option<&IdedExpr> {
    match as_call(step)? {
        (names::ADD, [_, IdedExpr { expr: Expr::List(list), .. }]) => list.elements.first(),
        _ => None,
    }
}

/// The character at which `word` first stands alone, preferring a place where it is no field.
fn position(written: &str, word: &str) -> usize {
    let in_word = |c: char| c.is_alphanumeric() || c == '_';
    let alone = written.match_indices(word).map(|found| found.0).filter(|at| {
        !written[..*at].ends_with(in_word) && !written[at + word.len()..].starts_with(in_word)
    });
    let at = alone.min_by_key(|at| written[..*at].ends_with('.')).unwrap_or(0);
    written[..at].chars().count()
}
