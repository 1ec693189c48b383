//! The file as its author wrote it: steps in blocks, with names not yet resolved.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use crate::expr::{Template, TimeSlice};
use crate::function::{self, Function, Retry};
use crate::keys::{self, STEP_KINDS};
use crate::mistake::{Mistake, Span};
use crate::tolerance::Tolerance;
use crate::yaml::{Fields, Kind, Node};
use crate::{Concurrency, Estimate, InputSchema, Schedule, names, units};
use levada_proto::{Durability, Value};

pub(crate) struct File {
    pub name: String,
    pub timeout: Option<Duration>,
    pub durability: Durability,
    pub functions: Vec<Function>,
    pub steps: Vec<Step>,
    pub output: Option<Template>,
    pub on_failure: Option<Vec<Step>>,
    pub schedules: Vec<Schedule>,
    pub input_schema: Option<InputSchema>,
    pub concurrency: Option<Concurrency>,
    pub has_finally: bool,
}

#[derive(Clone)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

pub(crate) struct Step {
    pub id: Option<Name>,
    /// The id, or else the kind and line: what errors, metrics and records call this step.
    pub label: String,
    pub needs: Vec<Name>,
    pub kind: StepKind,
}

pub(crate) enum StepKind {
    Call {
        function: usize,
        with: Template,
        timeout: Option<Duration>,
        retry: Option<Retry>,
        estimate: Option<Estimate>,
    },
    Steps(Vec<Step>),
    Parallel(Vec<Step>),
    Switch(Vec<Case>),
    Foreach(Foreach),
    Loop(Loop),
    Try(Try),
    Sleep(Template),
    Wait {
        signal: Template,
        timeout: Option<Template>,
    },
    Child {
        workflow: String,
        with: Template,
    },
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
    pub batch: Option<u32>,
    pub tolerance: Option<Tolerance>,
    pub steps: Vec<Step>,
}

pub(crate) struct Loop {
    pub first: Template,
    pub state: Name,
    pub condition: Template,
    pub steps: Vec<Step>,
}

pub(crate) struct Try {
    pub steps: Vec<Step>,
    pub catch: Option<Vec<Step>>,
    pub finally: Option<Vec<Step>>,
}

impl Try {
    pub fn parts(&self) -> impl Iterator<Item = &Vec<Step>> {
        [&self.steps].into_iter().chain(&self.catch).chain(&self.finally)
    }
}

impl File {
    pub fn read(root: &Node) -> Result<Self, Mistake> {
        if matches!(root.kind, Kind::Null) {
            return Err(Mistake::new(0..0, "the file is empty")
                .help("a workflow needs `name` and `steps`; `levada init DIR` writes an example"));
        }
        let fields = root.fields("the workflow", keys::FILE)?;
        let name =
            read_name(fields.require("name", "add a line such as `name: hello`")?, "`name`")?;
        names::check_label(&name.text, "a workflow's name", name.span)?;
        fields.get("description").map(|node| node.text("`description`")).transpose()?;
        let durability = fields
            .get("durability")
            .map(|node| node.choice("durability", keys::DURABILITIES))
            .transpose()?;
        let functions = function::read_all(fields.get("functions"), fields.get("defaults"))?;
        let reader = StepReader {
            functions: &functions,
            by_name: functions.iter().enumerate().map(|(i, f)| (f.name.as_str(), i)).collect(),
            labels: RefCell::default(),
            has_finally: Cell::default(),
            waits: Cell::default(),
        };
        let timeout = fields.get("timeout").map(|n| units::timeout(n, "`timeout`")).transpose()?;
        let steps = reader.body(fields)?;
        let on_failure =
            fields.get("on_failure").map(|node| reader.steps(node, "`on_failure`")).transpose()?;
        // Cleaning up and waiting mark the workflows in which even a second's work must not repeat.
        let is_delicate = reader.has_finally.get() || reader.waits.get();
        let usual = if is_delicate { Durability::Step } else { Durability::Run };
        let file = Self {
            name: name.text,
            timeout,
            durability: durability.unwrap_or(usual),
            steps,
            on_failure,
            output: fields.get("output").map(Template::read).transpose()?,
            schedules: fields.get("schedules").map_or(Ok(Vec::new()), Schedule::read_all)?,
            input_schema: fields.get("input_schema").map(InputSchema::read).transpose()?,
            concurrency: fields.get("concurrency").map(Concurrency::read).transpose()?,
            has_finally: reader.has_finally.get(),
            functions,
        };
        let schedules = fields.get("schedules").map_or(&[][..], Node::one_or_more);
        for (Schedule { input, .. }, node) in file.schedules.iter().zip(schedules) {
            file.check_input(input)
                .map_err(|why| node.mistake(format!("this schedule cannot start runs: {why}")))?;
        }
        Ok(file)
    }

