//! What can be measured. Each experiment fills one table.

mod bulk;
mod cold;
mod cores;
mod cpu;
mod database;
mod durability;
mod everyday;
mod floor;
mod growth;
mod hop;
mod idle;
mod moving;
mod observing;
mod overload;
mod paced;
mod pairs;
mod paper;
mod partition;
mod probes;
mod sharing;
mod stalls;
mod start;
mod versus;
mod words;

use anyhow::Result;
pub use floor::echo;

use crate::options::Options;
use crate::report::Report;
use crate::rig::Levada;

const OTHER_BUILD: &str = "the other build";

enum Method {
    Versus(&'static versus::Contest),
    Everyday(&'static everyday::Job),
    Alone(fn(&Levada, &mut Report) -> Result<()>),
    /// As `Alone`, and it is told whether to measure its peer too.
    WithPeer(fn(&Levada, bool, &mut Report) -> Result<()>),
    Paper(fn(&paper::Lab, &mut Report) -> Result<()>),
    /// As `Paper`, and it takes turns with the other build by itself.
    Paired(fn(&paper::Lab, Option<&Levada>, &mut Report) -> Result<()>),
}

pub struct Experiment {
    pub name: &'static str,
    method: Method,
}

const fn row(name: &'static str, method: Method) -> Experiment {
    Experiment { name, method }
}

pub const ALL: &[Experiment] = &[
    row("chain10", Method::Versus(&versus::CHAIN)),
    row("seldom", Method::Versus(&versus::SELDOM_CHAIN)),
    row("fan32", Method::Versus(&versus::FAN)),
    row("pass1m", Method::Versus(&versus::PASS_1M)),
    row("pass64m", Method::Versus(&versus::PASS_64M)),
    row("throughput", Method::Versus(&versus::RATE)),
    row("waits", Method::Everyday(&everyday::WAITING)),
    row("compute", Method::Everyday(&everyday::COMPUTING)),
    row("records", Method::Everyday(&everyday::PASSING_RECORDS)),
    row("table", Method::Everyday(&everyday::TABLES)),
    row("floor", Method::Alone(floor::measure)),
    row("hop", Method::Alone(hop::measure)),
    row("paced", Method::Alone(paced::measure)),
    row("cpu", Method::Alone(cpu::measure)),
    row("cores", Method::Alone(cores::measure)),
    row("bulk", Method::Alone(bulk::measure)),
    row("cold", Method::Alone(cold::measure)),
    row("start", Method::Alone(start::measure)),
    row("idle", Method::Alone(idle::measure)),
    row("overhead", Method::Paper(paper::overhead::measure)),
    row("store", Method::Paper(paper::data::store)),
    row("plans", Method::Paper(paper::data::plans)),
    row("links", Method::Paper(paper::data::links)),
    row("together", Method::Paper(paper::together::measure)),
    row("growth", Method::Alone(growth::measure)),
    row("messages", Method::Alone(growth::messages::measure)),
    row("controller", Method::Alone(growth::controller::measure)),
    row("partition", Method::Alone(partition::measure)),
    row("probes", Method::Alone(probes::measure)),
    row("observing", Method::Alone(observing::measure)),
    row("moving", Method::Alone(moving::measure)),
    row("durability", Method::Alone(durability::measure)),
    row("database", Method::WithPeer(database::dbos::measure)),
    row("takeover", Method::Alone(database::takeover::measure)),
    row("listing", Method::Alone(database::listing::measure)),
    row("behind", Method::Paired(paper::behind::measure)),
    row("overload", Method::Alone(overload::measure)),
    row("density", Method::Alone(sharing::density)),
    row("fairness", Method::Alone(sharing::fairness)),
    row("stalls", Method::Alone(stalls::measure)),
];

impl Experiment {
    pub fn measure(
        &self,
        levada: &Levada,
        other: Option<&Levada>,
        options: &Options,
        report: &mut Report,
    ) -> Result<()> {
        let has_peers = !options.no_peers && options.compare.is_none();
        match (&self.method, other) {
            (Method::Versus(contest), Some(other)) => contest.between_builds(levada, other, report),
            (Method::Versus(contest), None) => {
                contest.hold(self.name, levada, !options.no_peers, report)
            }
            (Method::Paired(measure), _) => match paper::Lab::new(levada, options, report)? {
                Some(lab) => measure(&lab, other, report),
                None => Ok(()),
            },
            (_, Some(other)) => {
                let mut its = Report::default();
                its.begin(self.name);
                self.measure(levada, None, options, report)?;
                self.measure(other, None, options, &mut its)?;
                report.compare(OTHER_BUILD, its);
                Ok(())
            }
            (Method::Everyday(job), None) => job.measure(levada, has_peers, report),
            (Method::WithPeer(measure), None) => measure(levada, has_peers, report),
            (Method::Alone(measure), None) => measure(levada, report),
            (Method::Paper(measure), None) => match paper::Lab::new(levada, options, report)? {
                Some(lab) => measure(&lab, report),
                None => Ok(()),
            },
        }
    }
}
