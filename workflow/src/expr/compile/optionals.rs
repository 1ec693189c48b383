//! Compiles the functions that make or unwrap optionals.

use cel::common::ast::{CallExpr, Expr, IdedExpr};

use super::{Compiler, is_optional, namespace};
use crate::expr::{Optional, Term, Unwrap};
use crate::mistake::Mistake;

impl Compiler<'_> {
    /// Compiles a term that must be an optional.
    pub(super) fn optional(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        let term = self.maybe_optional(tree)?;
        if !is_optional(&term) {
            return Err(self
                .mistake(tree, "this must be an optional value")
                .help("mark the key that may be missing, as in `input.?size.orValue(10)`"));
        }
        Ok(term)
    }

    /// Returns `None` if the call is none of these functions.
    pub(super) fn optional_call(&mut self, call: &CallExpr) -> Result<Option<Term>, Mistake> {
        let Some(target) = call.target.as_deref() else { return Ok(None) };
        let is_qualified = namespace(call) == Some("optional");
        let optional = match (call.func_name.as_str(), call.args.as_slice()) {
            ("none", []) if is_qualified => Optional::None,
            ("of", [value]) if is_qualified => Optional::Of(self.term(value)?),
            ("ofNonZeroValue", [value]) if is_qualified => Optional::NonZero(self.term(value)?),
            ("first", []) => Optional::First(self.term(target)?),
            ("last", []) => Optional::Last(self.term(target)?),
            ("or", [other]) => Optional::Or(self.optional(target)?, self.optional(other)?),
            ("optMap", [variable, result]) => Optional::Map(
                self.optional(target)?,
                self.binding(&[variable], |this| this.term(result))?,
            ),
            ("optFlatMap", [variable, result]) => Optional::Map(
                self.optional(target)?,
                self.binding(&[variable], |this| this.optional(result))?,
            ),
            ("unwrap", [list]) if is_qualified => return self.list_of_optionals(list).map(Some),
            ("unwrapOpt", []) => return self.list_of_optionals(target).map(Some),
            (name, arguments) => return self.unwrap(name, target, arguments),
        };
        Ok(Some(Term::Optional(Box::new(optional))))
    }

    fn unwrap(
        &mut self,
        name: &str,
        target: &IdedExpr,
        arguments: &[IdedExpr],
    ) -> Result<Option<Term>, Mistake> {
        let (optional, how) = match (name, arguments) {
            ("value", []) => (self.optional(target)?, Unwrap::Value),
            ("hasValue", []) => (self.optional(target)?, Unwrap::HasValue),
            ("orValue", [default]) => {
                (self.optional(target)?, Unwrap::OrValue(self.boxed(default)?))
            }
            _ => return Ok(None),
        };
        Ok(Some(Term::Unwrap(Box::new(optional), how)))
    }

    /// Compiles a list of optionals, written out or made by `map`, to the list of their values.
    fn list_of_optionals(&mut self, tree: &IdedExpr) -> Result<Term, Mistake> {
        self.deeper(tree, |this| match &tree.expr {
            Expr::List(list) => {
                let items = list.elements.iter().map(|item| this.optional(item));
                Ok(Term::List(items.collect::<Result<_, _>>()?))
            }
            Expr::Comprehension(expanded) if matches!(expanded.accu_init.expr, Expr::List(_)) => {
                this.comprehension(tree, expanded, Self::optional)
            }
            _ => Err(this
                .mistake(tree, "this must be a list of optional values")
                .help("write `[a.?key, b.?key]` or `list.map(x, x.?key)`")),
        })
    }
}
