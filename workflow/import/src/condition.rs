//! Translates a `switch`'s condition from Python to CEL. It is never run as Python.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail, ensure};
use regex::Regex;

use crate::draft::quoted;

const MAX_TOKENS: usize = 200;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"[A-Za-z_]\w*(?:\.\w+)*|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|'[^'\\]*'|"[^"\\]*"|[<>=!]=|//|\*\*|<<|>>|\S"#;
    Regex::new(pattern).expect("the pattern is valid")
});

enum Term {
    Value(String),
    Boolean(String),
    /// The truth of an `and` or an `or`. It has no value, which in Python is one of the two sides.
    Truth(String),
}

impl Term {
    fn truth(self) -> String {
        match self {
            Self::Value(code) => format!("!({code} in [null, false, 0, '', b'', [], {{}}])"),
            Self::Boolean(code) | Self::Truth(code) => code,
        }
    }

    fn value(self) -> Result<String> {
        match self {
            Self::Value(code) => Ok(code),
            Self::Boolean(code) => Ok(format!("({code})")),
            Self::Truth(_) => bail!(
                "the value of `and` or `or` cannot be translated; use it only as true or false"
            ),
        }
    }
}

/// Translates a condition to CEL. `read` gets the two parts of each `ANYTHING.key`, and returns its
/// CEL.
pub(crate) fn translate(
    python: &str,
    read: &mut dyn FnMut(&str, &str) -> Result<String>,
) -> Result<String> {
    let mut tokens: Vec<&str> = TOKEN.find_iter(python).map(|found| found.as_str()).collect();
    let mut parse = || {
        ensure!(tokens.len() <= MAX_TOKENS, "it has more than {MAX_TOKENS} parts");
        tokens.reverse();
        let mut parser = Parser { tokens: &mut tokens, read };
        let term = parser.logic("or")?;
        parser.tokens.pop().map_or(Ok(term.truth()), |token| Err(refusal(token)))
    };
    parse().map_err(|why| anyhow!("the condition `{python}`: {why}"))
}

fn refusal(token: &str) -> anyhow::Error {
    anyhow!(
        "`{token}` cannot be translated; only comparisons, arithmetic, `and`, `or` and `not` can"
    )
}

struct Parser<'a, 'b> {
    /// The remaining tokens in reverse order, so that the next is last.
    tokens: &'b mut Vec<&'a str>,
    read: &'b mut dyn FnMut(&str, &str) -> Result<String>,
}

