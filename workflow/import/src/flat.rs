//! `flat_workflow.yaml`: a DAG, which becomes one `parallel`. A node that a switch may leave out
//! becomes a `switch` of its own, whose value is then `{}`, so that a join after it still runs.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use petgraph::graph::{DiGraph, NodeIndex};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::condition;
use crate::draft::{Draft, StandIn, estimate, expression, field, literal, named, quoted};
use crate::folders::Folders;

const MAX_NODES: usize = 10_000;

#[derive(Deserialize)]
pub(crate) struct File {
    functions: Vec<Node>,
    global_output: Option<Keys>,
}

type Keys = IndexMap<String, Key>;

#[derive(Deserialize)]
struct Node {
    name: String,
    source: Option<String>,
    runtime: Option<f64>,
    split_ratio: Option<f64>,
    input: Option<Keys>,
    output: Option<Keys>,
    next: Option<Next>,
}

#[derive(Deserialize, Serialize)]
struct Key {
    #[serde(default)]
    r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Origin>,
    #[serde(serialize_with = "whole")]
    size: Option<f64>,
}

fn whole<S: serde::Serializer>(size: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(size.unwrap_or(0.0) as u64)
}

#[derive(Deserialize, Serialize)]
struct Origin {
    function: String,
    parameter: String,
}

#[derive(Deserialize)]
struct Next {
    r#type: String,
    nodes: Option<Vec<String>>,
    conditions: Option<Vec<Value>>,
}

impl Node {
    fn leads_by(&self, kind: &str) -> bool {
        self.next.as_ref().is_some_and(|next| next.r#type == kind)
    }

    fn is_virtual(&self) -> bool {
        self.source
            .as_deref()
            .map_or(self.name.starts_with("virtual"), |source| source == "VIRTUAL")
    }

    fn followers(&self) -> impl Iterator<Item = &String> {
        self.next.iter().flat_map(|next| next.nodes.iter().flatten())
    }

    fn inputs(&self) -> impl Iterator<Item = (&String, &Key)> {
        self.input.iter().flatten()
    }

    fn outputs(&self) -> impl Iterator<Item = (&String, &Key)> {
        self.output.iter().flatten()
    }

    fn calls(&self) -> u32 {
        self.split_ratio.map_or(1, |items| items.round().clamp(1.0, 1e6) as u32)
    }
}

/// A node with its place in the DAG. These are kept in topological order.
struct PlannedWorkflow {
    node: Node,
    id: String,
    parents: Vec<usize>,
    ancestors: BTreeSet<usize>,
    /// The parent whose lists this node iterates over.
    splitter: Option<usize>,
    is_optional: bool,
}

struct Writer<'a> {
    nodes: &'a [PlannedWorkflow],
    folders: &'a mut Folders,
    draft: &'a mut Draft,
    exposed: BTreeSet<String>,
}

pub(crate) fn convert(file: File, folders: &mut Folders, draft: &mut Draft) -> Result<()> {
    let nodes = place(file.functions, draft)?;
    let mut writer = Writer { nodes: &nodes, folders, draft, exposed: BTreeSet::new() };
    let steps = nodes
        .iter()
        .map(|placed| writer.step(placed).with_context(|| format!("at `{}`", placed.node.name)));
    let steps = steps.collect::<Result<Vec<_>>>()?;
    for (name, key) in file.global_output.iter().flatten() {
        let value = writer.output(name, key);
        writer.draft.output.insert(literal(name), expression(&value));
    }
    writer.draft.steps.push(json!({"parallel": steps}));
    writer.folders.finish(&writer.exposed, writer.draft);
    Ok(())
}

fn place(mut nodes: Vec<Node>, draft: &mut Draft) -> Result<Vec<PlannedWorkflow>> {
    nodes.retain(|node| node.name != "END");
    ensure!(nodes.len() <= MAX_NODES, "it has more than {MAX_NODES} functions");
    let (mut graph, mut by_name) = (DiGraph::<(), ()>::new(), HashMap::new());
    for node in nodes.iter().rev() {
        ensure!(
            by_name.insert(&node.name, graph.add_node(())).is_none(),
            "two functions are named `{}`",
            node.name
        );
    }
    for node in &nodes {
        let is_known = ["pass", "switch", "foreach"].iter().any(|kind| node.leads_by(kind));
        ensure!(
            is_known || node.next.is_none(),
            "the `next` of `{}` is not `pass`, `switch` or `foreach`",
            node.name
        );
        for name in node.followers().filter(|name| *name != "END") {
            let follower = by_name.get(name).ok_or_else(|| {
                anyhow!("`{}` leads to `{name}`, which is no function", node.name)
            })?;
            graph.update_edge(by_name[&node.name], *follower, ());
        }
    }
    let position = |index: NodeIndex| graph.node_count() - 1 - index.index();
    let order = petgraph::algo::toposort(&graph, None);
    let order = order
        .map_err(|cycle| anyhow!("`{}` is in a cycle", nodes[position(cycle.node_id())].name))?;
    let ranks: HashMap<NodeIndex, usize> = order.iter().copied().zip(0..).collect();
    let (mut nodes, mut placed): (Vec<_>, Vec<PlannedWorkflow>) =
        (nodes.into_iter().map(Some).collect(), Vec::new());
    for index in order {
        let node = nodes[position(index)].take().expect("each comes once");
        let parents: BTreeSet<usize> = graph
            .neighbors_directed(index, petgraph::Incoming)
            .map(|parent| ranks[&parent])
            .collect();
        let is_optional = parents.iter().any(|parent| placed[*parent].node.leads_by("switch"))
            || !parents.is_empty() && parents.iter().all(|parent| placed[*parent].is_optional);
        placed.push(PlannedWorkflow {
            id: draft.id(&node.name),
            node,
            ancestors: parents
                .iter()
                .flat_map(|parent| placed[*parent].ancestors.iter().chain([parent]))
                .copied()
                .collect(),
            splitter: parents
                .iter()
                .copied()
                .find(|parent| placed[*parent].node.leads_by("foreach")),
            is_optional,
            parents: parents.into_iter().collect(),
        });
    }
    Ok(placed)
}

