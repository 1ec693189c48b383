//! The file as its author wrote it: steps in blocks, with names not yet resolved.

use std::collections::HashMap;
use std::time::Duration;

use crate::expr::Template;
use crate::function::{self, Function, Retry};
use crate::mistake::{Mistake, Span};
use crate::yaml::{Fields, Kind, Node};
use crate::{names, units};
use levada_proto::Durability;

const FILE_KEYS: &[&str] =
    &["name", "description", "defaults", "functions", "steps", "output", "timeout", "durability"];

/// Each kind of step with the keys that go with it. `steps` is last, as other kinds have it too.
const STEP_KINDS: &[(&str, &[&str])] = &[
    ("call", &["with", "timeout", "retry"]),
    ("parallel", &[]),
    ("switch", &[]),
    ("foreach", &["as", "index", "concurrency", "steps"]),
    ("value", &[]),
    ("fail", &[]),
    ("steps", &[]),
];
const PLANNED_STEPS: &[&str] =
    &["try", "catch", "finally", "loop", "while", "sleep", "wait", "workflow"];

pub(crate) struct File {
    pub name: String,
    pub timeout: Option<Duration>,
    pub durability: Durability,
    pub functions: Vec<Function>,
    pub steps: Vec<Step>,
    pub output: Option<Template>,
}

#[derive(Clone)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

pub(crate) struct Step {
    pub id: Option<Name>,
    /// The id, or else the kind and line: what errors and metrics call this step.
    pub label: String,
    pub needs: Vec<Name>,
    pub kind: StepKind,
}

pub(crate) enum StepKind {
    Call { function: usize, with: Template, timeout: Option<Duration>, retry: Option<Retry> },
    Steps(Vec<Step>),
    Parallel(Vec<Step>),
    Switch(Vec<Case>),
    Foreach(Foreach),
    Value(Template),
    Fail(Template),
}

pub(crate) struct Case {
    pub when: Option<Template>,
    pub steps: Vec<Step>,
}

pub(crate) struct Foreach {
    pub list: Template,
    pub item: Name,
    pub index: Option<Name>,
    pub concurrency: Option<u32>,
    pub steps: Vec<Step>,
}

impl File {
    pub fn read(root: &Node) -> Result<Self, Mistake> {
        if matches!(root.kind, Kind::Null) {
            return Err(Mistake::new(0..0, "the file is empty")
                .help("a workflow needs `name` and `steps`; `levada init DIR` writes an example"));
        }
        let fields = root.fields("the workflow", FILE_KEYS, &["schedules"])?;
        let name =
            read_name(fields.require("name", "add a line such as `name: hello`")?, "`name`")?;
        names::check_label(&name.text, "a workflow's name", name.span)?;
        fields.get("description").map(|node| node.text("`description`")).transpose()?;
        let durability = fields.get("durability").map(read_durability).transpose()?;
        let functions = function::read_all(fields.get("functions"), fields.get("defaults"))?;
        let reader = StepReader {
            functions: &functions,
            by_name: functions.iter().enumerate().map(|(i, f)| (f.name.as_str(), i)).collect(),
        };
        Ok(Self {
            name: name.text,
            timeout: fields.get("timeout").map(|n| units::timeout(n, "`timeout`")).transpose()?,
            durability: durability.unwrap_or_default(),
            steps: reader.body(fields)?,
            output: fields.get("output").map(Template::read).transpose()?,
            functions,
        })
    }
}

fn read_durability(node: &Node) -> Result<Durability, Mistake> {
    match node.text("`durability`")? {
        "none" => Ok(Durability::None),
        "run" => Ok(Durability::Run),
        "step" => Ok(Durability::Step),
        other => Err(node
            .mistake(format!("unknown durability `{other}`"))
            .suggest(other, ["none", "run", "step"])),
    }
}

fn read_name(node: &Node, what: &str) -> Result<Name, Mistake> {
    Ok(Name { text: node.text(what)?.to_owned(), span: node.span.clone() })
}

fn read_identifier(node: &Node, what: &str) -> Result<Name, Mistake> {
    let name = read_name(node, what)?;
    names::check_identifier(&name)?;
    Ok(name)
}

struct StepReader<'a> {
    functions: &'a [Function],
    by_name: HashMap<&'a str, usize>,
}

