//! A workflow's functions and their settings.

use std::time::Duration;

use indexmap::IndexMap;

use crate::mistake::{Mistake, Span};
use crate::units;
use crate::yaml::{Entry, Fields, Kind, Node};

const KEYS: &[&str] = &[
    "handler",
    "image",
    "memory",
    "cpu",
    "timeout",
    "start_timeout",
    "grace",
    "retry",
    "min_instances",
    "max_instances",
    "env",
];
const PLANNED_KEYS: &[&str] = &["command", "protocol", "rate", "secrets", "avoid"];

#[derive(Debug)]
pub struct Function {
    pub name: String,
    /// `module.function`
    pub handler: String,
    pub image: Option<String>,
    pub memory_bytes: u64,
    pub cpu: f64,
    pub timeout: Duration,
    pub start_timeout: Duration,
    pub grace: Duration,
    pub retry: Retry,
    pub min_instances: u32,
    pub max_instances: Option<u32>,
    pub env: Vec<(String, String)>,
    pub(crate) handler_span: Span,
}

#[derive(Clone, Debug)]
pub struct Retry {
    pub attempts: u32,
    pub backoff: Duration,
    pub max_backoff: Duration,
    /// Kinds of failure and exception classes. None stands for all.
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
        let fields =
            node.fields("`retry`", &["attempts", "backoff", "max_backoff", "errors"], &[])?;
        let attempts = fields.require("attempts", "say how many in all, such as `attempts: 3`")?;
        let mut retry = Self { attempts: attempts.count("`attempts`", 1)?, ..Self::default() };
        if let Some(node) = fields.get("backoff") {
            retry.backoff = units::duration(node, "`backoff`")?;
        }
        if let Some(node) = fields.get("max_backoff") {
            retry.max_backoff = units::duration(node, "`max_backoff`")?;
        }
        if let Some(node) = fields.get("errors") {
            let names = node.one_or_more().iter().map(error_name);
            retry.errors = Some(names.collect::<Result<_, _>>()?);
        }
        Ok(retry)
    }
}

fn error_name(node: &Node) -> Result<String, Mistake> {
    let name = node.text("each of `errors`")?;
    match name.rsplit_once('.') {
        None => Ok(name.to_owned()),
        Some((_, class)) => Err(node
            .mistake("an exception goes by its bare class name")
            .help(format!("write `{class}`"))),
    }
}

pub(crate) fn read_all(
    functions: Option<&Node>,
    defaults: Option<&Node>,
) -> Result<Vec<Function>, Mistake> {
    let defaults =
        defaults.map(|node| node.fields("`defaults`", KEYS, PLANNED_KEYS)).transpose()?;
    let entries = functions.map_or(Ok(&[][..]), |node| node.entries("`functions`"))?;
    entries.iter().map(|entry| read(entry, defaults)).collect()
}

fn read(entry: &Entry, defaults: Option<Fields>) -> Result<Function, Mistake> {
    let name = &entry.key;
    crate::names::check_label(name, "a function's name", entry.key_span.clone())?;
    let what = format!("function `{name}`");
    let handler_help =
        format!("name the Python function, such as `{name}: {{handler: main.{name}}}`");
    if !matches!(entry.value.kind, Kind::Map(_)) {
        return Err(entry.value.expected(&what, "a map of settings").help(handler_help));
    }
    let own = entry.value.fields(&what, KEYS, PLANNED_KEYS)?;
    let setting = |key| own.get(key).or_else(|| defaults?.get(key));
    let timeout = |key| {
        setting(key)
            .map_or(Ok(Duration::from_secs(300)), |n| units::timeout(n, &format!("`{key}`")))
    };

    let handler = setting("handler").ok_or_else(|| {
        Mistake::new(entry.key_span.clone(), format!("{what} has no `handler`")).help(handler_help)
    })?;
    let max_instances =
        setting("max_instances").map(|n| n.count("`max_instances`", 1)).transpose()?;
    let min_instances = match setting("min_instances") {
        None => 0,
        Some(node) => match node.count("`min_instances`", 0)? {
            least if max_instances.is_none_or(|most| least <= most) => least,
            _ => return Err(node.mistake("`min_instances` is above `max_instances`")),
        },
    };
    let mut env = IndexMap::new();
    for node in [defaults.and_then(|d| d.get("env")), own.get("env")].into_iter().flatten() {
        for variable in node.entries("`env`")? {
            env.insert(variable.key.clone(), env_value(variable)?);
        }
    }
    Ok(Function {
        name: name.clone(),
        handler: handler_path(handler)?,
        image: setting("image").map(|n| n.text("`image`").map(str::to_owned)).transpose()?,
        memory_bytes: setting("memory")
            .map_or(Ok(256 << 20), |n| units::size_bytes(n, "`memory`"))?,
        cpu: setting("cpu").map_or(Ok(1.0), cores)?,
        timeout: timeout("timeout")?,
        start_timeout: timeout("start_timeout")?,
        grace: setting("grace")
            .map_or(Ok(Duration::from_secs(1)), |n| units::duration(n, "`grace`"))?,
        retry: setting("retry").map_or(Ok(Retry::default()), Retry::read)?,
        min_instances,
        max_instances,
        env: env.into_iter().collect(),
        handler_span: handler.span.clone(),
    })
}

fn handler_path(node: &Node) -> Result<String, Mistake> {
    let path = node.text("`handler`")?;
    let is_name = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
    };
    if !path.contains('.') || !path.split('.').all(is_name) || path.ends_with(".py") {
        return Err(node
            .mistake(format!("`{path}` is not of the form `module.function`"))
            .help("for `def count` in words.py, write `words.count`"));
    }
    Ok(path.to_owned())
}

fn cores(node: &Node) -> Result<f64, Mistake> {
    let cores = match node.kind {
        Kind::Integer(cores) => cores as f64,
        Kind::Float(cores) => cores,
        _ => return Err(node.expected("`cpu`", "a number of cores, such as 2 or 0.5")),
    };
    if !(0.01..=1024.0).contains(&cores) {
        return Err(node.mistake("`cpu` must be from 0.01 to 1024 cores"));
    }
    Ok(cores)
}

fn env_value(variable: &Entry) -> Result<String, Mistake> {
    if variable.key.is_empty() || variable.key.contains(['=', '\0']) {
        let message = "a variable's name cannot be empty, or hold `=` or a zero byte";
        return Err(Mistake::new(variable.key_span.clone(), message));
    }
    let node = &variable.value;
    match &node.kind {
        Kind::Text(text) if text.contains('\0') => {
            Err(node.mistake("a variable cannot hold a zero byte"))
        }
        Kind::Text(text) => Ok(text.clone()),
        // As written: a version such as 3.10 must not become 3.1.
        Kind::Bool(_) | Kind::Integer(_) | Kind::Float(_) => Ok(node.written.clone()),
        _ => Err(node.expected("a variable's value", "text or a number")),
    }
}