impl<'a> Parser<'a, '_> {
    fn take(&mut self, wanted: &[&str]) -> Option<&'a str> {
        self.tokens.pop_if(|token| wanted.contains(token))
    }

    fn logic(&mut self, word: &str) -> Result<Term> {
        let side = |this: &mut Self| if word == "or" { this.logic("and") } else { this.negation() };
        let mut term = side(self)?;
        while self.take(&[word]).is_some() {
            let symbol = if word == "or" { "||" } else { "&&" };
            term = Term::Truth(format!("({} {symbol} {})", term.truth(), side(self)?.truth()));
        }
        Ok(term)
    }

    fn negation(&mut self) -> Result<Term> {
        match self.take(&["not"]) {
            Some(_) => Ok(Term::Boolean(format!("!({})", self.negation()?.truth()))),
            None => self.comparison(),
        }
    }

    fn comparison(&mut self) -> Result<Term> {
        const SYMBOLS: &[&str] = &["<", "<=", ">", ">=", "==", "!=", "is"];
        let first = self.sum()?;
        if self.tokens.last().is_none_or(|token| !SYMBOLS.contains(token)) {
            return Ok(first);
        }
        let (mut left, mut links) = (first.value()?, Vec::new());
        while let Some(mut symbol) = self.take(SYMBOLS) {
            if symbol == "is" {
                symbol = if self.take(&["not"]).is_some() { "!=" } else { "==" };
                self.tokens
                    .last()
                    .filter(|next| ["None", "True", "False"].contains(next))
                    .ok_or(refusal("is"))?;
            }
            let right = self.sum()?.value()?;
            links.push(format!("{} {symbol} {right}", std::mem::replace(&mut left, right.clone())));
        }
        Ok(Term::Boolean(links.join(" && ")))
    }

    fn sum(&mut self) -> Result<Term> {
        let mut term = self.product()?;
        while let Some(symbol) = self.take(&["+", "-"]) {
            term =
                Term::Value(format!("({} {symbol} {})", term.value()?, self.product()?.value()?));
        }
        Ok(term)
    }

    fn product(&mut self) -> Result<Term> {
        let mut term = self.atom()?;
        while let Some(symbol) = self.take(&["*", "/", "//", "%"]) {
            let (a, b) = (term.value()?, self.atom()?.value()?);
            ensure!(a.len() + b.len() < 1 << 14, "it is too long");
            // Python's remainder has the divisor's sign.
            let remainder = format!("(({a} % {b} + {b}) % {b})");
            term = Term::Value(match symbol {
                "*" => format!("({a} * {b})"),
                "/" => format!("(double({a}) / {b})"),
                "//" => format!("(({a} - {remainder}) / {b})"),
                _ => remainder,
            });
        }
        Ok(term)
    }

    fn atom(&mut self) -> Result<Term> {
        let token = self.tokens.pop().ok_or(anyhow!("it ends too soon"))?;
        Ok(match token {
            "(" => {
                let inner = self.logic("or")?;
                match self.tokens.pop() {
                    Some(")") => inner,
                    other => return Err(other.map_or(anyhow!("a `(` is never closed"), refusal)),
                }
            }
            "-" => Term::Value(format!("(-{})", self.atom()?.value()?)),
            "+" => self.atom()?,
            "True" | "default" => Term::Boolean("true".into()),
            "False" => Term::Boolean("false".into()),
            "None" => Term::Value("null".into()),
            _ if token.len() > 1 && token.starts_with(['"', '\'']) => {
                Term::Value(quoted(&token[1..token.len() - 1]))
            }
            _ if let Ok(integer) = token.parse::<u64>() => Term::Value(integer.to_string()),
            _ if token.starts_with(|c: char| c.is_ascii_digit() || c == '.') => {
                Term::Value(format!("{:?}", token.parse::<f64>().map_err(|_| refusal(token))?))
            }
            _ => match token.split_once('.') {
                Some((space, key)) if !key.contains('.') && self.tokens.last() != Some(&"(") => {
                    Term::Value((self.read)(space, key)?)
                }
                _ => return Err(refusal(token)),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use levada_workflow::{OpKind, Workflow};

    use super::*;

    fn holds(python: &str) -> Result<bool> {
        let code = translate(python, &mut |_, key| Ok(format!("input.{key}")))?;
        let yaml = serde_json::json!({"name": "t", "steps": [], "output": crate::draft::expression(&code)});
        let workflow = Workflow::parse(&yaml.to_string(), "t".as_ref())?;
        let Some(OpKind::Finish(formula)) = workflow.graph.ops().last().map(|(_, op)| &op.kind)
        else {
            panic!()
        };
        let input = br#"{"n": -7, "zero": 0.0, "none": null, "empty": [], "text": "no"}"#;
        let value = formula.evaluate(&|_| levada_proto::Value::from_json(input).unwrap());
        Ok(matches!(value.unwrap(), levada_proto::Value::Bool(true)))
    }

    #[test]
    fn conditions_mean_what_they_do_in_python() {
        let truths = [
            "default",
            "X.n",
            "X.text",
            "not X.zero",
            "not X.none and not X.empty",
            "X.n / 2 == -3.5",
            "X.n // 2 == -4",
            "X.n % 3 == 2",
            "-8 < X.n <= -7.",
            "X.none is None",
            "X.n is not None",
            "X.text == 'no' or X.zero",
            "1 + 2 * 3 == 7",
            "not X.n == 7",
            "(X.n < 0) == True",
            "True or False and False",
            "X.n < .5e1",
        ];
        for python in truths {
            assert!(holds(python).unwrap(), "{python}");
            assert!(!holds(&format!("not ({python})")).unwrap(), "{python}");
        }
    }

    #[test]
    fn the_rest_is_refused_by_name() {
        let cases = [
            ("len(X.a) > 1", "`len`"),
            ("os.system('x')", "`os.system`"),
            ("X.a[0]", "`[`"),
            ("X.a ** 2", "`**`"),
            ("X.a in X.b", "`in`"),
            ("(X.a or 1) > 0", "`and` or `or`"),
            ("X.a <", "too soon"),
            ("X.a.b", "`X.a.b`"),
        ];
        for (python, named) in cases {
            assert!(holds(python).unwrap_err().to_string().contains(named), "{python}");
        }
    }
}