    fn check_input(&self, input: &Value) -> Result<(), String> {
        self.input_schema.iter().try_for_each(|schema| schema.check(input))?;
        let queue = |it: &Concurrency| it.queue(&self.name, input, &TimeSlice::unlimited());
        self.concurrency.as_ref().map(queue).transpose().map(drop)
    }
}

fn read_estimate(node: &Node) -> Result<Estimate, Mistake> {
    let fields = node.fields("`estimate`", keys::ESTIMATE)?;
    Ok(Estimate {
        time: fields
            .get("time")
            .map(|n| units::duration(n, "`time`"))
            .transpose()?
            .unwrap_or_default(),
        bytes: fields.get("size").map(|n| units::size_bytes(n, "`size`")).transpose()?.unwrap_or(0),
        calls: fields.get("calls").map(|n| n.count("`calls`", 1)).transpose()?.unwrap_or(1),
    })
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
    /// How many steps with no id have had each label.
    labels: RefCell<HashMap<String, u32>>,
    has_finally: Cell<bool>,
    /// True if the file has a `sleep` or a `wait`.
    waits: Cell<bool>,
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
        self.waits.set(self.waits.get() || matches!(keyword, "sleep" | "wait"));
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
            "loop" => StepKind::Loop(self.repetition(subject, fields)?),
            "try" => StepKind::Try(self.attempt(subject, fields)?),
            "sleep" => StepKind::Sleep(read_delay(subject, "`sleep`", units::duration)?),
            "wait" => read_wait(subject, fields)?,
            "workflow" => read_child(subject, fields)?,
            "value" => StepKind::Value(Template::read(subject)?),
            "fail" => StepKind::Fail(read_fail(subject)?),
            _ => StepKind::Steps(self.steps(subject, "`steps`")?),
        };
        let needs = fields.get("needs").map_or(&[][..], Node::one_or_more).iter();
        Ok(Step {
            label: id.as_ref().map_or_else(|| self.label(keyword, node), |id| id.text.clone()),
            id,
            needs: needs
                .map(|node| read_name(node, "each of `needs`"))
                .collect::<Result<_, _>>()?,
            kind,
        })
    }

    /// Makes a unique label for a step with no id. The line is not enough, as flow style and
    /// aliases put several steps on one.
    fn label(&self, keyword: &str, node: &Node) -> String {
        let label = format!("{keyword}@{}", node.line);
        match *self.labels.borrow_mut().entry(label.clone()).and_modify(|n| *n += 1).or_insert(1) {
            1 => label,
            count => format!("{label}#{count}"),
        }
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
            estimate: fields.get("estimate").map(read_estimate).transpose()?,
        })
    }

    fn cases(&self, subject: &Node) -> Result<Vec<Case>, Mistake> {
        let cases = subject.list("`switch`")?;
        let read = |(position, node): (usize, &Node)| {
            let fields = node.fields("a case of a `switch`", keys::CASE)?;
            let when = match fields.get("when") {
                Some(node) => Some(read_condition(node, "`when`")?),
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
            batch: fields.get("batch").map(|n| n.count("`batch`", 1)).transpose()?,
            tolerance: fields.get("tolerate").map(Tolerance::read).transpose()?,
            steps: self.body(fields)?,
        })
    }

    fn repetition(&self, subject: &Node, fields: Fields) -> Result<Loop, Mistake> {
        let state = fields.require("as", "name the loop's state, such as `as: state`")?;
        let condition =
            fields.require("while", "say when to go on, such as `while: ${ state < 3 }`")?;
        Ok(Loop {
            first: Template::read(subject)?,
            state: read_identifier(state, "`as`")?,
            condition: read_condition(condition, "`while`")?,
            steps: self.body(fields)?,
        })
    }

    fn attempt(&self, subject: &Node, fields: Fields) -> Result<Try, Mistake> {
        let part = |key| fields.get(key).map(|n| self.steps(n, &format!("`{key}`"))).transpose();
        let (steps, catch, finally) =
            (self.steps(subject, "`try`")?, part("catch")?, part("finally")?);
        if catch.is_none() && finally.is_none() {
            return Err(fields
                .node
                .mistake("a `try` needs a `catch` or a `finally`")
                .help("put it under `try`, at the same indentation and with no `- `"));
        }
        self.has_finally.set(self.has_finally.get() || finally.is_some());
        Ok(Try { steps, catch, finally })
    }
}

