//! The command line.

use std::path::PathBuf;

use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::rows::{self, Experiment};

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", about = "Measures Levada, and checks every result")]
pub struct Options {
    /// What to measure; by default everything
    #[arg(value_name = "ROW", value_parser = PossibleValuesParser::new(rows::ALL.iter().map(|row| row.name)))]
    rows: Vec<String>,
    /// Runs each row briefly: enough to check its results, but not to quote
    #[arg(long)]
    pub quick: bool,
    /// Sets this binary beside Levada, in the place of the peers
    #[arg(long, value_name = "PATH")]
    pub compare: Option<PathBuf>,
    /// Measures no other system
    #[arg(long)]
    pub no_peers: bool,
    /// The binary to measure; by default a release build of this tree
    #[arg(long, value_name = "PATH")]
    pub levada: Option<PathBuf>,
    /// A folder with `books`, `faasflow` and `wfformat`, for the paper's experiments
    #[arg(long, value_name = "DIR", env = "LEVADA_CORPUS")]
    corpus: Option<PathBuf>,
    /// Is the far end of the socket that is its stdin
    #[arg(long, hide = true)]
    pub echo: bool,
}

impl Options {
    pub fn rows(&self) -> impl Iterator<Item = &'static Experiment> {
        let is_named = |row: &Experiment| self.rows.iter().any(|name| name == row.name);
        rows::ALL.iter().filter(move |row| self.rows.is_empty() || is_named(row))
    }

    pub fn corpus(&self) -> Option<PathBuf> {
        let beside = || PathBuf::from(crate::SOURCES).join("../../shared/corpus");
        self.corpus.clone().unwrap_or_else(beside).canonicalize().ok()
    }
}
