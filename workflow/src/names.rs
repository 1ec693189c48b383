//! Which names are allowed, which steps an expression can see, and the order that follows from
//! that inside each `parallel`.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexMap;
use petgraph::algo::astar;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::expr::Template;
use crate::mistake::{Mistake, Span};
use crate::syntax::{File, Name, Step, StepKind};

const MAX_NAME_BYTES: usize = 100;
const MAX_SIGNAL_BYTES: usize = 255;

const BUILT_INS: &[&str] = &["input", "run", "error"];

#[rustfmt::skip]
pub(crate) const CEL_KEYWORDS: &[&str] = &[
    "true", "false", "null", "in", "as", "break", "const", "continue", "else", "for", "function",
    "if", "import", "let", "loop", "package", "namespace", "return", "var", "void", "while",
];

pub fn is_reserved(name: &str) -> bool {
    BUILT_INS.contains(&name) || CEL_KEYWORDS.contains(&name)
}

/// Checks the name of a workflow or a function, which goes into paths, URLs and metrics.
pub(crate) fn check_label(name: &str, what: &str, span: Span) -> Result<(), Mistake> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if name.chars().all(allowed)
        && !name.starts_with('-')
        && (1..=MAX_NAME_BYTES).contains(&name.len())
    {
        return Ok(());
    }
    Err(Mistake::new(span, format!("`{name}` cannot be {what}"))
        .help(format!("use up to {MAX_NAME_BYTES} of the letters a to z, digits, `_` and `-`")))
}

/// Checks a signal's name, which is a segment of a URL. An error is a sentence.
pub fn check_signal(name: &str) -> Result<(), String> {
    let is_valid = (1..=MAX_SIGNAL_BYTES).contains(&name.len())
        && !name.contains(char::is_control)
        && ![".", ".."].contains(&name);
    is_valid.then_some(()).ok_or_else(|| {
        format!(
            "a signal's name has 1 to {MAX_SIGNAL_BYTES} bytes and no control characters, and is not `.` or `..`"
        )
    })
}

/// Checks a secret's name, which is that of a variable. An error is a sentence.
pub fn check_secret(name: &str) -> Result<(), String> {
    let rule = || {
        format!(
            "a secret's name has up to {MAX_NAME_BYTES} of the letters a to z, digits and `_`, with no digit first"
        )
    };
    is_identifier(name).then_some(()).ok_or_else(rule)
}

fn is_identifier(text: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && text.starts_with(|c: char| !c.is_ascii_digit())
        && text.len() <= MAX_NAME_BYTES
}

pub(crate) fn check_identifier(name: &Name) -> Result<(), Mistake> {
    let text = &name.text;
    if is_reserved(text) {
        return Err(name.mistake(format!("`{text}` is reserved")).help("choose another name"));
    }
    if !is_identifier(text) {
        return Err(name.mistake(format!("`{text}` is not an identifier")).help(format!(
            "use up to {MAX_NAME_BYTES} of the letters a to z, digits and `_`, with no digit first"
        )));
    }
    Ok(())
}

/// Returns the id of a call that has none. With a `-` in it, it names the step but cannot be read.
pub(crate) fn default_id(function: Name) -> Result<Name, Mistake> {
    if is_reserved(&function.text) {
        let message = format!("this step's id would be `{}`, which is reserved", function.text);
        return Err(function.mistake(message).help("give the step an `id`"));
    }
    Ok(function)
}

impl Name {
    fn mistake(&self, message: String) -> Mistake {
        Mistake::new(self.span.clone(), message)
    }
}

/// One move from a block to something inside it. A list of them is a step's place in the file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Descent {
    InOrder(usize),
    SideBySide(usize),
    /// Into the body of a block, whose steps cannot be seen from outside.
    Enclosed(usize),
}

/// For each child of one `parallel`, the siblings that it waits for; each comes after those.
pub(crate) type Order = Vec<(usize, Vec<usize>)>;

/// The order of each `parallel`, by the address of its step.
pub(crate) type Orders = HashMap<*const Step, Order>;

