//! Turns checked steps into the graph.

use std::collections::{BTreeMap, HashMap};

use levada_proto::OpId;
use petgraph::graph::NodeIndex;

use crate::expr::{Expression, Template};
use crate::graph::{
    Body, BodyId, Call, Case, Formula, Graph, Link, Op, OpKind, Source, Try, op_id,
};
use crate::names::Orders;
use crate::syntax::{self, File, Foreach, Loop, Step, StepKind};

pub(crate) fn lower(file: &File, orders: &Orders) -> Graph {
    let mut lowering = Lowering {
        file,
        orders,
        graph: Graph::default(),
        body: BodyId::ROOT,
        names: HashMap::from([("run", Outcome::Known(Source::Run))]),
        gathers: Vec::new(),
    };
    let start = lowering.open_body(None, "input");
    lowering.names.insert("input", Outcome::Known(Source::Op(start)));
    if !file.has_finally && file.on_failure.is_none() {
        lowering.whole_workflow(start);
        return lowering.graph;
    }
    let mut parts = Try { body: BodyId(1), catch: None, finally: None };
    let outer_try = lowering.add("run", OpKind::Try(parts), &[start]);
    let start = lowering.open_body(Some(outer_try), "run");
    lowering.whole_workflow(start);
    lowering.body = BodyId::ROOT;
    parts.finally =
        file.on_failure.as_ref().map(|steps| lowering.handler(outer_try, "on_failure", steps));
    lowering.set_parts(outer_try, parts);
    let output = lowering.value_of(Outcome::Known(Source::Op(outer_try)));
    lowering.add("output", OpKind::Finish(output), &[]);
    Graph { outer_try: Some(outer_try), ..lowering.graph }
}

/// Where a step's value comes from.
#[derive(Clone, Copy)]
enum Outcome {
    Known(Source),
    /// The map of a `parallel`, by its place in `gathers`.
    Gathered(usize),
}

/// The map of a `parallel`'s values. It becomes an op only if something reads it, as it pulls every
/// child's value to one node.
struct Gather<'a> {
    label: &'a str,
    body: BodyId,
    children: Vec<(&'a str, Outcome)>,
    ends: Vec<OpId>,
    op: Option<OpId>,
}

struct Lowered {
    /// The ops whose ends together are the step's end.
    ends: Vec<OpId>,
    outcome: Outcome,
}

struct Lowering<'a> {
    file: &'a File,
    orders: &'a Orders,
    graph: Graph,
    body: BodyId,
    names: HashMap<&'a str, Outcome>,
    gathers: Vec<Gather<'a>>,
}

impl<'a> Lowering<'a> {
    fn whole_workflow(&mut self, start: OpId) {
        let last = self.sequence(&self.file.steps, vec![start]);
        let output = match &self.file.output {
            Some(output) => self.formula(output),
            None => self.value_of(last.outcome),
        };
        self.add("output", OpKind::Finish(output), &last.ends);
    }

    fn sequence(&mut self, steps: &'a [Step], after: Vec<OpId>) -> Lowered {
        let nothing = Lowered { ends: after, outcome: Outcome::Known(Source::Null) };
        steps.iter().fold(nothing, |before, step| self.step(step, before.ends))
    }

    fn step(&mut self, step: &'a Step, after: Vec<OpId>) -> Lowered {
        let first = OpId(self.graph.ops().len() as u32);
        let lowered = match &step.kind {
            StepKind::Steps(inner) => self.sequence(inner, after),
            StepKind::Parallel(children) => self.parallel(step, children, after),
            _ => {
                let op = self.single_op(step, &after);
                Lowered { ends: vec![op], outcome: Outcome::Known(Source::Op(op)) }
            }
        };
        if let Some(id) = &step.id {
            self.names.insert(&id.text, lowered.outcome);
        }
        let ops = first..OpId(self.graph.ops().len() as u32);
        self.graph.steps.insert(step.label.clone(), ops);
        lowered
    }

