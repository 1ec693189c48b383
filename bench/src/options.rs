//! The command line.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};

const ROWS: &[&str] = &[
    "chain10",
    "fan32",
    "pass1m",
    "pass64m",
    "throughput",
    "floor",
    "start",
    "idle",
    "partition",
    "probes",
    "records",
    "moving",
    "durability",
    "overload",
    "growth",
];

pub fn usage() -> String {
    format!(
        "usage: cargo xtask bench [ROW...] [--no-ray] [--levada PATH]

  ROW            {} (default: all)
  --no-ray       measure Levada alone
  --levada PATH  the binary to measure (default: the one beside levada-bench)",
        ROWS.join(", ")
    )
}

#[derive(Default)]
pub struct Options {
    rows: Vec<String>,
    pub no_ray: bool,
    pub levada: Option<PathBuf>,
}

impl Options {
    pub fn parse(args: Vec<String>) -> Result<Self> {
        let mut options = Self::default();
        let mut args = args.into_iter();
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--no-ray" => options.no_ray = true,
                "--levada" => {
                    options.levada = Some(args.next().context("--levada needs a path")?.into());
                }
                row if ROWS.contains(&row) => options.rows.push(arg),
                _ => bail!("`{arg}` is neither a row nor an option"),
            }
        }
        Ok(options)
    }

    pub fn selects(&self, row: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|named| named == row)
    }
}
