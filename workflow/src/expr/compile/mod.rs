//! From CEL's syntax tree to a `Term`, refusing whatever could not be evaluated.

mod macros;
mod optionals;

use std::ops::Range;
use std::sync::Arc;

use cel::common::ast::{
    CallExpr, EntryExpr, Expr, IdedExpr, ListExpr, LiteralValue, MapExpr, operators as names,
};
use levada_proto::Value;

use super::operators::Operator;
use super::parse::{self, Parsed};
use super::template::{Read, Slots};
use super::{Optional, Term, Unwrap, functions};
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
    ("existsOne", "list.existsOne(x, test)"),
    ("sortBy", "list.sortBy(x, key)"),
    ("transformList", "list.transformList(index, x, result)"),
    ("transformMap", "map.transformMap(key, x, result)"),
    ("transformMapEntry", "map.transformMapEntry(key, x, {key: result})"),
    ("cel.bind", "cel.bind(x, value, result)"),
    ("dyn", "dyn(value)"),
    ("orValue", "map.?key.orValue(default)"),
    ("hasValue", "map.?key.hasValue()"),
    ("value", "map.?key.value()"),
    ("or", "map.?key.or(map.?other)"),
    ("optMap", "map.?key.optMap(x, result)"),
    ("optFlatMap", "map.?key.optFlatMap(x, x.?key)"),
    ("first", "list.first()"),
    ("last", "list.last()"),
    ("unwrapOpt", "list.map(x, x.?key).unwrapOpt()"),
    ("optional.unwrap", "optional.unwrap(list.map(x, x.?key))"),
    ("optional.of", "optional.of(value)"),
    ("optional.ofNonZeroValue", "optional.ofNonZeroValue(value)"),
    ("optional.none", "optional.none()"),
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
        self.not_optional(tree, term)
    }

    fn not_optional(&self, tree: &IdedExpr, term: Term) -> Result<Term, Mistake> {
        if is_optional(&term) {
            return Err(self
                .mistake(tree, "an optional value must be unwrapped")
                .help("end it with `.orValue(DEFAULT)` or `.hasValue()`"));
        }
        Ok(term)
    }

    fn maybe_optional(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        self.deeper(tree, |this| this.translate(tree))
    }

    /// Compiles one level deeper. The parser counts brackets and chains apart, but evaluation
    /// recurses through both.
    fn deeper(
        &mut self,
        tree: &IdedExpr,
        compile: impl FnOnce(&mut Self) -> Result<Term, Mistake>,
    ) -> Result<Term, Mistake> {
        if self.depth > parse::MAX_DEPTH {
            return Err(parse::too_deep(|message| self.mistake(tree, message)));
        }
        self.depth += 1;
        let term = compile(self);
        self.depth -= 1;
        term
    }

    fn translate(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        Ok(match &tree.expr {
            Expr::Literal(literal) => Term::Constant(self.literal(tree, literal)?),
            Expr::Ident(name) => self.name(tree, name),
            Expr::Select(select) if select.test => self.has(&select.operand, &select.field)?,
            Expr::Select(select) => {
                self.check_run_field(&select.operand, &select.field)?;
                self.index(&select.operand, Term::Constant(select.field.as_str().into()), false)?
            }
            Expr::List(list) => self.list(list)?,
            Expr::Map(map) => self.map(tree, map)?,
            Expr::Call(call) => self.call(tree, call)?,
            Expr::Comprehension(expanded) => self.comprehension(tree, expanded, Self::term)?,
            _ => return Err(self.unsupported(tree)),
        })
    }

    fn unsupported(&self, tree: &IdedExpr) -> Mistake {
        self.mistake(tree, "expressions have no messages")
            .help("write a map as `{'key': value}` and a list as `[a, b]`")
    }

    /// Compiles an item or a map's value, which is an optional if a `?` marks it.
    fn member(&mut self, tree: &IdedExpr, is_marked: bool) -> Result<Term, Mistake> {
        if is_marked { self.optional(tree) } else { self.term(tree) }
    }

    fn list(&mut self, list: &ListExpr) -> Result<Term, Mistake> {
        let items = list.elements.iter().enumerate().map(|(position, item)| {
            self.member(item, list.optional_indices.binary_search(&position).is_ok())
        });
        Ok(Term::List(items.collect::<Result<_, _>>()?))
    }

    fn map(&mut self, tree: &IdedExpr, map: &MapExpr) -> Result<Term, Mistake> {
        let entries = map.entries.iter().map(|entry| match &entry.expr {
            EntryExpr::MapEntry(entry) => {
                Ok((self.term(&entry.key)?, self.member(&entry.value, entry.optional)?))
            }
            EntryExpr::StructField(_) => Err(self.unsupported(tree)),
        });
        Ok(Term::Map(entries.collect::<Result<_, _>>()?))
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

    fn index(&mut self, target: &IdedExpr, key: Term, is_marked: bool) -> Result<Term, Mistake> {
        let target = self.maybe_optional(target)?;
        // After one `?`, the rest of the path is optional too.
        Ok(if is_marked || is_optional(&target) {
            Term::Optional(Box::new(Optional::Index { target, key }))
        } else {
            Term::Index([target, key].into())
        })
    }

    fn has(&mut self, target: &IdedExpr, field: &str) -> Result<Term, Mistake> {
        let target = self.maybe_optional(target)?;
        if !is_optional(&target) {
            return Ok(Term::Has(Box::new(target), field.into()));
        }
        let index = Optional::Index { target, key: Term::Constant(field.into()) };
        Ok(Term::Unwrap(Box::new(Term::Optional(Box::new(index))), Unwrap::HasValue))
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
            (names::CONDITIONAL, None, [test, yes, no]) => self.conditional(test, yes, no)?,
            // Types are checked only as it runs, so there is no check for `dyn` to turn off.
            ("dyn", None, [value]) => self.maybe_optional(value)?,
            (_, None, [left, right]) if let Some(operator) = Operator::named(name) => {
                self.operator(operator, left, right)?
            }
            _ if let Some(term) = self.optional_call(call)? => term,
            _ if let Some(term) = self.macro_call(call)? => term,
            _ => self.function(tree, call)?,
        })
    }

    fn conditional(
        &mut self,
        test: &IdedExpr,
        yes: &IdedExpr,
        no: &IdedExpr,
    ) -> Result<Term, Mistake> {
        let (test, a, b) = (self.term(test)?, self.maybe_optional(yes)?, self.maybe_optional(no)?);
        if is_optional(&a) && is_optional(&b) {
            return Ok(Term::Optional(Box::new(Optional::Conditional([test, a, b]))));
        }
        Ok(Term::Conditional([test, self.not_optional(yes, a)?, self.not_optional(no, b)?].into()))
    }

    fn operator(
        &mut self,
        operator: Operator,
        left: &IdedExpr,
        right: &IdedExpr,
    ) -> Result<Term, Mistake> {
        let (a, b) = (self.beside(left, right)?, self.beside(right, left)?);
        let is_equality = matches!(operator, Operator::Equal | Operator::NotEqual);
        let sides = if is_equality && is_optional(&a) && is_optional(&b) {
            // Two optionals compare as lists of one item or none do.
            [a, b].map(|side| Term::List(vec![side]))
        } else {
            [self.not_optional(left, a)?, self.not_optional(right, b)?]
        };
        Ok(Term::Operator(operator, sides.into()))
    }

    /// Compiles one side of an operator. A name such as `list` means a type if the other side is a
    /// call of `type`. Anywhere else it may be a step's id.
    fn beside(&mut self, side: &IdedExpr, other: &IdedExpr) -> Result<Term, Mistake> {
        match as_call(other) {
            Some(("type", _)) if let Some(types) = self.types(side) => Ok(types),
            _ => self.maybe_optional(side),
        }
    }

    /// Compiles a type's name, or a list of such names.
    fn types(&self, tree: &IdedExpr) -> Option<Term> {
        let one = |tree: &IdedExpr| {
            let name = dotted_name(tree).filter(|name| !self.locals.contains(name))?;
            let (_, value) = functions::TYPE_NAMES.iter().find(|entry| entry.0 == name)?;
            Some(Term::Constant((*value).into()))
        };
        match &tree.expr {
            Expr::List(list) => {
                list.elements.iter().map(one).collect::<Option<_>>().map(Term::List)
            }
            _ => one(tree),
        }
    }

    fn function(&mut self, tree: &IdedExpr, call: &CallExpr) -> Result<Term, Mistake> {
        let name = call.func_name.as_str();
        let method = functions::named(name);
        // `sets.contains('a')` is a method of the step `sets`, since it has one argument.
        let qualified = namespace(call)
            .and_then(|namespace| functions::named(&format!("{namespace}.{name}")))
            .filter(|function| method.is_none() || function.arguments.contains(&call.args.len()));
        let receiver = call.target.as_deref().filter(|_| qualified.is_none());
        let function = qualified.or(method).ok_or_else(|| self.unknown_function(tree, call))?;
        let arguments = receiver.into_iter().chain(&call.args).map(|argument| self.term(argument));
        let arguments: Vec<Term> = arguments.collect::<Result<_, _>>()?;
        if !function.arguments.contains(&arguments.len()) {
            let message = format!("wrong number of arguments for `{name}`");
            return Err(self.mistake(tree, &message).help(format!("write `{}`", function.usage)));
        }
        if let Some(Term::Constant(Value::Text(text))) = arguments.last() {
            function.check_literal(text, arguments.len()).map_err(|error| {
                let mistake = self.mistake(call.args.last().unwrap_or(tree), &error.0);
                match name {
                    "matches" => mistake
                        .help("a pattern has RE2's syntax, with no look-around or backreferences"),
                    _ => mistake,
                }
            })?;
        }
        Ok(Term::Function(function, arguments))
    }

    fn unknown_function(&self, tree: &IdedExpr, call: &CallExpr) -> Mistake {
        let name = call.func_name.as_str();
        let has_name = |known: &&str| known.rsplit('.').next() == Some(name);
        let mistake = self.mistake(tree, &format!("expressions have no function `{name}`"));
        match name {
            "len" | "length" => mistake.help("did you mean `size`?"),
            "now" => mistake.help(
                "an expression always gives the same value; use `run.scheduled_at`, or have a function return the time",
            ),
            _ if let Some((_, usage)) = MACROS.iter().find(|entry| has_name(&entry.0)) => self
                .mistake(tree, &format!("wrong arguments for `{name}`"))
                .help(format!("write `{usage}`")),
            _ if let Some(known) = functions::names().find(has_name) => {
                mistake.help(format!("did you mean `{known}`?"))
            }
            _ => mistake
                .help("do this work in one of the workflow's functions")
                .suggest(name, functions::names().chain(MACROS.iter().map(|entry| entry.0))),
        }
    }
}

fn is_optional(term: &Term) -> bool {
    matches!(term, Term::Optional(_))
}

fn as_call(tree: &IdedExpr) -> Option<(&str, &[IdedExpr])> {
    match &tree.expr {
        Expr::Call(call) => Some((&call.func_name, &call.args)),
        _ => None,
    }
}

/// Returns the `a` of `a.f()`, if it is a plain name.
fn namespace(call: &CallExpr) -> Option<&str> {
    if let Expr::Ident(name) = &call.target.as_ref()?.expr { Some(name) } else { None }
}

/// Returns `a.b.c` as text, if the tree is no more than that.
fn dotted_name(tree: &IdedExpr) -> Option<String> {
    match &tree.expr {
        Expr::Ident(name) => Some(name.clone()),
        Expr::Select(select) if !select.test => {
            Some(format!("{}.{}", dotted_name(&select.operand)?, select.field))
        }
        _ => None,
    }
}
