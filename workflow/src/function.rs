//! A workflow's functions and their settings.

use std::collections::BTreeSet;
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
    "avoid",
];
const PLANNED_KEYS: &[&str] = &["command", "protocol", "rate", "secrets"];

const RETRIED_KINDS: [&str; 4] = ["exception", "timeout", "out_of_memory", "crashed"];

// Settings are copied from `defaults` to each function, and from there to each call.
const MAX_FUNCTIONS: usize = 1000;
const MAX_ENV_BYTES: usize = 120 << 10;
const MAX_VARIABLES: usize = 1000;
const MAX_RETRY_ERRORS: usize = 32;

#[derive(Clone, Debug)]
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
    /// The functions that must not share its node, whichever of the two said so. Sorted.
    pub avoid: Vec<usize>,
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

pub(crate) fn read_all(
    functions: Option<&Node>,
    defaults: Option<&Node>,
) -> Result<Vec<Function>, Mistake> {
    let defaults =
        defaults.map(|node| node.fields("`defaults`", KEYS, PLANNED_KEYS)).transpose()?;
    let entries = functions.map_or(Ok(&[][..]), |node| node.entries("`functions`"))?;
    if let Some(extra) = entries.get(MAX_FUNCTIONS) {
        let message = format!("a workflow may have at most {MAX_FUNCTIONS} functions");
        return Err(Mistake::new(extra.key_span.clone(), message)
            .help("let one function serve several steps, each with its own `id`"));
    }
    let mut base = Function::standard();
    defaults.map(|fields| base.apply(fields, entries)).transpose()?;
    let functions = entries.iter().map(|entry| read(entry, &base, entries));
    let mut functions: Vec<Function> = functions.collect::<Result<_, _>>()?;
    for index in 0..functions.len() {
        for other in functions[index].avoid.clone() {
            functions[other].avoid.push(index);
        }
    }
    for (index, Function { avoid, .. }) in functions.iter_mut().enumerate() {
        // `defaults` may have it avoid itself.
        avoid.retain(|other| *other != index);
        avoid.sort_unstable();
        avoid.dedup();
    }
    Ok(functions)
}

fn avoided(node: &Node, own_name: &str, all: &[Entry]) -> Result<Vec<usize>, Mistake> {
    let index = |node: &Node| match node.short_text("each of `avoid`")? {
        name if name == own_name => {
            Err(node.mistake("a function cannot avoid itself").help("write `max_instances: 1`"))
        }
        name => all.iter().position(|entry| entry.key == name).ok_or_else(|| {
            let known = all.iter().map(|entry| entry.key.as_str());
            node.mistake(format!("unknown function `{name}`")).suggest(name, known)
        }),
    };
    let indexes = node.one_or_more().iter().map(index);
    indexes.collect::<Result<BTreeSet<_>, _>>().map(Vec::from_iter)
}

fn read(entry: &Entry, defaults: &Function, all: &[Entry]) -> Result<Function, Mistake> {
    let name = &entry.key;
    crate::names::check_label(name, "a function's name", entry.key_span.clone())?;
    let what = format!("function `{name}`");
    let handler_help =
        format!("name the Python function, such as `{name}: {{handler: main.{name}}}`");
    if !matches!(entry.value.kind, Kind::Map(_)) {
        return Err(entry.value.expected(&what, "a map of settings").help(handler_help));
    }
    let mut function = Function { name: name.clone(), ..defaults.clone() };
    function.apply(entry.value.fields(&what, KEYS, PLANNED_KEYS)?, all)?;
    if function.handler.is_empty() {
        let message = format!("{what} has no `handler`");
        return Err(Mistake::new(entry.key_span.clone(), message).help(handler_help));
    }
    Ok(function)
}

impl Function {
    /// What neither the function nor `defaults` sets.
    fn standard() -> Self {
        Self {
            name: String::new(),
            handler: String::new(),
            image: None,
            memory_bytes: 256 << 20,
            cpu: 1.0,
            timeout: Duration::from_secs(300),
            start_timeout: Duration::from_secs(300),
            grace: Duration::from_secs(1),
            retry: Retry::default(),
            min_instances: 0,
            max_instances: None,
            env: Vec::new(),
            avoid: Vec::new(),
            handler_span: 0..0,
        }
    }

    fn apply(&mut self, settings: Fields, all: &[Entry]) -> Result<(), Mistake> {
        for Entry { key, value: node, .. } in settings.entries {
            let what = &format!("`{key}`");
            match key.as_str() {
                "handler" => {
                    self.handler = handler_path(node)?;
                    self.handler_span = node.span.clone();
                }
                "image" => self.image = Some(node.short_text(what)?.to_owned()),
                "memory" => self.memory_bytes = units::size_bytes(node, what)?,
                "cpu" => self.cpu = cores(node)?,
                "timeout" => self.timeout = units::timeout(node, what)?,
                "start_timeout" => self.start_timeout = units::timeout(node, what)?,
                "grace" => self.grace = units::duration(node, what)?,
                "retry" => self.retry = Retry::read(node)?,
                "min_instances" => self.min_instances = node.count(what, 0)?,
                "max_instances" => self.max_instances = Some(node.count(what, 1)?),
                "env" => self.env = merge_env(std::mem::take(&mut self.env), node)?,
                "avoid" => self.avoid = avoided(node, &self.name, all)?,
                _ => unreachable!("`settings` holds only `KEYS`"),
            }
        }
        if let Some(most) = self.max_instances.filter(|most| *most < self.min_instances) {
            let node = settings.get("min_instances").or(settings.get("max_instances"));
            let message =
                format!("`min_instances` is {}, above `max_instances`, {most}", self.min_instances);
            return Err(node.unwrap_or(settings.node).mistake(message));
        }
        Ok(())
    }
}

fn handler_path(node: &Node) -> Result<String, Mistake> {
    let path = node.short_text("`handler`")?;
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

fn merge_env(env: Vec<(String, String)>, node: &Node) -> Result<Vec<(String, String)>, Mistake> {
    let mut env = IndexMap::<_, _>::from_iter(env);
    for variable in node.entries("`env`")? {
        env.insert(variable.key.clone(), env_value(variable)?);
    }
    let bytes: usize = env.iter().map(|(name, value)| name.len() + value.len()).sum();
    if bytes > MAX_ENV_BYTES || env.len() > MAX_VARIABLES {
        let kib = MAX_ENV_BYTES >> 10;
        return Err(node
            .mistake(format!("`env` may hold at most {MAX_VARIABLES} variables and {kib} KiB"))
            .help("keep large settings in a file in the workflow's folder"));
    }
    Ok(env.into_iter().collect())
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