    fn single_op(&mut self, step: &'a Step, after: &[OpId]) -> OpId {
        let kind = match &step.kind {
            StepKind::Call { function, with, timeout, retry, estimate } => {
                let settings = &self.file.functions[*function];
                OpKind::Call(Call {
                    function: *function,
                    arguments: self.formula(with),
                    timeout: timeout.unwrap_or(settings.timeout),
                    retry: retry.as_ref().unwrap_or(&settings.retry).clone(),
                    estimate: *estimate,
                })
            }
            StepKind::Value(template) => OpKind::Compute(self.formula(template)),
            StepKind::Fail(template)
                if template.expression.is_bare_name() && template.reads[0].name == "error" =>
            {
                OpKind::Raise(self.formula(template))
            }
            StepKind::Fail(template) => OpKind::Fail(self.formula(template)),
            StepKind::Sleep(template) => OpKind::Sleep(self.formula(template)),
            StepKind::Wait { signal, timeout } => OpKind::Wait {
                signal: self.formula(signal),
                timeout: timeout.as_ref().map(|timeout| self.formula(timeout)),
            },
            StepKind::Child { workflow, with } => {
                OpKind::Child { workflow: workflow.as_str().into(), input: self.formula(with) }
            }
            StepKind::Loop(block) => return self.repetition(&step.label, block, after),
            StepKind::Try(block) => return self.attempt(&step.label, block, after),
            StepKind::Switch(cases) => return self.switch(&step.label, cases, after),
            StepKind::Foreach(block) => return self.foreach(&step.label, block, after),
            StepKind::Steps(_) | StepKind::Parallel(_) => unreachable!("these leave only edges"),
        };
        self.add(&step.label, kind, after)
    }

    fn parallel(&mut self, step: &'a Step, children: &'a [Step], after: Vec<OpId>) -> Lowered {
        let after = self.join(step, after);
        let order = &self.orders[&std::ptr::from_ref(step)];
        let mut waiters = vec![0; children.len()];
        order.iter().flat_map(|(_, siblings)| siblings).for_each(|sibling| waiters[*sibling] += 1);
        let mut lowered: BTreeMap<usize, Lowered> = BTreeMap::new();
        for (child, siblings) in order {
            let ends = siblings.iter().flat_map(|sibling| &lowered[sibling].ends);
            let waits_for = if siblings.is_empty() { after.clone() } else { unique(ends) };
            let mut this = self.step(&children[*child], waits_for);
            if waiters[*child] > 1 {
                this.ends = self.join(&children[*child], this.ends);
            }
            lowered.insert(*child, this);
        }
        let last = lowered.iter().filter(|(child, _)| waiters[**child] == 0);
        let ends =
            if children.is_empty() { after } else { unique(last.flat_map(|(_, l)| &l.ends)) };
        let named = children.iter().zip(lowered.values());
        let children =
            named.filter_map(|(child, lowered)| Some((&*child.id.as_ref()?.text, lowered.outcome)));
        self.gathers.push(Gather {
            label: &step.label,
            body: self.body,
            children: children.collect(),
            ends: ends.clone(),
            op: None,
        });
        Lowered { ends, outcome: Outcome::Gathered(self.gathers.len() - 1) }
    }

    /// Returns one op that ends after all of `ops`, so that many waiting for many do not need an
    /// edge for each pair.
    fn join(&mut self, step: &Step, ops: Vec<OpId>) -> Vec<OpId> {
        if ops.len() == 1 {
            return ops;
        }
        let nothing = self.value_of(Outcome::Known(Source::Null));
        vec![self.add(&step.label, OpKind::Compute(nothing), &ops)]
    }

    fn switch(&mut self, label: &str, cases: &'a [syntax::Case], after: &[OpId]) -> OpId {
        let conditions = cases.iter().map(|case| Case {
            when: case.when.as_ref().map(|when| self.formula(when)),
            body: BodyId::ROOT,
        });
        let kind = OpKind::Switch(conditions.collect());
        let op = self.add(label, kind, after);
        for (number, case) in cases.iter().enumerate() {
            let body = self.next_body();
            if let OpKind::Switch(cases) = &mut self.graph.dag[NodeIndex::new(op.index())].kind {
                cases[number].body = body;
            }
            let start = self.open_body(Some(op), label);
            self.fill_body(op, &case.steps, start);
        }
        op
    }