pub(crate) fn check(file: &File) -> Result<Orders, Mistake> {
    let mut checker = Checker::default();
    checker.declare(&file.steps, Descent::InOrder)?;
    let on_failure = file.on_failure.as_deref().unwrap_or_default();
    checker.enclosed(0, |this| this.declare(on_failure, Descent::InOrder))?;
    checker.check_steps(&file.steps, Descent::InOrder)?;
    checker.variables.push("error");
    checker.enclosed(0, |this| this.check_steps(on_failure, Descent::InOrder))?;
    checker.variables.pop();
    if let Some(output) = &file.output {
        checker.place.push(Descent::InOrder(usize::MAX));
        checker.check_template(output)?;
    }
    Ok(checker.orders)
}

#[derive(Default)]
struct Checker<'a> {
    ids: IndexMap<&'a str, Vec<Descent>>,
    all_variables: Vec<&'a str>,
    place: Vec<Descent>,
    variables: Vec<&'a str>,
    /// For each `parallel` around the current place, which children wait for which. The key is the
    /// length of that `parallel`'s own place.
    waits: HashMap<usize, DiGraph<(), Span>>,
    orders: Orders,
}

impl<'a> Checker<'a> {
    fn declare(&mut self, steps: &'a [Step], descent: fn(usize) -> Descent) -> Result<(), Mistake> {
        for (position, step) in steps.iter().enumerate() {
            self.place.push(descent(position));
            if let Some(id) = &step.id
                && self.ids.insert(&id.text, self.place.clone()).is_some()
            {
                return Err(id.mistake(format!("two steps have the id `{}`", id.text)).help(
                    "give one of them another `id`; a call's id is its function's name by default",
                ));
            }
            match &step.kind {
                StepKind::Steps(inner) => self.declare(inner, Descent::InOrder)?,
                StepKind::Parallel(inner) => self.declare(inner, Descent::SideBySide)?,
                StepKind::Switch(cases) => {
                    for (number, case) in cases.iter().enumerate() {
                        self.enclosed(number, |this| this.declare(&case.steps, Descent::InOrder))?;
                    }
                }
                StepKind::Foreach(block) => {
                    let variables = [&block.item].into_iter().chain(&block.index);
                    self.all_variables.extend(variables.map(|name| name.text.as_str()));
                    self.enclosed(0, |this| this.declare(&block.steps, Descent::InOrder))?;
                }
                StepKind::Loop(block) => {
                    self.all_variables.push(&block.state.text);
                    self.enclosed(0, |this| this.declare(&block.steps, Descent::InOrder))?;
                }
                StepKind::Try(block) => {
                    for (number, part) in block.parts().enumerate() {
                        self.enclosed(number, |this| this.declare(part, Descent::InOrder))?;
                    }
                }
                StepKind::Call { .. }
                | StepKind::Sleep(_)
                | StepKind::Wait { .. }
                | StepKind::Child { .. }
                | StepKind::Value(_)
                | StepKind::Fail(_) => {}
            }
            self.place.pop();
        }
        Ok(())
    }

    fn enclosed(
        &mut self,
        number: usize,
        visit: impl FnOnce(&mut Self) -> Result<(), Mistake>,
    ) -> Result<(), Mistake> {
        self.place.push(Descent::Enclosed(number));
        visit(self)?;
        self.place.pop();
        Ok(())
    }

    fn check_steps(
        &mut self,
        steps: &'a [Step],
        descent: fn(usize) -> Descent,
    ) -> Result<(), Mistake> {
        for (position, step) in steps.iter().enumerate() {
            self.place.push(descent(position));
            self.check_needs(step)?;
            self.check_step(step)?;
            self.place.pop();
        }
        Ok(())
    }

    fn check_needs(&mut self, step: &Step) -> Result<(), Mistake> {
        for name in &step.needs {
            if !matches!(self.place.last(), Some(Descent::SideBySide(_))) {
                return Err(name
                    .mistake("`needs` goes only on the children of a `parallel`".into())
                    .help("elsewhere each step already waits for the one before it"));
            }
            if !self.ids.contains_key(name.text.as_str()) {
                let message = format!("no step has the id `{}`", name.text);
                return Err(name.mistake(message).suggest(&name.text, self.ids.keys().copied()));
            }
            self.check_sight(&name.text, name.span.clone())?;
        }
        Ok(())
    }

