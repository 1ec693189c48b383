//! What the store and the plan save. Stand-ins do not sleep here, so a run is all movement.

use anyhow::{Result, ensure};

use super::subject::Subject;
use super::{Lab, settle};
use crate::effort::pick;
use crate::report::Report;
use crate::rig::{Cluster, Network, S3};
use crate::samples::Figure;

/// With their `--size-scale`, at which a run passes some tens of MB. The first two are the paper's.
const STAND_INS: &[(&str, f64)] = &[
    ("faasflow/cycles", 0.01),
    ("faasflow/genome", 0.1),
    ("wfformat/sarek-dirt02-001.json", 0.25),
    ("wfformat/srasearch-chameleon-10a-001.json", 0.003),
    ("wfformat/genome-200.json", 0.05),
    ("wfformat/cycles-1000.json", 0.003),
];
const HASHED_PORT: u16 = 7401;
const S3_ONLY_PORT: u16 = 7402;

pub fn store(lab: &Lab, report: &mut Report) -> Result<()> {
    let Some(s3) = start_s3(lab, report)? else { return Ok(()) };
    let subjects = subjects(lab, pick(STAND_INS.len(), 1))?;
    let ours = hashed(Cluster::start(lab.levada, &lab.network, HASHED_PORT, false)?, &subjects)?;
    let s3_only = s3_only(lab, &s3, &subjects)?;
    compare(&subjects, [&ours, &s3_only], ("", "S3 only"), pick(9, 1), report)?;
    ensure!(s3_only.metric_with("edge_bytes_total", "\"remote\"")? > 0.0, "S3 was not used");
    report.note("Both sides have hash plans.");
    Ok(())
}

pub fn plans(lab: &Lab, report: &mut Report) -> Result<()> {
    let (subjects, ours) = (subjects(lab, pick(STAND_INS.len(), 1))?, lab.cluster()?);
    settle(&ours, &subjects)?;
    let hash = hashed(Cluster::start(lab.levada, &lab.network, HASHED_PORT, false)?, &subjects)?;
    compare(&subjects, [&ours, &hash], ("", "a hash plan"), pick(11, 1), report)?;
    for Subject { name, .. } in &subjects {
        ensure!(hash.plan(name)?["strategy"] == "hash", "{name} has lost its hash plan");
        if ours.plan(name)?["strategy"] == "hash" {
            report.note(format!("The controller kept its hash plan for {name}."));
        }
    }
    Ok(())
}

pub fn links(lab: &Lab, report: &mut Report) -> Result<()> {
    let Some(s3) = start_s3(lab, report)? else { return Ok(()) };
    let mut subjects = subjects(lab, pick(2, 0))?;
    subjects.truncate(pick(subjects.len(), 1));
    let (ours, s3_only) = (lab.cluster()?, s3_only(lab, &s3, &subjects)?);
    lab.network.hold_links(100)?;
    settle(&ours, &subjects)?;
    for megabytes in pick(vec![100, 50, 25], vec![25]) {
        lab.network.hold_links(megabytes)?;
        let names = (&*format!(", at {megabytes} MB/s"), "S3 only, hash plan");
        compare(&subjects, [&ours, &s3_only], names, pick(10, 1), report)?;
    }
    report.note("Every node's link is held, each way. With so few runs, p99 is the slowest.");
    Ok(())
}

fn compare(
    subjects: &[Subject],
    clusters: [&Cluster; 2],
    (condition, other): (&str, &str),
    runs: usize,
    report: &mut Report,
) -> Result<()> {
    for subject in subjects {
        subject.take_turns(clusters, pick(2, 0))?;
        let label = format!("workflow=\"{}\"", subject.name);
        let before = clusters[0].metric_with("edge_bytes_total", &label)?;
        let [ours, theirs] =
            subject.take_turns(clusters, runs)?.map(|times| Figure::of_runs(&times));
        let passed = clusters[0].metric_with("edge_bytes_total", &label)? - before;
        let megabytes = passed / runs as f64 / 1e6;
        ensure!(megabytes >= 1.0, "the steps of {} pass next to no data", subject.name);
        let name = format!("{}, {megabytes:.0} MB{condition}", subject.name);
        report.row(name, "ms", ours).beside(other, theirs);
    }
    Ok(())
}

fn subjects(lab: &Lab, stand_ins: usize) -> Result<Vec<Subject>> {
    let imported = STAND_INS[..stand_ins].iter();
    let imported = imported.map(|(source, scale)| Subject::stand_ins(lab, source, 0.0, *scale));
    [Subject::word_count(lab), Subject::video()].into_iter().chain(imported).collect()
}

fn start_s3(lab: &Lab, report: &mut Report) -> Result<Option<S3>> {
    let s3 = S3::start(&lab.network.hub, (Network::HUB, 9000))?;
    s3.is_none().then(|| report.note(S3::MISSING));
    Ok(s3)
}

fn s3_only(lab: &Lab, s3: &S3, subjects: &[Subject]) -> Result<Cluster> {
    let levada = s3.as_only_store_of(lab.levada);
    hashed(Cluster::start(&levada, &lab.network, S3_ONLY_PORT, false)?, subjects)
}

fn hashed(cluster: Cluster, subjects: &[Subject]) -> Result<Cluster> {
    for subject in subjects {
        cluster.deploy(subject.without_estimates()?.path())?;
    }
    Ok(cluster)
}