    fn foreach(&mut self, label: &str, block: &'a Foreach, after: &[OpId]) -> OpId {
        let Foreach { concurrency, batch, tolerance, .. } = *block;
        let mut list = self.formula(&block.list);
        list.expression = batch.into_iter().fold(list.expression, Expression::in_batches);
        let kind = OpKind::Foreach { list, concurrency, tolerance, body: self.next_body() };
        let op = self.add(label, kind, after);
        let start = self.open_body(Some(op), label);
        self.names.insert(&block.item.text, Outcome::Known(Source::Op(start)));
        if let Some(index) = &block.index {
            self.names.insert(&index.text, Outcome::Known(Source::Index(self.graph.depth(op))));
        }
        match tolerance {
            None => self.fill_body(op, &block.steps, start),
            Some(_) => self.fill_tolerant_body(op, &block.steps, start),
        }
        op
    }

    /// Like `fill_body`, with the steps in a `try` that gives what `Tolerance` describes.
    fn fill_tolerant_body(&mut self, block: OpId, steps: &'a [Step], start: OpId) {
        let (item, label) = (self.body, self.graph.op(block).label.clone());
        let mut parts = Try { body: self.next_body(), catch: None, finally: None };
        let attempt = self.add(&label, OpKind::Try(parts), &[start]);
        let start = self.open_body(Some(attempt), &label);
        let last = self.sequence(steps, vec![start]);
        let value =
            Formula { expression: Expression::list_of_slot(), ..self.value_of(last.outcome) };
        self.add(&label, OpKind::Finish(value), &last.ends);

        parts.catch = Some(self.next_body());
        let error = self.open_body(Some(attempt), &label);
        self.set_parts(attempt, parts);
        for (body, source) in [(self.body, error), (item, attempt)] {
            self.body = body;
            let value = self.value_of(Outcome::Known(Source::Op(source)));
            self.add(&label, OpKind::Finish(value), &[]);
        }
        self.body = self.graph.op(block).body;
    }

    fn repetition(&mut self, label: &str, block: &'a Loop, after: &[OpId]) -> OpId {
        let first = self.formula(&block.first);
        self.names.insert(&block.state.text, Outcome::Known(Source::State));
        let condition = self.formula(&block.condition);
        let op = self.add(label, OpKind::Loop { first, condition, body: self.next_body() }, after);
        let start = self.open_body(Some(op), label);
        self.names.insert(&block.state.text, Outcome::Known(Source::Op(start)));
        self.fill_body(op, &block.steps, start);
        op
    }

    fn attempt(&mut self, label: &str, block: &'a syntax::Try, after: &[OpId]) -> OpId {
        let mut parts = Try { body: self.next_body(), catch: None, finally: None };
        let op = self.add(label, OpKind::Try(parts), after);
        let start = self.open_body(Some(op), label);
        self.fill_body(op, &block.steps, start);
        parts.catch = block.catch.as_ref().map(|steps| self.handler(op, label, steps));
        parts.finally = block.finally.as_ref().map(|steps| self.handler(op, label, steps));
        self.set_parts(op, parts);
        op
    }

    fn set_parts(&mut self, op: OpId, parts: Try) {
        self.graph.dag[NodeIndex::new(op.index())].kind = OpKind::Try(parts);
        if let Some(finally) = parts.finally {
            self.graph.bodies[finally.0 as usize].is_finally = true;
            for guard in self.graph.guards(op).collect::<Vec<_>>() {
                self.graph.bodies[guard.0 as usize].holds_finally = true;
            }
        }
    }