    fn check_step(&mut self, step: &'a Step) -> Result<(), Mistake> {
        match &step.kind {
            StepKind::Call { with: template, .. }
            | StepKind::Child { with: template, .. }
            | StepKind::Sleep(template)
            | StepKind::Value(template)
            | StepKind::Fail(template) => self.check_template(template),
            StepKind::Wait { signal, timeout } => {
                [signal].into_iter().chain(timeout).try_for_each(|part| self.check_template(part))
            }
            StepKind::Steps(inner) => self.check_steps(inner, Descent::InOrder),
            StepKind::Parallel(children) => {
                let mut waits = DiGraph::new();
                children.iter().for_each(|_| _ = waits.add_node(()));
                self.waits.insert(self.place.len(), waits);
                self.check_steps(children, Descent::SideBySide)?;
                let waits = self.waits.remove(&self.place.len()).unwrap_or_default();
                self.orders.insert(step, order_of(&waits, children)?);
                Ok(())
            }
            StepKind::Switch(cases) => cases.iter().enumerate().try_for_each(|(number, case)| {
                case.when.iter().try_for_each(|when| self.check_template(when))?;
                self.enclosed(number, |this| this.check_steps(&case.steps, Descent::InOrder))
            }),
            StepKind::Foreach(block) => {
                self.check_template(&block.list)?;
                let outer_variables = self.variables.len();
                for name in [&block.item].into_iter().chain(&block.index) {
                    self.bind(name)?;
                }
                self.enclosed(0, |this| this.check_steps(&block.steps, Descent::InOrder))?;
                self.variables.truncate(outer_variables);
                Ok(())
            }
            StepKind::Loop(block) => {
                self.check_template(&block.first)?;
                self.bind(&block.state)?;
                self.check_template(&block.condition)?;
                self.enclosed(0, |this| this.check_steps(&block.steps, Descent::InOrder))?;
                self.variables.pop();
                Ok(())
            }
            StepKind::Try(block) => block.parts().enumerate().try_for_each(|(number, part)| {
                let outer_variables = self.variables.len();
                self.variables.extend((number > 0).then_some("error"));
                self.enclosed(number, |this| this.check_steps(part, Descent::InOrder))?;
                self.variables.truncate(outer_variables);
                Ok(())
            }),
        }
    }

    fn bind(&mut self, name: &'a Name) -> Result<(), Mistake> {
        let text = name.text.as_str();
        let other = match (self.ids.contains_key(text), self.variables.contains(&text)) {
            (true, _) => "a step's id",
            (_, true) => "a variable",
            _ => {
                self.variables.push(text);
                return Ok(());
            }
        };
        Err(name.mistake(format!("`{text}` is already {other}")).help("choose another name"))
    }

    fn check_template(&mut self, template: &Template) -> Result<(), Mistake> {
        for read in &template.reads {
            let name = read.name.as_str();
            if ["input", "run"].contains(&name) || self.variables.contains(&name) {
                continue;
            }
            let checked = if self.ids.contains_key(name) {
                self.check_sight(name, read.span.clone())
            } else {
                Err(self.unknown(name, read.span.clone()))
            };
            checked.map_err(|mistake| mistake.inside(&read.text, read.offset))?;
        }
        Ok(())
    }

    fn unknown(&self, name: &str, span: Span) -> Mistake {
        let mistake = Mistake::new(span, format!("unknown name `{name}`"));
        if name == "error" {
            return mistake.help("`error` exists only in a `catch`, a `finally` or `on_failure`");
        }
        if self.all_variables.contains(&name) {
            return mistake.help(format!("`{name}` exists only inside its `foreach` or `loop`"));
        }
        if let Some(id) =
            self.ids.keys().find(|id| id.split_once('-').is_some_and(|(a, _)| a == name))
        {
            return mistake.help(format!("to read step `{id}`, give it an `id` with no `-`"));
        }
        if !name.contains(char::is_lowercase) && name.len() > 1 {
            return mistake.help("if this is a shell's variable, write `$${` for a literal `${`");
        }
        let known = self.variables.iter().chain(self.ids.keys()).copied();
        mistake.suggest(name, ["input", "run"].into_iter().chain(known))
    }

