//! Greedy grouping: merge the ends of the critical path's heaviest edge, until none can merge.

use std::collections::{BTreeMap, BTreeSet};

use levada_proto::OpId;

use crate::Node;
use crate::demand::{Demand, overflow};
use crate::shape::{HOP_SECONDS, WeightedGraph};

/// The least that spreading a `foreach` must save: a fraction of its time, and seconds.
const WORTH_SPREADING: (f64, f64) = (0.2, 0.002);

/// A group that has no nodes yet.
#[derive(Clone, Default)]
pub(crate) struct UnplacedGroup {
    pub steps: Vec<usize>,
    pub demand: Demand,
    /// If the group is spread: the depth of its `foreach`, and the number of its partitions.
    pub spread: Option<(u32, usize)>,
}

/// Why the ends of an edge were merged (`Critical`, `OneForeach`) or kept apart (all others).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Verdict {
    Critical,
    OneForeach,
    Slots {
        instances: f64,
        memory_bytes: f64,
    },
    Quota {
        bytes: f64,
    },
    Rivals(usize, usize),
    /// No node meets the needs of both.
    Needs,
    Spread,
    Slower,
}

pub(crate) struct Merged {
    /// The groups. One that was merged into another is empty.
    pub groups: Vec<UnplacedGroup>,
    /// The verdict on each edge, or `None` if the edge was never considered.
    pub verdicts: Vec<Option<Verdict>>,
    pub path_seconds: f64,
}

struct Merger<'a> {
    shape: &'a WeightedGraph<'a>,
    merged: Merged,
    group_of: Vec<usize>,
    /// The time that each edge takes, which is zero once its ends are in one group.
    edge_seconds: Vec<f64>,
    /// True for each edge between two steps that has no verdict yet.
    open: Vec<bool>,
    /// True for each vertex whose value is already counted in its clump's `stored_bytes`.
    counted: Vec<bool>,
    widest: &'a Node,
}

pub(crate) fn along_critical_path(shape: &WeightedGraph) -> Merged {
    let steps = 0..shape.steps.len();
    let alone = |step| UnplacedGroup {
        steps: vec![step],
        demand: Demand::of_step(shape, step),
        spread: None,
    };
    let ends = (0..shape.edges.len()).map(|edge| shape.ends(edge));
    let apart = shape.edges.iter().zip(ends.clone());
    let mut merger = Merger {
        shape,
        merged: Merged {
            groups: steps.clone().map(alone).collect(),
            verdicts: vec![None; shape.edges.len()],
            path_seconds: f64::INFINITY,
        },
        group_of: steps.clone().collect(),
        edge_seconds: apart
            .map(|(edge, [from, to])| if from == to { 0.0 } else { edge.seconds })
            .collect(),
        open: ends.map(|[from, to]| from.zip(to).is_some() && from != to).collect(),
        counted: vec![false; shape.vertices.len()],
        widest: shape.nodes.iter().max_by_key(|node| node.capacity.cores).expect("there is a node"),
    };
    merger.spread_heavy_blocks();
    merger.unite_blocks();
    let partitions =
        |step: usize| merger.merged.groups[merger.group_of[step]].spread.map_or(1, |s| s.1);
    let spans: Vec<f64> =
        steps.map(|step| shape.span(step, merger.widest, partitions(step))).collect();
    loop {
        let (seconds, mut path) = shape.critical_path(&spans, &merger.edge_seconds);
        merger.merged.path_seconds = seconds;
        path.retain(|edge| merger.open[*edge]);
        // Refusals are final, as groups only grow, so the path stands until an edge merges.
        loop {
            let heavier = |a: &usize, b: &usize| {
                shape.edges[path[*a]].bytes.total_cmp(&shape.edges[path[*b]].bytes)
            };
            let Some(heaviest) = (0..path.len()).max_by(heavier) else { return merger.merged };
            let [Some(from), Some(to)] = shape.ends(path.swap_remove(heaviest)) else { continue };
            if merger.try_merge(from, to, Verdict::Critical) {
                break;
            }
            path.retain(|edge| merger.open[*edge]);
        }
    }
}