fn read_condition(node: &Node, what: &str) -> Result<Template, Mistake> {
    match node.kind {
        Kind::Bool(_) => Template::read(node),
        _ => Template::read_computed(node, what, "a boolean"),
    }
}

/// Reads a duration, or an expression that gives one.
fn read_delay(
    node: &Node,
    what: &str,
    check: fn(&Node, &str) -> Result<Duration, Mistake>,
) -> Result<Template, Mistake> {
    let template = Template::read(node)?;
    if template.expression.is_constant() || !matches!(node.kind, Kind::Text(_)) {
        check(node, what)?;
    }
    Ok(template)
}

fn read_wait(subject: &Node, fields: Fields) -> Result<StepKind, Mistake> {
    let (name, signal) = (subject.text("`wait`")?, Template::read(subject)?);
    if signal.expression.is_constant() {
        names::check_signal(name).map_err(|why| subject.mistake(why))?;
    }
    let timeout = fields.get("timeout").map(|node| read_delay(node, "`timeout`", units::timeout));
    Ok(StepKind::Wait { signal, timeout: timeout.transpose()? })
}

fn read_child(subject: &Node, fields: Fields) -> Result<StepKind, Mistake> {
    let name = read_name(subject, "`workflow`")?;
    names::check_label(&name.text, "a workflow's name", name.span)?;
    let with = match fields.get("with") {
        None | Some(Node { kind: Kind::Null, .. }) => Template::empty_map(),
        Some(node) => Template::read(node)?,
    };
    Ok(StepKind::Child { workflow: name.text, with })
}

/// Returns a step's keyword, that keyword's value, and all of its fields.
fn step_fields(node: &Node) -> Result<(&'static str, &Node, Fields<'_>), Mistake> {
    if !matches!(node.kind, Kind::Map(_)) {
        return Err(node
            .expected("a step", "a map")
            .help("to call a function, write `- call: NAME`"));
    }
    let all_keys = keys::ANY_STEP.iter().chain(STEP_KINDS.iter().copied().flatten());
    let fields = node.fields("a step", all_keys)?;
    let found =
        STEP_KINDS.iter().find_map(|own| Some((own[0].name, &own[1..], fields.get(own[0].name)?)));
    let Some((keyword, others, subject)) = found else {
        if let Some(part) = ["catch", "finally"].into_iter().find(|key| fields.get(key).is_some()) {
            return Err(node
                .mistake(format!("this `{part}` has no `try`"))
                .help("it goes in the same step as its `try`, with no `- ` of its own"));
        }
        let keywords: Vec<&str> = STEP_KINDS.iter().map(|own| own[0].name).collect();
        let help = format!("give it one of `{}`", keywords.join("`, `"));
        return Err(node.mistake("this step does nothing").help(help));
    };
    let allowed: Vec<&str> = keys::ANY_STEP.iter().chain(others).map(|key| key.name).collect();
    let belongs = |key: &str| key == keyword || allowed.contains(&key);
    if let Some(stray) = fields.entries.iter().find(|entry| !belongs(&entry.key)) {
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
        Kind::Map(_) => drop(subject.fields("`fail`", keys::FAILURE)?),
        _ => return Err(subject.expected("`fail`", "a message or `{type, message, data}`")),
    }
    Template::read(subject)
}
