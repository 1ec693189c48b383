//! WfFormat 1.0 to 1.5. Each task becomes a stand-in, in one `parallel`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, anyhow, bail, ensure};
use petgraph::graph::{DiGraph, NodeIndex};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::draft::{Draft, StandIn, expression, field, literal, named};

/// The unwanted bytes in a step's value from which a `value` step picks out a reader's files where
/// they are. Otherwise the value goes whole to each node that reads it.
const WORTH_PICKING_BYTES: f64 = 1e6;

#[derive(Deserialize)]
struct Trace {
    name: Option<String>,
    workflow: Body,
}

#[derive(Deserialize)]
struct Body {
    #[serde(alias = "jobs")]
    tasks: Option<Vec<Task>>,
    specification: Option<Part>,
    execution: Option<Part>,
}

#[derive(Deserialize)]
struct Part {
    tasks: Vec<Task>,
    #[serde(default)]
    files: Vec<File>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Task {
    id: Option<String>,
    name: Option<String>,
    runtime: Option<f64>,
    runtime_in_seconds: Option<f64>,
    #[serde(default)]
    parents: Vec<String>,
    #[serde(default)]
    children: Vec<String>,
    #[serde(default)]
    files: Vec<File>,
    #[serde(default)]
    input_files: Vec<String>,
    #[serde(default)]
    output_files: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    id: Option<String>,
    name: Option<String>,
    link: Option<String>,
    size: Option<f64>,
    size_in_bytes: Option<f64>,
}

impl File {
    fn sized(&self) -> (String, f64) {
        (
            self.id.clone().or(self.name.clone()).unwrap_or_default(),
            self.size_in_bytes.or(self.size).unwrap_or(0.0),
        )
    }
}

impl Task {
    fn seconds(&self) -> Option<f64> {
        self.runtime_in_seconds.or(self.runtime)
    }

    /// Returns the task's id and name. Other tasks refer to it by the first, or else by the second.
    fn names(&self, has_ids: bool) -> [&Option<String>; 2] {
        if has_ids { [&self.id, &self.name] } else { [&self.name, &self.id] }
    }

