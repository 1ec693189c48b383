//! A workflow's functions and their settings.

mod needs;
mod retry;
mod surroundings;

use std::collections::BTreeSet;
use std::time::Duration;

use levada_proto::Needs;
pub use needs::{PlacedVolume, check_offered_name};
pub use retry::Retry;
pub(crate) use surroundings::MAX_ENV_BYTES;
pub use surroundings::{PlacedFile, can_place_at};

use crate::mistake::{Mistake, Span};
use crate::yaml::{Entry, Fields, Kind, Node};
use crate::{keys, units};

const MAX_FUNCTIONS: usize = 1000;
const MAX_COMMAND_BYTES: usize = 64 << 10;
const MAX_CALLS_PER_INSTANCE: u32 = 10_000;
const MAX_RATE: u32 = 1_000_000;

/// How the agent talks to an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Native,
    Exec,
    Lambda,
}

/// What a function in a container can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Outside,
    None,
    Host,
}

#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    /// The Python handler, as `module.function`. With neither this nor a command, the image's own
    /// command is run.
    pub handler: Option<String>,
    pub command: Option<Vec<String>>,
    pub protocol: Protocol,
    pub image: Option<String>,
    pub memory_bytes: u64,
    pub cpu: f64,
    /// The most in its temporary folder.
    pub disk_bytes: Option<u64>,
    pub network: Network,
    pub timeout: Duration,
    pub start_timeout: Duration,
    pub grace: Duration,
    pub retry: Retry,
    pub calls_per_instance: u32,
    pub min_instances: u32,
    pub max_instances: Option<u32>,
    pub env: Vec<(String, String)>,
    /// The least time between the starts of two calls.
    pub spacing: Option<Duration>,
    pub secrets: Vec<String>,
    pub files: Vec<PlacedFile>,
    pub volumes: Vec<PlacedVolume>,
    /// What its `node_labels`, `devices`, `volumes` and `network` ask of a node.
    pub needs: Needs,
    /// The functions that must not share its node, whichever of the two said so. Sorted.
    pub avoid: Vec<usize>,
    /// Where its handler or command stands in the file.
    pub(crate) program_span: Span,
}

pub(crate) fn read_all(
    functions: Option<&Node>,
    defaults: Option<&Node>,
) -> Result<Vec<Function>, Mistake> {
    let defaults = defaults.map(|node| node.fields("`defaults`", keys::FUNCTION)).transpose()?;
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
        // `defaults` may have made a function avoid itself.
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
    let own = entry.value.fields(&what, keys::FUNCTION)?;
    function.apply(own, all)?;
    let runs_its_image = function.image.is_some() && function.protocol == Protocol::Lambda
        || own.get("image").and(own.get("protocol")).is_some();
    if function.handler.is_some() {
        if let Some(protocol) = own.get("protocol") {
            return Err(protocol.mistake("`protocol` goes with `command`, not with `handler`"));
        }
        function.protocol = Protocol::Native;
    } else if function.command.is_none() && !runs_its_image {
        let message = format!("{what} has no `handler` or `command`");
        return Err(Mistake::new(entry.key_span.clone(), message).help(handler_help));
    }
    if function.protocol != Protocol::Native {
        if let Some(node) =
            own.get("calls_per_instance").filter(|_| function.calls_per_instance > 1)
        {
            return Err(
                node.mistake("`calls_per_instance` needs a `handler`, or `protocol: native`")
            );
        }
        function.calls_per_instance = 1;
    }
    needs::check_overlaps(&function.volumes, &function.files)?;
    function.needs.volumes = function.volumes.iter().map(|volume| volume.name.clone()).collect();
    function.needs.host_network = function.network == Network::Host;
    Ok(function)
}

impl Function {
    /// Returns the name by which errors refer to its program.
    pub fn program(&self) -> &str {
        let command = self.command.as_ref().and_then(|command| command.first());
        self.handler.as_ref().or(command).or(self.image.as_ref()).unwrap_or(&self.name)
    }

    /// Returns the settings that hold where neither the function nor `defaults` has any.
    fn standard() -> Self {
        Self {
            name: String::new(),
            handler: None,
            command: None,
            protocol: Protocol::Exec,
            image: None,
            memory_bytes: 256 << 20,
            cpu: 1.0,
            disk_bytes: None,
            network: Network::Outside,
            timeout: Duration::from_secs(300),
            start_timeout: Duration::from_secs(300),
            grace: Duration::from_secs(1),
            retry: Retry::default(),
            calls_per_instance: 1,
            min_instances: 0,
            max_instances: None,
            env: Vec::new(),
            spacing: None,
            secrets: Vec::new(),
            files: Vec::new(),
            volumes: Vec::new(),
            needs: Needs::default(),
            avoid: Vec::new(),
            program_span: 0..0,
        }
    }

