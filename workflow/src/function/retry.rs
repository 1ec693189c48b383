//! The setting `retry`.

use std::time::Duration;

use crate::mistake::Mistake;
use crate::yaml::{Kind, Node};
use crate::{keys, units};

const RETRIED_KINDS: [&str; 4] = ["exception", "timeout", "out_of_memory", "crashed"];
const MAX_RETRY_ERRORS: usize = 32;

#[derive(Clone, Debug)]
pub struct Retry {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// The kinds of failure and the exception classes that are retried. None stands for all.
    pub errors: Option<Vec<String>>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            attempts: 1,
            backoff: Duration::from_millis(100),
            max_backoff: Duration::from_secs(60),
            errors: None,
        }
    }
}

impl Retry {
    pub(crate) fn read(node: &Node) -> Result<Self, Mistake> {
        if let Kind::Integer(attempts) = node.kind {
            let help = format!("write `retry: {{attempts: {attempts}}}`");
            return Err(node.expected("`retry`", "a map").help(help));
        }
        let fields = node.fields("`retry`", keys::RETRY)?;
        let attempts = fields.require("attempts", "say how many in all, such as `attempts: 3`")?;
        let mut retry = Self { attempts: attempts.count("`attempts`", 1)?, ..Self::default() };
        if let Some(node) = fields.get("backoff") {
            retry.backoff = units::duration(node, "`backoff`")?;
        }
        if let Some(node) = fields.get("max_backoff") {
            retry.max_backoff = units::duration(node, "`max_backoff`")?;
        }
        if let Some(node) = fields.get("errors") {
            if node.one_or_more().len() > MAX_RETRY_ERRORS {
                return Err(node
                    .mistake(format!("`errors` may list at most {MAX_RETRY_ERRORS} names"))
                    .help("name a base class, or leave `errors` out to retry them all"));
            }
            let names = node.one_or_more().iter().map(error_name);
            retry.errors = Some(names.collect::<Result<_, _>>()?);
        }
        Ok(retry)
    }
}

fn error_name(node: &Node) -> Result<String, Mistake> {
    let name = node.short_text("each of `errors`")?;
    match name.rsplit_once('.') {
        None => {
            let is_near =
                |kind: &&str| *kind != name && strsim::damerau_levenshtein(kind, name) <= 2;
            // Classes have capitals, and one may well be called `Timeout`.
            match RETRIED_KINDS.into_iter().find(is_near).filter(|_| name == name.to_lowercase()) {
                Some(kind) => Err(node
                    .mistake(format!("no kind of failure is called `{name}`"))
                    .suggest(name, [kind])),
                None => Ok(name.to_owned()),
            }
        }
        Some((_, class)) => Err(node
            .mistake("an exception goes by its bare class name")
            .help(format!("write `{class}`"))),
    }
}