    /// Returns the task's input or output files, with their sizes.
    fn files(&self, link: &str, sizes: &HashMap<String, f64>) -> Result<Vec<(String, f64)>> {
        let own = self
            .files
            .iter()
            .filter(|file| file.link.as_deref() == Some(link))
            .map(|file| Ok(file.sized()));
        let listed = if link == "input" { &self.input_files } else { &self.output_files };
        let sized = |id: &String| {
            Ok((id.clone(), *sizes.get(id).ok_or_else(|| anyhow!("`files` lacks `{id}`"))?))
        };
        own.chain(listed.iter().map(sized)).collect()
    }
}

pub(crate) fn convert(text: &str, draft: &mut Draft) -> Result<()> {
    let Trace { name, workflow } =
        serde_json::from_str(text).context("it is not a WfFormat trace")?;
    name.into_iter().for_each(|name| draft.name = name);
    let (tasks, files, has_ids) = match (workflow.specification, workflow.tasks) {
        (Some(Part { tasks, files }), _) => (tasks, files, true),
        (None, Some(tasks)) => (tasks, Vec::new(), false),
        (None, None) => bail!("its `workflow` has no `specification`, `tasks` or `jobs`"),
    };
    let sizes: HashMap<String, f64> = files.iter().map(File::sized).collect();
    let executed = workflow.execution.iter().flat_map(|part| &part.tasks);
    let times: HashMap<_, _> =
        executed.filter_map(|task| task.id.as_ref().zip(task.seconds())).collect();
    let (labels, graph) = link(&tasks, has_ids)?;
    let ids: Vec<String> = labels.iter().map(|label| draft.id(label)).collect();
    let at = |index: usize| format!("at the task `{}`", labels[index]);
    let outputs = tasks
        .iter()
        .enumerate()
        .map(|(index, task)| task.files("output", &sizes).with_context(|| at(index)));
    let outputs = outputs.collect::<Result<Vec<_>>>()?;
    let mut writers: HashMap<&str, BTreeSet<usize>> = HashMap::new();
    for (index, files) in outputs.iter().enumerate() {
        files.iter().for_each(|(file, _)| _ = writers.entry(file).or_default().insert(index));
    }

    let (mut steps, mut untimed, mut unordered) = (Vec::new(), 0, 0);
    let mut picks = HashMap::new();
    for (index, task) in tasks.iter().enumerate() {
        let seconds = task.seconds().or_else(|| times.get(task.id.as_ref()?).copied());
        untimed += usize::from(seconds.is_none());
        let mut stand_in = StandIn {
            seconds: seconds.unwrap_or(0.0),
            writes: outputs[index].clone(),
            ..StandIn::default()
        };
        let mut after: BTreeMap<usize, BTreeSet<String>> = BTreeMap::new();
        for (file, size) in task.files("input", &sizes).with_context(|| at(index))? {
            let candidates = writers.get(&*file);
            match candidates.and_then(|candidates| nearest_ancestor(&graph, index, candidates)) {
                Some(writer) => {
                    after.entry(writer).or_default().insert(file.clone());
                    stand_in.reads.push(file);
                }
                None => {
                    unordered += usize::from(candidates.is_some_and(|all| !all.contains(&index)));
                    stand_in.makes_up.push((file, size));
                }
            }
        }
        for (&writer, files) in &after {
            let unread = outputs[writer].iter().filter(|(file, _)| !files.contains(file));
            if unread.map(|(_, size)| size * draft.scales.size).sum::<f64>() < WORTH_PICKING_BYTES {
                stand_in.after.push(ids[writer].clone());
                continue;
            }
            let picked = picks.entry((writer, files.clone())).or_insert_with(|| {
                let (id, read) = (draft.id(&format!("from_{}", ids[writer])), |file: &str| {
                    format!("{}.put{}", ids[writer], field(file, false))
                });
                let put: Value =
                    files.iter().map(|file| (literal(file), expression(&read(file)))).collect();
                steps.push(named(&id, &[], json!({"value": {"put": put}})));
                id
            });
            stand_in.after.push(picked.clone());
        }
        let parents: BTreeSet<usize> =
            graph.neighbors(NodeIndex::new(index)).map(NodeIndex::index).collect();
        let needs: Vec<&str> = parents
            .iter()
            .filter(|parent| !after.contains_key(parent))
            .map(|parent| &*ids[*parent])
            .collect();
        steps.push(named(
            &ids[index],
            &needs,
            draft.stand_in(stand_in).with_context(|| at(index))?,
        ));
    }
    draft
        .warnings
        .extend((untimed > 0).then(|| format!("{untimed} tasks have no run time, and take none")));
    draft.warnings.extend((unordered > 0).then(|| {
        format!("{unordered} inputs are written by no ancestor of their task, and are made up")
    }));
    draft.output.insert("tasks".into(), tasks.len().into());
    draft.steps.push(json!({"parallel": steps}));
    Ok(())
}

/// Returns each task's label, and a graph with edges from each task to its parents.
fn link(tasks: &[Task], has_ids: bool) -> Result<(Vec<&str>, DiGraph<(), ()>)> {
    let mut known: HashMap<&str, BTreeSet<usize>> = HashMap::new();
    for rank in 0..2 {
        let named = tasks
            .iter()
            .enumerate()
            .filter_map(|(index, task)| Some((task.names(has_ids)[rank].as_deref()?, index)));
        let new: Vec<_> = named.filter(|(name, _)| !known.contains_key(name)).collect();
        new.into_iter().for_each(|(name, index)| _ = known.entry(name).or_default().insert(index));
    }
    let labels = tasks.iter().map(|task| {
        task.names(has_ids)
            .into_iter()
            .find_map(Option::as_deref)
            .context("a task has no `name` or `id`")
    });
    let (labels, mut graph) = (labels.collect::<Result<Vec<_>>>()?, DiGraph::new());
    tasks.iter().for_each(|_| _ = graph.add_node(()));
    for (index, task) in tasks.iter().enumerate() {
        let find = |name: &String| {
            let found = known
                .get(name.as_str())
                .ok_or_else(|| anyhow!("`{}` names `{name}`, which is no task", labels[index]))?;
            ensure!(
                found.len() == 1,
                "`{}` names `{name}`, as {} tasks are called",
                labels[index],
                found.len()
            );
            Ok(NodeIndex::new(found.first().copied().unwrap_or_default()))
        };
        for parent in &task.parents {
            graph.add_edge(NodeIndex::new(index), find(parent)?, ());
        }
        for child in &task.children {
            graph.add_edge(find(child)?, NodeIndex::new(index), ());
        }
    }
    petgraph::algo::toposort(&graph, None)
        .map_err(|cycle| anyhow!("`{}` is in a cycle", labels[cycle.node_id().index()]))?;
    Ok((labels, graph))
}

fn nearest_ancestor(
    graph: &DiGraph<(), ()>,
    task: usize,
    among: &BTreeSet<usize>,
) -> Option<usize> {
    let (task, is_wanted) = (NodeIndex::new(task), |node: &usize| among.contains(node));
    let mut parents = among.iter().copied().filter(|writer| {
        graph
            .find_edge_undirected(NodeIndex::new(*writer), task)
            .is_some_and(|(_, way)| way == petgraph::Incoming)
    });
    parents.next().or_else(|| {
        let mut walk = petgraph::visit::Bfs::new(graph, task);
        std::iter::from_fn(|| walk.next(graph)).skip(1).map(NodeIndex::index).find(is_wanted)
    })
}