impl Writer<'_> {
    fn step(&mut self, placed: &PlannedWorkflow) -> Result<Value> {
        let (PlannedWorkflow { node, id, parents, .. }, nodes) = (placed, self.nodes);
        let needs: Vec<&str> = parents.iter().map(|parent| &*nodes[*parent].id).collect();
        ensure!(
            node.is_virtual() || !node.leads_by("switch"),
            "only a VIRTUAL node can lead by `switch`"
        );
        let step = match placed.splitter {
            _ if node.is_virtual() => self.choice(placed)?,
            Some(splitter) => self.each_item(placed, &nodes[splitter])?,
            None => self.call(placed, Value::Null)?,
        };
        if !placed.is_optional {
            return Ok(named(id, &needs, step));
        }
        let reached = parents
            .iter()
            .map(|parent| &nodes[*parent])
            .filter(|parent| parent.is_optional || parent.node.leads_by("switch"))
            .map(|parent| match parent.node.leads_by("switch") {
                true => format!("{} == {}", parent.id, quoted(&node.name)),
                false => format!("{} != {{}}", parent.id),
            });
        let when = expression(&reached.collect::<Vec<_>>().join(" || "));
        let step = if step.get("call").is_some() {
            named(&self.draft.id(&format!("{id}_call")), &[], step)
        } else {
            step
        };
        Ok(named(
            id,
            &needs,
            json!({"switch": [{"when": when, "steps": [step]}, {"steps": [{"value": {}}]}]}),
        ))
    }

    /// Returns the step for a virtual node. If that is a switch, its value names the node that goes
    /// on.
    fn choice(&mut self, placed: &PlannedWorkflow) -> Result<Value> {
        let Some(next) = placed.node.next.as_ref().filter(|next| next.r#type == "switch") else {
            return Ok(json!({"value": null}));
        };
        let conditions = next.conditions.as_deref().unwrap_or_default();
        ensure!(
            conditions.len() == placed.node.followers().count(),
            "its `conditions` and `nodes` differ in number"
        );
        let mut cases = Vec::new();
        for (condition, follower) in conditions.iter().zip(placed.node.followers()) {
            let python = match condition {
                Value::Bool(holds) => if *holds { "True" } else { "False" }.to_owned(),
                other => other.as_str().map_or_else(|| other.to_string(), str::to_owned),
            };
            let when = condition::translate(&python, &mut |_, key| {
                Ok(self.read(key, &placed.ancestors, format!("input{}", field(key, false))))
            })?;
            cases.push(json!({"when": expression(&when), "steps": [{"value": literal(follower)}]}));
        }
        Ok(json!({"switch": cases}))
    }

    /// Returns the CEL for a key's latest value from the nodes in `among`. Functions put keys that
    /// they do not declare, so any of these may have written it.
    fn read(&mut self, key: &str, among: &BTreeSet<usize>, otherwise: String) -> String {
        self.exposed.insert(key.into());
        let all = among
            .iter()
            .map(|index| &self.nodes[*index])
            .filter(|placed| !placed.node.is_virtual());
        let declares =
            |placed: &&PlannedWorkflow| placed.node.outputs().any(|(name, _)| name == key);
        let writers = all.rev().filter(|placed| self.folders.has_code() || declares(placed));
        let latest_first = writers.map(|placed| &*placed.id).collect::<Vec<_>>().join(", ");
        let (is_there, read) = (field(key, true), field(key, false));
        format!(
            "[{latest_first}].flatten().filter(each, each.?put{is_there}.hasValue())[?0].put{read}.orValue({otherwise})"
        )
    }

    fn output(&mut self, name: &str, key: &Key) -> String {
        let parameter = key.value.as_ref().map_or(name, |origin| &origin.parameter);
        let given = format!("input{}.orValue(null)", field(parameter, true));
        let named = self.nodes.iter().position(|placed| {
            key.value.as_ref().is_some_and(|origin| origin.function == placed.node.name)
        });
        match named
            .map(|index| &self.nodes[index])
            .filter(|placed| !placed.is_optional && placed.splitter.is_none())
        {
            Some(placed) if placed.node.outputs().any(|(name, _)| name == parameter) => {
                self.exposed.insert(parameter.into());
                format!("{}.put{}", placed.id, field(parameter, false))
            }
            _ => self.read(parameter, &(0..self.nodes.len()).collect(), given),
        }
    }

    fn each_item(&mut self, placed: &PlannedWorkflow, splitter: &PlannedWorkflow) -> Result<Value> {
        ensure!(
            splitter.splitter.is_none(),
            "a `foreach` inside a `foreach` cannot be carried over"
        );
        let lists: Vec<&String> = splitter
            .node
            .outputs()
            .filter(|(_, key)| key.r#type == "keys")
            .map(|(name, _)| name)
            .collect();
        let Some(first) = lists.first() else {
            bail!("`{}` leads by `foreach`, but has no output of type `keys`", splitter.node.name)
        };
        self.exposed.extend(lists.iter().map(|name| (*name).clone()));
        let list = |name: &str| format!("{}.put{}", splitter.id, field(name, false));
        let (item, index) = (
            self.draft.id(&format!("{}_item", placed.id)),
            self.draft.id(&format!("{}_index", placed.id)),
        );
        let items = lists.iter().map(|name| {
            (
                literal(name),
                expression(&if name == first {
                    item.clone()
                } else {
                    format!("{}[{index}]", list(name))
                }),
            )
        });
        let call = self.call(placed, items.collect())?;
        let call = named(&self.draft.id(&format!("{}_each", placed.id)), &[], call);
        let all = match splitter.is_optional && !placed.is_optional {
            true => format!("{}.?put{}.orValue([])", splitter.id, field(first, true)),
            false => list(first),
        };
        Ok(json!({"foreach": expression(&all), "as": item, "index": index, "steps": [call]}))
    }

    fn call(&mut self, placed: &PlannedWorkflow, items: Value) -> Result<Value> {
        let (node, calls) = (&placed.node, if items.is_null() { 1 } else { placed.node.calls() });
        let ancestors = placed
            .ancestors
            .iter()
            .map(|index| &self.nodes[*index])
            .filter(|placed| !placed.node.is_virtual());
        if !self.folders.has_code() {
            return self.draft.stand_in(StandIn {
                calls,
                ..stand_in(placed, &ancestors.collect::<Vec<_>>(), self.nodes)
            });
        }
        let declared = json!({
            "name": node.name,
            "input": node.inputs().collect::<IndexMap<_, _>>(),
            "output": node.outputs().collect::<IndexMap<_, _>>(),
            "runtime": node.runtime.unwrap_or(0.0),
        });
        let function = self.folders.add(
            &placed.id,
            node.source.as_ref().unwrap_or(&node.name),
            declared,
            self.draft,
        )?;
        let after: Vec<Value> = ancestors.map(|placed| expression(&placed.id)).collect();
        let mut with = json!({"input": expression("input"), "after": after});
        (!items.is_null()).then(|| with["items"] = items);
        // The declared sizes are those of all its items together.
        let bytes = node.outputs().filter_map(|(_, key)| key.size).sum::<f64>() / f64::from(calls);
        Ok(
            json!({"call": function, "with": with, "estimate": estimate(node.runtime.unwrap_or(0.0).max(0.0), bytes as u64, calls)}),
        )
    }
}

