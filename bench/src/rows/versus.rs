//! Levada and its peers on one workload. They take turns, so that a host whose speed drifts
//! treats all alike, and none runs while another is measured.

use anyhow::{Context, Result};
use levada_rig::Containerd;

use super::OTHER_BUILD;
use crate::effort::pick;
use crate::report::Target::{RatioAtLeast, RatioAtMost};
use crate::report::{Report, Target};
use crate::rig::peers::Peer;
use crate::rig::{self, Levada, Variant};
use crate::samples::{Figure, Summary};
use crate::workload::{CHAIN10, FAN32, SELDOM, THROUGHPUT, Workload};

const PINS: &str = include_str!("../../../xtask/requirements/bench.txt");
const EVERY_PEER: &[Peer] = &[Peer::RayCompiled, Peer::RayTasks, Peer::Temporal];

pub struct Contest {
    /// Levada's ways to do it, each with its target against Ray Compiled Graphs.
    ways: &'static [(Workload, Target)],
    peers: &'static [Peer],
    /// The durabilities that are set against Temporal, and how many times faster each should be.
    durable: &'static [(&'static str, Option<f64>)],
    /// The target against Ray Compiled Graphs at default durability.
    by_default: Option<Target>,
}

pub const CHAIN: Contest = Contest {
    durable: &[("run", Some(30.0)), ("step", Some(10.0))],
    by_default: Some(RatioAtMost(0.5)),
    ..Contest::of(&[(CHAIN10, RatioAtMost(0.25))])
};
pub const SELDOM_CHAIN: Contest =
    Contest { peers: &[Peer::RayCompiled], ..Contest::of(&[(SELDOM, RatioAtMost(0.5))]) };
pub const FAN: Contest = Contest::of(&[(FAN32, RatioAtMost(0.25))]);
pub const RATE: Contest = Contest::of(&[(THROUGHPUT, RatioAtLeast(12.0))]);
pub const PASS_1M: Contest = Contest::of(&[
    (Workload::passing(1).of("array"), RatioAtMost(1.0)),
    (Workload::passing(1), RatioAtMost(1.0)),
]);
pub const PASS_64M: Contest = Contest {
    // Temporal refuses a value of that size.
    peers: &[Peer::RayCompiled, Peer::RayTasks],
    ..Contest::of(&[
        (Workload::passing(64).of("array"), RatioAtMost(1.0)),
        (Workload::passing(64), RatioAtMost(0.5)),
    ])
};

/// Levada, set up in one way.
struct Side {
    name: String,
    levada: Levada,
    folder: Variant,
    workload: Workload,
    against: Vec<(Peer, Option<Target>)>,
    rounds: Vec<Summary>,
}

impl Side {
    fn new(levada: &Levada, workload: Workload, durability: &str, how: &str) -> Result<Self> {
        let Workload { workflow, .. } = workload;
        Ok(Self {
            name: format!("{workflow}, {how}"),
            levada: levada.clone(),
            folder: Variant::with_durability(workflow, workflow, durability)?,
            workload,
            against: vec![(Peer::RayCompiled, None)],
            rounds: Vec::new(),
        })
    }

    fn take_turn(&mut self) -> Result<()> {
        let measure = |dev: &rig::Dev| rig::measure(&dev.api, self.workload);
        let round =
            self.levada.with_dev(&[self.folder.path()], measure).context(self.name.clone())?;
        self.rounds.push(shown(&self.name, round));
        Ok(())
    }
}

impl Contest {
    const fn of(ways: &'static [(Workload, Target)]) -> Self {
        Self { ways, peers: EVERY_PEER, durable: &[("run", None)], by_default: None }
    }