impl Merger<'_> {
    /// Returns the steps inside each `foreach` that has `depth` others around it.
    fn blocks(&self, depth: usize) -> BTreeMap<OpId, Vec<usize>> {
        let mut blocks: BTreeMap<OpId, Vec<usize>> = BTreeMap::new();
        for (index, step) in self.shape.steps.iter().enumerate() {
            if let Some(block) = self.shape.workflow.graph.foreach_at(step.op, depth) {
                blocks.entry(block).or_default().push(index);
            }
        }
        blocks
    }

    fn unite_blocks(&mut self) {
        for steps in self.blocks(0).into_values() {
            for pair in steps.windows(2) {
                self.try_merge(pair[0], pair[1], Verdict::OneForeach);
            }
        }
    }

    fn spread_heavy_blocks(&mut self) {
        let mut depth = 0;
        while let blocks = self.blocks(depth as usize)
            && !blocks.is_empty()
        {
            for (block, steps) in blocks {
                if let Some(partitions) =
                    self.partitions_worth_having(block, depth as usize, &steps)
                {
                    for pair in steps.windows(2) {
                        self.merge(
                            self.group_of[pair[0]],
                            self.group_of[pair[1]],
                            Verdict::OneForeach,
                        );
                    }
                    self.merged.groups[self.group_of[steps[0]]].spread = Some((depth, partitions));
                }
            }
            depth += 1;
        }
    }

    /// Returns how many partitions a `foreach` should have, or `None` if spreading does not pay.
    fn partitions_worth_having(&self, block: OpId, depth: usize, steps: &[usize]) -> Option<usize> {
        let (shape, graph) = (self.shape, &self.shape.workflow.graph);
        let mut demand = Demand::default();
        for step in steps {
            let clump = &self.merged.groups[self.group_of[*step]];
            if clump.spread.is_some() || demand.rivalries(shape, &clump.demand).next().is_some() {
                return None;
            }
            demand.add(shape, &clump.demand);
        }
        if demand.fit_nodes(shape).len() < 2 {
            return None;
        }
        // Only calls are measured, so the number of items comes from the calls directly inside.
        let own = steps.iter().map(|step| &shape.steps[*step]);
        let own = own.filter(|step| graph.foreach_at(step.op, depth + 1).is_none());
        let items = own.map(|step| step.calls).reduce(f64::max).unwrap_or(f64::MAX).ceil() as usize;
        let borders = shape.edges.iter().filter(|edge| shape.crosses(edge, block));
        let moving =
            borders.map(|edge| edge.seconds - HOP_SECONDS).sum::<f64>() + 2.0 * HOP_SECONDS;
        let span = |partitions| {
            steps.iter().map(|step| shape.span(*step, self.widest, partitions)).sum::<f64>()
        };
        let most = demand.node_limit(shape).min(items);
        let partitions = (2..=most).find(|partitions| span(*partitions) <= span(most) * 1.05)?;
        let saved = span(1) - span(partitions) - moving;
        (saved > span(1) * WORTH_SPREADING.0 && saved > WORTH_SPREADING.1).then_some(partitions)
    }

    fn try_merge(&mut self, one: usize, other: usize, why: Verdict) -> bool {
        let (a, b) = (self.group_of[one], self.group_of[other]);
        if a == b {
            return false;
        }
        let refusal = self.refusal(a, b);
        match refusal {
            Some(refusal) => self.close(&self.edges_between(a, b), refusal),
            None => self.merge(a, b, why),
        }
        refusal.is_none()
    }

    /// Returns why two clumps must stay apart, or `None` if they may merge.
    fn refusal(&self, a: usize, b: usize) -> Option<Verdict> {
        let (shape, one, other) = (self.shape, &self.merged.groups[a], &self.merged.groups[b]);
        if one.spread.or(other.spread).is_some() {
            return Some(Verdict::Spread);
        }
        if let Some((ours, theirs)) = one.demand.rivalries(shape, &other.demand).next() {
            return Some(Verdict::Rivals(ours, theirs));
        }
        let mut both = one.demand.clone();
        both.add(shape, &other.demand);
        let has_devices =
            |node: &&Node| one.demand.missing_devices(shape, &other.demand, node) == 0;
        let nodes = both.fit_nodes(shape).into_iter().map(|node| &shape.nodes[node]);
        let nodes = Vec::from_iter(nodes.filter(has_devices));
        if nodes.is_empty() {
            return Some(Verdict::Needs);
        }
        both.stored_bytes += self.newly_stored(&self.edges_between(a, b));
        let Demand { instances, memory_bytes, stored_bytes, work, .. } =
            match both.nodes_needed(shape) {
                1 => both,
                nodes => both.share(shape, nodes, false),
            };
        let fits = |bytes| {
            nodes.iter().any(|node| overflow(node, (instances, memory_bytes), bytes) == 0.0)
        };
        if !fits(0.0) {
            Some(Verdict::Slots { instances, memory_bytes })
        } else if !fits(stored_bytes) {
            Some(Verdict::Quota { bytes: stored_bytes })
        } else {
            let slower =
                shape.nodes.len() > 1 && work / self.widest.width() > self.merged.path_seconds;
            slower.then_some(Verdict::Slower)
        }
    }

    fn merge(&mut self, a: usize, b: usize, why: Verdict) {
        let between = self.edges_between(a, b);
        let stored_bytes = self.newly_stored(&between);
        self.close(&between, why);
        for edge in between {
            self.edge_seconds[edge] = 0.0;
            let edge = &self.shape.edges[edge];
            self.counted[edge.from] |= edge.stored_bytes() > 0.0;
        }
        let (small, large) = self.by_size(a, b);
        let UnplacedGroup { steps, demand, .. } = std::mem::take(&mut self.merged.groups[small]);
        steps.iter().for_each(|step| self.group_of[*step] = large);
        let large = &mut self.merged.groups[large];
        large.steps.extend(steps);
        large.demand.add(self.shape, &demand);
        large.demand.stored_bytes += stored_bytes;
    }

    fn close(&mut self, edges: &[usize], verdict: Verdict) {
        for edge in edges {
            self.open[*edge] = false;
            self.merged.verdicts[*edge] = Some(verdict);
        }
    }

    /// Returns the bytes that merging these edges adds to the store. A value counts once, however
    /// many steps read it.
    fn newly_stored(&self, edges: &[usize]) -> f64 {
        let mut seen = BTreeSet::new();
        let edges = edges.iter().map(|edge| &self.shape.edges[*edge]);
        let new = edges.filter(|edge| {
            edge.stored_bytes() > 0.0 && !self.counted[edge.from] && seen.insert(edge.from)
        });
        new.map(|edge| edge.bytes).sum()
    }

    fn edges_between(&self, a: usize, b: usize) -> Vec<usize> {
        let (small, large) = self.by_size(a, b);
        let edges =
            self.merged.groups[small].steps.iter().flat_map(|step| &self.shape.incident[*step]);
        let reaches = |edge: &usize| {
            self.shape.ends(*edge).into_iter().flatten().any(|step| self.group_of[step] == large)
        };
        edges.copied().filter(reaches).collect()
    }

    fn by_size(&self, a: usize, b: usize) -> (usize, usize) {
        let size = |clump: usize| self.merged.groups[clump].steps.len();
        if size(a) < size(b) { (a, b) } else { (b, a) }
    }
}