    /// Checks that step `id` has surely ended at this place, or can be made to.
    fn check_sight(&mut self, id: &str, span: Span) -> Result<(), Mistake> {
        let target = &self.ids[id];
        let shared = target.iter().zip(&self.place).take_while(|(a, b)| a == b).count();
        let refuse = |why: &str, help: &str| {
            let message = format!("step `{id}` cannot be seen from here: {why}");
            Err(Mistake::new(span.clone(), message).help(help))
        };
        match [target, &self.place].map(|place| matches!(place[0], Descent::Enclosed(_))) {
            [true, false] => {
                return refuse("it is part of `on_failure`", "only those steps can read it");
            }
            [false, true] => {
                return refuse(
                    "it may not have run when the run fails",
                    "`on_failure` sees `input`, `run` and `error`",
                );
            }
            _ => {}
        }
        if target[shared..].iter().any(|descent| matches!(descent, Descent::Enclosed(_))) {
            return refuse(
                "it is inside a `switch`, `foreach`, `loop` or `try`",
                "give that block an `id`, and read the block's value once it has ended",
            );
        }
        match (target.get(shared), self.place.get(shared)) {
            (Some(Descent::InOrder(theirs)), Some(Descent::InOrder(ours))) if theirs < ours => {
                Ok(())
            }
            (Some(&Descent::SideBySide(theirs)), Some(&Descent::SideBySide(ours))) => {
                let waits = self.waits.entry(shared).or_default();
                waits.add_edge(NodeIndex::new(theirs), NodeIndex::new(ours), span);
                Ok(())
            }
            (None, _) => refuse(
                "it has no value until it has ended",
                "a step cannot read itself or a block around it",
            ),
            _ => refuse("it runs later", "move it before this step, or put both in a `parallel`"),
        }
    }
}

/// Sorts a `parallel`'s children after those that they wait for. It keeps the file's order where it
/// can, so that what is written first starts first.
fn order_of(waits: &DiGraph<(), Span>, children: &[Step]) -> Result<Order, Mistake> {
    let before = |child| waits.neighbors_directed(child, petgraph::Incoming);
    let mut awaited: Vec<usize> = waits.node_indices().map(|child| before(child).count()).collect();
    let mut ready: BTreeSet<_> = waits.externals(petgraph::Incoming).collect();
    let mut order = Order::new();
    while let Some(child) = ready.pop_first() {
        order.push((child.index(), before(child).map(NodeIndex::index).collect()));
        for waiter in waits.neighbors(child) {
            awaited[waiter.index()] -= 1;
            if awaited[waiter.index()] == 0 {
                ready.insert(waiter);
            }
        }
    }
    if order.len() == children.len() { Ok(order) } else { Err(cycle(waits, children)) }
}

fn cycle(waits: &DiGraph<(), Span>, children: &[Step]) -> Mistake {
    let knot = petgraph::algo::kosaraju_scc(waits).into_iter().find(|knot| knot.len() > 1);
    let knot = knot.expect("a graph that cannot be sorted has a cycle");
    let last = *knot.iter().max().expect("a cycle is not empty");
    let first = waits.neighbors(last).find(|next| knot.contains(next)).expect("it is in a cycle");
    let (_, path) = astar(waits, first, |at| at == last, |_| 1, |_| 0).expect("it is in a cycle");
    let labels = [&first].into_iter().chain(path.iter().rev());
    let labels: Vec<&str> = labels.map(|child| children[child.index()].label.as_str()).collect();
    let span = waits[waits.find_edge(last, first).expect("they are neighbours")].clone();
    Mistake::new(span, format!("a cycle: `{}`", labels.join("` waits for `")))
        .help("remove one of these references or `needs`")
}