impl StepReader<'_> {
    fn body(&self, fields: Fields) -> Result<Vec<Step>, Mistake> {
        self.steps(fields.require("steps", "list the steps to run under `steps:`")?, "`steps`")
    }

    fn steps(&self, node: &Node, what: &str) -> Result<Vec<Step>, Mistake> {
        node.list(what)?.iter().map(|step| self.step(step)).collect()
    }

    fn step(&self, node: &Node) -> Result<Step, Mistake> {
        let (keyword, subject, fields) = step_fields(node)?;
        let mut id = fields.get("id").map(|node| read_identifier(node, "`id`")).transpose()?;
        let kind = match keyword {
            "call" => {
                let call = self.call(subject, fields)?;
                if id.is_none() {
                    id = Some(names::default_id(read_name(subject, "`call`")?)?);
                }
                call
            }
            "parallel" => StepKind::Parallel(self.steps(subject, "`parallel`")?),
            "switch" => StepKind::Switch(self.cases(subject)?),
            "foreach" => StepKind::Foreach(self.foreach(subject, fields)?),
            "value" => StepKind::Value(Template::read(subject)?),
            "fail" => StepKind::Fail(read_fail(subject)?),
            _ => StepKind::Steps(self.steps(subject, "`steps`")?),
        };
        let needs = fields.get("needs").map_or(&[][..], Node::one_or_more).iter();
        Ok(Step {
            label: id
                .as_ref()
                .map_or_else(|| format!("{keyword}@{}", node.line), |id| id.text.clone()),
            id,
            needs: needs
                .map(|node| read_name(node, "each of `needs`"))
                .collect::<Result<_, _>>()?,
            kind,
        })
    }

    fn call(&self, subject: &Node, fields: Fields) -> Result<StepKind, Mistake> {
        let name = subject.text("`call`")?;
        let function = *self.by_name.get(name).ok_or_else(|| {
            subject
                .mistake(format!("unknown function `{name}`"))
                .help("declare it under `functions:`")
                .suggest(name, self.functions.iter().map(|function| function.name.as_str()))
        })?;
        let with = match fields.get("with") {
            None | Some(Node { kind: Kind::Null, .. }) => Template::empty_map(),
            Some(node @ Node { kind: Kind::Map(_), .. }) => Template::read(node)?,
            Some(node) => Template::read_computed(node, "`with`", "a map of arguments")?,
        };
        Ok(StepKind::Call {
            function,
            with,
            timeout: fields.get("timeout").map(|n| units::timeout(n, "`timeout`")).transpose()?,
            retry: fields.get("retry").map(Retry::read).transpose()?,
        })
    }

    fn cases(&self, subject: &Node) -> Result<Vec<Case>, Mistake> {
        let cases = subject.list("`switch`")?;
        let read = |(position, node): (usize, &Node)| {
            let fields = node.fields("a case of a `switch`", &["when", "steps"], &[])?;
            let when = match fields.get("when") {
                Some(node @ Node { kind: Kind::Bool(_), .. }) => Some(Template::read(node)?),
                Some(node) => Some(Template::read_computed(node, "`when`", "a boolean")?),
                None if position + 1 == cases.len() => None,
                None => {
                    return Err(node
                        .mistake("only the last case may leave out `when`")
                        .help("add a `when`, or move this case to the end"));
                }
            };
            Ok(Case { when, steps: self.body(fields)? })
        };
        cases.iter().enumerate().map(read).collect()
    }

    fn foreach(&self, subject: &Node, fields: Fields) -> Result<Foreach, Mistake> {
        let list = match subject.kind {
            Kind::List(_) => Template::read(subject)?,
            _ => Template::read_computed(subject, "`foreach`", "a list")?,
        };
        let item = fields.require("as", "name the item, such as `as: item`")?;
        Ok(Foreach {
            list,
            item: read_identifier(item, "`as`")?,
            index: fields.get("index").map(|n| read_identifier(n, "`index`")).transpose()?,
            concurrency: fields
                .get("concurrency")
                .map(|n| n.count("`concurrency`", 1))
                .transpose()?,
            steps: self.body(fields)?,
        })
    }
}

/// A step's keyword, that keyword's value, and all of its fields.
fn step_fields(node: &Node) -> Result<(&'static str, &Node, Fields<'_>), Mistake> {
    if !matches!(node.kind, Kind::Map(_)) {
        return Err(node
            .expected("a step", "a map")
            .help("to call a function, write `- call: NAME`"));
    }
    let mut all_keys = vec!["id", "needs"];
    for (keyword, keys) in STEP_KINDS {
        all_keys.push(keyword);
        all_keys.extend(keys.iter().filter(|key| **key != "steps"));
    }
    let fields = node.fields("a step", &all_keys, PLANNED_STEPS)?;
    let found = STEP_KINDS.iter().find_map(|(word, keys)| Some((*word, *keys, fields.get(word)?)));
    let Some((keyword, keys, subject)) = found else {
        let keywords: Vec<&str> = STEP_KINDS.iter().map(|kind| kind.0).collect();
        let help = format!("give it one of `{}`", keywords.join("`, `"));
        return Err(node.mistake("this step does nothing").help(help));
    };
    let belongs = |key: &str| ["id", "needs", keyword].contains(&key) || keys.contains(&key);
    if let Some(stray) = fields.entries.iter().find(|entry| !belongs(&entry.key)) {
        let allowed = [&["id", "needs"], keys].concat();
        let message = format!("`{}` does not go with `{keyword}` in one step", stray.key);
        return Err(Mistake::new(stray.key_span.clone(), message).help(format!(
            "begin each step with its own `- `; this one may have `{}`",
            allowed.join("`, `")
        )));
    }
    Ok((keyword, subject, fields))
}

fn read_fail(subject: &Node) -> Result<Template, Mistake> {
    match subject.kind {
        Kind::Text(_) => {}
        Kind::Map(_) => drop(subject.fields("`fail`", &["type", "message", "data"], &[])?),
        _ => return Err(subject.expected("`fail`", "a message or `{type, message, data}`")),
    }
    Template::read(subject)
}