    fn apply(&mut self, settings: Fields, all: &[Entry]) -> Result<(), Mistake> {
        if let Some(command) = settings.get("handler").and(settings.get("command")) {
            return Err(command.mistake("a function has a `handler` or a `command`, not both"));
        }
        for Entry { key, value: node, .. } in settings.entries {
            let what = &format!("`{key}`");
            match key.as_str() {
                "handler" | "command" => {
                    self.handler = (key == "handler").then(|| handler_path(node)).transpose()?;
                    self.command = (key == "command").then(|| command(node)).transpose()?;
                    self.program_span = node.span.clone();
                }
                "protocol" => self.protocol = node.choice("protocol", keys::PROTOCOLS)?,
                "rate" => self.spacing = Some(spacing(node)?),
                "secrets" => self.secrets = surroundings::secrets(node)?,
                "files" => self.files = surroundings::files(node)?,
                "volumes" => self.volumes = needs::volumes(node)?,
                "devices" => self.needs.devices = needs::devices(node)?,
                "node_labels" => self.needs.labels = needs::labels(node)?,
                "image" => self.image = Some(node.short_text(what)?.to_owned()),
                "memory" => self.memory_bytes = units::size_bytes(node, what)?,
                "cpu" => self.cpu = cores(node)?,
                "disk" => self.disk_bytes = Some(units::size_bytes(node, what)?),
                "network" => self.network = node.choice("network", keys::NETWORKS)?,
                "timeout" => self.timeout = units::timeout(node, what)?,
                "start_timeout" => self.start_timeout = units::timeout(node, what)?,
                "grace" => self.grace = units::duration(node, what)?,
                "retry" => self.retry = Retry::read(node)?,
                "calls_per_instance" => self.calls_per_instance = calls_per_instance(node)?,
                "min_instances" => self.min_instances = node.count(what, 0)?,
                "max_instances" => self.max_instances = Some(node.count(what, 1)?),
                "env" => self.env = surroundings::merge_env(std::mem::take(&mut self.env), node)?,
                "avoid" => self.avoid = avoided(node, &self.name, all)?,
                _ => unreachable!("`settings` holds only known keys"),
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

fn command(node: &Node) -> Result<Vec<String>, Mistake> {
    let help = "write `[./script.sh, --flag]`, or for a shell's line `[sh, -c, \"…\"]`";
    let Kind::List(words) = &node.kind else {
        return Err(node.expected("`command`", "a list: a program and its arguments").help(help));
    };
    let words =
        words.iter().map(|word| word.word("each of `command`")).collect::<Result<Vec<_>, _>>()?;
    if words.first().is_none_or(String::is_empty) {
        return Err(node.mistake("`command` names no program").help(help));
    } else if words.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND_BYTES {
        let message = format!("`command` may hold at most {} KiB", MAX_COMMAND_BYTES >> 10);
        return Err(node.mistake(message).help("put the script in a file"));
    }
    Ok(words)
}

fn spacing(node: &Node) -> Result<Duration, Mistake> {
    let read = || {
        let (count, period) = node.text("").ok()?.split_once('/')?;
        let count: u32 =
            count.trim().parse().ok().filter(|count| (1..=MAX_RATE).contains(count))?;
        let bare = if period.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
        let period = units::parse_duration(&format!("{bare}{}", period.trim()))?;
        (!period.is_zero() && period <= units::LONGEST).then(|| period / count)
    };
    read().ok_or_else(|| {
        node.mistake(format!("`rate` must be a number of calls, up to {MAX_RATE}, in a time"))
            .help("write `10/s`, `100/m` or `5/30s`")
    })
}

fn calls_per_instance(node: &Node) -> Result<u32, Mistake> {
    match node.count("`calls_per_instance`", 1)? {
        count @ ..=MAX_CALLS_PER_INSTANCE => Ok(count),
        _ => {
            Err(node
                .mistake(format!("`calls_per_instance` may be at most {MAX_CALLS_PER_INSTANCE}")))
        }
    }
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
