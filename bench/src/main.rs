//! Internal to Levada: measures it beside its peers and beside the machine's floors. Start it with
//! `cargo xtask bench`, which provides the peers.
//!
//! A missed target is only reported. The exit status is 1 for a wrong result or a failure to run.

mod effort;
mod options;
mod report;
mod rig;
mod rows;
mod samples;
mod workload;

use std::env;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::options::Options;
use crate::report::Report;
use crate::rig::Levada;

/// The folder that holds `workflows` and `peers`.
const SOURCES: &str = env!("CARGO_MANIFEST_DIR");

fn main() -> ExitCode {
    let options = Options::parse();
    match if options.echo { rows::echo() } else { run(&options) } {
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
    let levada = Levada::new(options.levada.as_ref().unwrap_or(&binary.with_file_name("levada")))?;
    let other = options.compare.as_deref().map(Levada::new).transpose()?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    effort::set_quick(options.quick);

    let mut report = Report::default();
    let mut failed = Vec::new();
    for row in options.rows() {
        eprintln!("{}", row.name);
        report.begin(row.name);
        // What the other rows measure is still worth having.
        if let Err(error) = row.measure(&levada, other.as_ref(), options, &mut report) {
            eprintln!("error: {}: {error:#}", row.name);
            report.note("**This row failed.**");
            failed.push(row.name);
        }
        report.print_latest();
    }
    println!("{}", report::footnote());
    eprintln!("wrote {}", report.save(&target.join("bench"))?.display());
    ensure!(failed.is_empty(), anyhow!("these rows failed: {}", failed.join(", ")));
    Ok(())
}