fn stand_in(
    placed: &PlannedWorkflow,
    ancestors: &[&PlannedWorkflow],
    all: &[PlannedWorkflow],
) -> StandIn {
    let (node, mut task) = (&placed.node, StandIn::default());
    task.seconds = node.runtime.unwrap_or(0.0);
    let mut after = BTreeSet::new();
    for (name, key) in node.inputs() {
        let parameter = key.value.as_ref().map_or(name, |origin| &origin.parameter);
        let is_given = key.value.as_ref().is_some_and(|origin| origin.function == "INPUT");
        let writes_it = |placed: &&&PlannedWorkflow| {
            !is_given && placed.node.outputs().any(|(name, _)| name == parameter)
        };
        let writers: Vec<&&PlannedWorkflow> = ancestors.iter().filter(writes_it).collect();
        after.extend(writers.iter().map(|placed| placed.id.clone()));
        match writers.iter().any(|placed| !placed.is_optional)
            || placed.is_optional && !writers.is_empty()
        {
            true => task.reads.push(parameter.clone()),
            false => task.makes_up.push((parameter.clone(), key.size.unwrap_or(0.0))),
        }
    }
    let items = all
        .iter()
        .find(|other| other.splitter.is_some_and(|splitter| all[splitter].id == placed.id));
    for (name, key) in node.outputs() {
        match &*key.r#type {
            "keys" => task.lists.push((name.clone(), items.map_or(1, |each| each.node.calls()))),
            _ => task.writes.push((name.clone(), key.size.unwrap_or(0.0))),
        }
    }
    StandIn { after: after.into_iter().collect(), ..task }
}