    pub fn hold(
        &self,
        name: &str,
        levada: &Levada,
        has_peers: bool,
        report: &mut Report,
    ) -> Result<()> {
        let containerd = Containerd::start_online();
        let mut sides = self.sides(levada, containerd.as_ref())?;
        let mut peers: Vec<_> =
            self.peers.iter().filter(|_| has_peers).map(|peer| (*peer, Ok(Vec::new()))).collect();
        for round in 0..pick(5, 1) {
            // The closest peer comes straight after the sides that are judged against it.
            let (judged, others) = sides.split_at_mut(self.ways.len());
            let (closest, far) = peers.split_at_mut(has_peers.into());
            judged.iter_mut().try_for_each(Side::take_turn)?;
            closest.iter_mut().try_for_each(|peer| take_turn(peer, name))?;
            others.iter_mut().try_for_each(Side::take_turn)?;
            far.iter_mut().filter(|_| round % 2 == 0).try_for_each(|peer| take_turn(peer, name))?;
        }
        for side in &sides {
            for &(peer, target) in &side.against {
                let Some((_, Ok(rounds))) = peers.iter().find(|(known, _)| *known == peer) else {
                    continue;
                };
                let row = report.row(&side.name, self.unit(), self.figure(&side.rounds));
                row.beside(peer.name(), self.figure(rounds)).target(target);
            }
            if peers.iter().all(|(_, rounds)| rounds.is_err()) {
                report.row(&side.name, self.unit(), self.figure(&side.rounds));
            }
        }
        for (peer, why) in
            peers.iter().filter_map(|(peer, rounds)| Some((peer, rounds.as_ref().err()?)))
        {
            report.note(format!("{} was skipped: {why}.", peer.name()));
        }
        Ok(())
    }

    pub fn between_builds(
        &self,
        levada: &Levada,
        other: &Levada,
        report: &mut Report,
    ) -> Result<()> {
        for (&(workload, _), durability) in
            self.ways.iter().flat_map(|way| [(way, "none"), (way, "run")])
        {
            let side = |levada| {
                Side::new(levada, workload, durability, &format!("durability {durability}"))
            };
            let mut sides = [side(levada)?, side(other)?];
            for round in 0..pick(7, 1) {
                [round % 2, 1 - round % 2].into_iter().try_for_each(|at| sides[at].take_turn())?;
            }
            let [ours, theirs] = sides.each_ref().map(|side| self.figure(&side.rounds));
            report.row(&sides[0].name, self.unit(), ours).beside(OTHER_BUILD, theirs);
        }
        Ok(())
    }

    /// First those with `durability: none` and processes.
    fn sides(&self, levada: &Levada, containerd: Option<&Containerd>) -> Result<Vec<Side>> {
        let mut sides = Vec::new();
        for &(workload, target) in self.ways {
            let against = vec![(Peer::RayCompiled, Some(target)), (Peer::RayTasks, None)];
            sides.push(Side { against, ..Side::new(levada, workload, "none", "durability none")? });
        }
        for &(workload, _) in self.ways {
            for &(durability, times) in self.durable {
                let side = sides.push_mut(Side::new(
                    levada,
                    workload,
                    durability,
                    &format!("durability {durability}"),
                )?);
                side.against[0].1 = self.by_default.filter(|_| durability == "run");
                side.against.push((Peer::Temporal, times.map(|times| RatioAtMost(1.0 / times))));
            }
            let Some(containerd) = containerd else { continue };
            let side =
                Side::new(&levada.in_containers(containerd), workload, "none", "in containers")?;
            if self.ways.len() > 1 {
                let numpy: String =
                    PINS.split_inclusive('\n').filter(|pin| pin.starts_with("numpy")).collect();
                std::fs::write(rig::folder(side.folder.path()).join("requirements.txt"), numpy)?;
            }
            sides.push(side);
        }
        Ok(sides)
    }

    fn is_rate(&self) -> bool {
        self.ways[0].0.in_flight > 1
    }

    fn unit(&self) -> &'static str {
        if self.is_rate() { "runs/s" } else { "ms" }
    }

    fn figure(&self, rounds: &[Summary]) -> Figure {
        if self.is_rate() { Figure::rate(rounds) } else { Figure::latency(rounds) }
    }
}

/// A peer's rounds, or why it cannot run here.
fn take_turn(
    (peer, rounds): &mut (Peer, Result<Vec<Summary>, String>),
    workload: &str,
) -> Result<()> {
    if let Ok(earlier) = rounds {
        match peer.measure(workload).context(peer.name())? {
            Ok(round) => earlier.push(shown(peer.name(), round)),
            Err(why) => *rounds = Err(why),
        }
    }
    Ok(())
}

fn shown(name: &str, round: Summary) -> Summary {
    let Summary { median_ms, p99_ms, runs_per_second } = round;
    eprintln!(
        "  {name:<28} {median_ms:>8.3} ms, p99 {p99_ms:>8.3} ms, {runs_per_second:>6.0} runs/s"
    );
    round
}