    fn handler(&mut self, block: OpId, label: &str, steps: &'a [Step]) -> BodyId {
        let (body, start) = (self.next_body(), self.open_body(Some(block), label));
        let outer_error = self.names.insert("error", Outcome::Known(Source::Op(start)));
        self.fill_body(block, steps, start);
        self.names.extend(outer_error.map(|error| ("error", error)));
        body
    }

    fn next_body(&self) -> BodyId {
        BodyId(self.graph.bodies.len() as u32)
    }

    /// Enters a new body, and returns its `Start`.
    fn open_body(&mut self, owner: Option<OpId>, label: &str) -> OpId {
        let (depth, guard) = owner.map_or((0, None), |block| {
            let Body { depth, guard, .. } = *self.graph.body(self.graph.op(block).body);
            match self.graph.op(block).kind {
                OpKind::Switch(_) => (depth, guard),
                OpKind::Try(_) => (depth + 1, Some(self.next_body())),
                _ => (depth + 1, guard),
            }
        });
        self.body = self.next_body();
        let ops = Vec::new();
        self.graph.bodies.push(Body {
            owner,
            depth,
            guard,
            is_finally: false,
            holds_finally: false,
            ops,
        });
        self.add(label, OpKind::Start, &[])
    }

    /// Lowers the steps of the open body, finishes it, and returns to the block's own body.
    fn fill_body(&mut self, block: OpId, steps: &'a [Step], start: OpId) {
        let last = self.sequence(steps, vec![start]);
        let (value, label) = (self.value_of(last.outcome), self.graph.op(block).label.clone());
        self.add(&label, OpKind::Finish(value), &last.ends);
        self.body = self.graph.op(block).body;
    }

    fn formula(&mut self, template: &Template) -> Formula {
        let outcomes: Vec<_> = template.reads.iter().map(|read| self.names[&*read.name]).collect();
        let sources = outcomes.into_iter().map(|outcome| self.source_of(outcome)).collect();
        Formula { expression: template.expression.clone(), sources }
    }

    fn value_of(&mut self, outcome: Outcome) -> Formula {
        Formula { expression: Expression::slot(), sources: vec![self.source_of(outcome)] }
    }

    fn source_of(&mut self, outcome: Outcome) -> Source {
        match outcome {
            Outcome::Known(source) => source,
            Outcome::Gathered(number) => Source::Op(self.gather(number)),
        }
    }

    fn gather(&mut self, number: usize) -> OpId {
        let Gather { label, body, ref mut children, ref mut ends, op } = self.gathers[number];
        if let Some(op) = op {
            return op;
        }
        let (children, ends) = (std::mem::take(children), std::mem::take(ends));
        let expression = Expression::map_of_slots(children.iter().map(|child| child.0));
        let sources = children.iter().map(|child| self.source_of(child.1)).collect();
        let reader_body = std::mem::replace(&mut self.body, body);
        let op = self.add(label, OpKind::Compute(Formula { expression, sources }), &ends);
        self.body = reader_body;
        self.gathers[number].op = Some(op);
        op
    }

    fn add(&mut self, label: &str, kind: OpKind, after: &[OpId]) -> OpId {
        let mut links: BTreeMap<OpId, Link> = after.iter().map(|op| (*op, Link::Order)).collect();
        for source in kind.formulas().into_iter().flat_map(|formula| &formula.sources) {
            if let Source::Op(op) = source {
                links.insert(*op, Link::Data);
            }
        }
        let ops = &mut self.graph.bodies[self.body.0 as usize].ops;
        let op = Op { label: label.to_owned(), body: self.body, position: ops.len(), kind };
        let index = self.graph.dag.add_node(op);
        ops.push(op_id(index));
        for (before, link) in links {
            self.graph.dag.add_edge(NodeIndex::new(before.index()), index, link);
        }
        op_id(index)
    }
}

fn unique<'a>(ops: impl Iterator<Item = &'a OpId>) -> Vec<OpId> {
    let mut ops: Vec<OpId> = ops.copied().collect();
    ops.sort_unstable();
    ops.dedup();
    ops
}
