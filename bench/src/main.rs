//! Internal to Levada: measures it beside Ray Compiled Graphs and beside a bare socket, and
//! prints one table. Start it with `cargo xtask bench`, which provides Ray and NumPy.
//!
//! A missed target is only reported. The exit status is 1 for a wrong result or a failure to run.

mod child;
mod durability;
mod floor;
mod growth;
mod http;
mod idle;
mod levada;
mod load;
mod moving;
mod options;
mod overload;
mod partition;
mod probes;
mod ray;
mod records;
mod report;
mod rounds;
mod samples;
mod start;
mod words;
mod workload;

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::levada::Levada;
use crate::options::Options;
use crate::report::Report;

/// The folder that holds `workflows` and `peers`.
const SOURCES: &str = env!("CARGO_MANIFEST_DIR");

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let outcome = if args == [floor::ECHO_FLAG] {
        floor::echo()
    } else if args.iter().any(|arg| arg == "-h" || arg == "--help") {
        println!("{}", options::usage());
        Ok(())
    } else {
        match Options::parse(args) {
            Ok(options) => run(&options),
            Err(error) => {
                eprintln!("error: {error}\n\n{}", options::usage());
                return ExitCode::from(2);
            }
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let binary = env::current_exe()?;
    let target = binary.ancestors().nth(2).context("start this with `cargo xtask bench`")?;
    let levada = options.levada.clone().unwrap_or_else(|| binary.with_file_name("levada"));
    let levada = Levada::new(levada);

    let mut report = Report::default();
    if cfg!(debug_assertions) {
        report.note("This is a debug build: do not quote its figures.");
    }
    // What was measured before a row failed is still worth having.
    let outcome = measure(&levada, options, &mut report);
    print!("{}", report.markdown());
    eprintln!("wrote {}", report.save(&target.join("bench"))?.display());
    outcome
}

fn measure(levada: &Levada, options: &Options, report: &mut Report) -> Result<()> {
    let measured = rounds::measure(levada, options, report)?;
    if options.selects("floor") || options.selects("chain10") {
        let chain10 = measured.iter().find(|(workload, _)| workload.name == "chain10");
        floor::measure(chain10.map(|(_, summary)| summary.median_ms), report)?;
    }
    if options.selects("start") {
        start::measure(levada, report).context("start")?;
    }
    if options.selects("idle") {
        idle::measure(levada, report).context("idle")?;
    }
    if options.selects("partition") {
        partition::measure(report).context("partition")?;
    }
    if options.selects("probes") {
        probes::measure(levada, report).context("probes")?;
    }
    if options.selects("records") {
        records::measure(levada, report).context("records")?;
    }
    if options.selects("moving") {
        moving::measure(levada, report).context("moving")?;
    }
    if options.selects("durability") {
        durability::measure(levada, report).context("durability")?;
    }
    if options.selects("growth") {
        growth::measure(levada, report).context("growth")?;
    }
    if options.selects("overload") {
        overload::measure(levada, report).context("overload")?;
    }
    Ok(())
}
