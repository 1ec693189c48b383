//! Compiles the macros, which bind variables.

use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, IdedExpr, operators as names};

use super::{Compiler, as_call, namespace};
use crate::expr::{Collection, Macro, MacroKind, Term};
use crate::mistake::Mistake;

impl Compiler<'_> {
    /// Compiles with more variables in sight.
    pub(super) fn binding<T>(
        &mut self,
        variables: &[&IdedExpr],
        compile: impl FnOnce(&mut Self) -> Result<T, Mistake>,
    ) -> Result<T, Mistake> {
        let outer = self.locals.len();
        for variable in variables {
            match &variable.expr {
                Expr::Ident(name) if self.locals[outer..].contains(name) => {
                    return Err(self.mistake(variable, "the two variables need different names"));
                }
                Expr::Ident(name) => self.locals.push(name.clone()),
                _ => return Err(self.mistake(variable, "this must be a variable's name")),
            }
        }
        let compiled = compile(self);
        self.locals.truncate(outer);
        compiled
    }

    /// Compiles a macro that the parser leaves as a call. Returns `None` if the call is no macro.
    pub(super) fn macro_call(&mut self, call: &CallExpr) -> Result<Option<Term>, Mistake> {
        let Some(target) = call.target.as_deref() else { return Ok(None) };
        let name = call.func_name.as_str();
        let collection = match name {
            "transformList" => Some(Collection::List),
            "transformMap" => Some(Collection::Map),
            "transformMapEntry" => Some(Collection::Entries),
            _ => None,
        };
        let (variables, keep, body) = match (name, call.args.as_slice()) {
            ("bind", [variable, value, result]) if namespace(call) == Some("cel") => {
                let value = self.term(value)?;
                let result = self.binding(&[variable], |this| this.term(result))?;
                return Ok(Some(Term::Bind([value, result].into())));
            }
            ("sortBy", [item, key]) => (vec![item], None, key),
            ("all" | "exists" | "exists_one" | "existsOne", [key, item, test]) => {
                (vec![key, item], None, test)
            }
            (_, [key, item, result]) if collection.is_some() => (vec![key, item], None, result),
            (_, [key, item, keep, result]) if collection.is_some() => {
                (vec![key, item], Some(keep), result)
            }
            _ => return Ok(None),
        };
        let range = self.term(target)?;
        let (keep, body) = self.binding(&variables, |this| {
            Ok((keep.map(|keep| this.term(keep)).transpose()?, this.term(body)?))
        })?;
        let kind = match (name, collection) {
            (_, Some(into)) => MacroKind::Collect { keep, item: body, into },
            ("sortBy", _) => MacroKind::SortBy(body),
            ("all" | "exists", _) => MacroKind::Quantify(name == "exists", body),
            _ => MacroKind::ExistsOne(body),
        };
        let has_two_variables = variables.len() == 2;
        Ok(Some(Term::Macro(Box::new(Macro { range, has_two_variables, kind }))))
    }

    /// Recovers a macro from the parser's expansion, which would copy its result for every item.
    /// `compile_item` compiles what `map` or `filter` collects.
    pub(super) fn comprehension(
        &mut self,
        tree: &IdedExpr,
        expanded: &ComprehensionExpr,
        compile_item: fn(&mut Self, &IdedExpr) -> Result<Term, Mistake>,
    ) -> Result<Term, Mistake> {
        let range = self.term(&expanded.iter_range)?;
        let collect = |keep, item| MacroKind::Collect { keep, item, into: Collection::List };
        self.locals.push(expanded.iter_var.clone());
        let kind = match as_call(&expanded.loop_step) {
            Some((names::LOGICAL_OR, [_, test])) => MacroKind::Quantify(true, self.term(test)?),
            Some((names::LOGICAL_AND, [_, test])) => MacroKind::Quantify(false, self.term(test)?),
            Some((names::CONDITIONAL, [test, step, _])) => match appended(step) {
                Some(item) => collect(Some(self.term(test)?), compile_item(self, item)?),
                None => MacroKind::ExistsOne(self.term(test)?),
            },
            _ => {
                let item = appended(&expanded.loop_step).ok_or_else(|| self.unsupported(tree))?;
                collect(None, compile_item(self, item)?)
            }
        };
        self.locals.pop();
        Ok(Term::Macro(Box::new(Macro { range, has_two_variables: false, kind })))
    }
}

/// Returns the `item` of `result + [item]`.
fn appended(step: &IdedExpr) -> Option<&IdedExpr> {
    match as_call(step)? {
        (names::ADD, [_, IdedExpr { expr: Expr::List(list), .. }]) => list.elements.first(),
        _ => None,
    }
}
