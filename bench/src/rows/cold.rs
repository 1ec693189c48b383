//! A run of one step whose function has no instance.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use levada_rig::Containerd;

use crate::effort::pick;
use crate::report::{Report, Target};
use crate::rig::{Api, Levada, Load};
use crate::samples::Figure;
use crate::workload::START;

const WORKFLOW: &str = "cold";

pub fn measure(levada: &Levada, report: &mut Report) -> Result<()> {
    let mut python = Command::new("python3");
    python.args(["-c", "print(1)"]);
    let [ours, bare] = take_turns(levada, |_| first_line_ms(&mut python))?;
    report.row("a process", "ms", ours).beside("`python3`", bare).target(Target::Under(30.0));

    let Some(containerd) = Containerd::start() else { return Ok(()) };
    // Levada pulls by digest, which leaves `ctr` no tag to run.
    containerd.ctr(&["images", "pull", "--plain-http", containerd.image()]);
    let [ours, bare] = take_turns(&levada.in_containers(&containerd), |turn| {
        let (fifos, id) =
            (tempfile::tempdir()?, format!("levada-cold-{}-{turn}", std::process::id()));
        let mut ctr = Command::new("ctr");
        ctr.arg("--address").arg(containerd.address()).args([
            "--namespace",
            "levada",
            "run",
            "--rm",
        ]);
        ctr.arg("--fifo-dir").arg(fifos.path()).args(["--net-host", "--cgroup", &format!("/{id}")]);
        first_line_ms(ctr.args([containerd.image(), &id, "python3", "-c", "print(1)"]))
    })?;
    report
        .row("a container", "ms", ours)
        .beside("`ctr run`", bare)
        .target(Target::RatioAtMost(1.2));
    report.note("What it is set beside prints one line from Python, and is timed until that line.");
    Ok(())
}

fn take_turns(levada: &Levada, mut bare_ms: impl FnMut(u32) -> Result<f64>) -> Result<[Figure; 2]> {
    levada.with_dev(&[WORKFLOW], |dev| {
        let (mut ours, mut bare) = (Vec::new(), Vec::new());
        for turn in 0..pick(21, 2) {
            ours.extend(cold_ms(&dev.api)?);
            bare.push(bare_ms(turn)?);
        }
        ensure!(2 * ours.len() >= bare.len(), "most runs found an instance");
        Ok([ours, bare].map(|times| Figure::of_runs(&times)))
    })
}

/// None if a new plan has warmed an instance meanwhile.
fn cold_ms(api: &Api) -> Result<Option<f64>> {
    let ended = api.connect()?.exchange(&api.invocation(WORKFLOW, r#"{"x":null}"#));
    ensure!(ended.is_err(), "the instance did not end");
    let began = Instant::now();
    while api.metric("instances{")? > 0.0 {
        if began.elapsed() > Duration::from_secs(2) {
            return Ok(None);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    // What is left of it is cleared away meanwhile.
    std::thread::sleep(crate::effort::seconds(0.3));
    let starts = api.metric("cold_starts_total")?;
    let run = Load::connect(api, START.of(WORKFLOW))?.drive(Duration::ZERO, 1)?;
    Ok((api.metric("cold_starts_total")? > starts).then(|| run.summary().median_ms))
}

fn first_line_ms(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let line = BufReader::new(child.stdout.as_mut().context("no stdout")?).lines().next();
    let took = began.elapsed();
    ensure!(
        child.wait()?.success() && line.transpose()?.as_deref() == Some("1"),
        "{command:?} failed"
    );
    Ok(took.as_secs_f64() * 1e3)
}
