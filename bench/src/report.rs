//! The results, as Markdown tables, as JSON and as plots.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::samples::Figure;

const HEADER: &str = "\
| | figure | spread | p99 | beside | its figure | spread | p99 | ratio | target | |
|---|--:|--:|--:|---|--:|--:|--:|--:|---|---|
";

#[derive(Clone, Copy)]
pub enum Target {
    Under(f64),
    RatioAtMost(f64),
    RatioAtLeast(f64),
}

pub struct Row {
    name: String,
    unit: &'static str,
    figure: Figure,
    beside: Option<(String, Figure)>,
    target: Option<Target>,
}

impl Row {
    pub fn beside(&mut self, name: impl Into<String>, figure: impl Into<Figure>) -> &mut Self {
        self.beside = Some((name.into(), figure.into()));
        self
    }

    pub fn target(&mut self, target: impl Into<Option<Target>>) {
        self.target = target.into();
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.figure.value / self.beside.as_ref()?.1.value)
    }

    /// `None` without a target, or without the figures to judge it by.
    fn met(&self) -> Option<bool> {
        Some(match self.target? {
            Target::Under(limit) => self.figure.value < limit,
            Target::RatioAtMost(limit) => self.ratio()? <= limit,
            Target::RatioAtLeast(limit) => self.ratio()? >= limit,
        })
    }

    fn target_text(&self) -> Option<String> {
        Some(match self.target? {
            Target::Under(limit) => format!("< {limit} {}", self.unit),
            Target::RatioAtMost(limit) => format!("≤ {}×", number(limit)),
            Target::RatioAtLeast(limit) => format!("≥ {}×", number(limit)),
        })
    }

    fn markdown(&self) -> String {
        let cells = |figure: Figure| {
            [
                Some(format!("{} {}", number(figure.value), self.unit)),
                figure.spread.map(|spread| spread.map(number).join("–")),
                figure.p99_ms.map(|p99| format!("{} ms", number(p99))),
            ]
        };
        let result = self.target.map(|_| match self.met() {
            Some(true) => "met",
            Some(false) => "**missed**",
            None => "not judged",
        });
        let (name, other) = self.beside.clone().unzip();
        let ratio = self.ratio().map(|ratio| format!("{}×", number(ratio)));
        let all = [
            &cells(self.figure)[..],
            &[name],
            &other.map(cells).unwrap_or_default(),
            &[ratio, self.target_text(), result.map(String::from)],
        ];
        let all: Vec<String> = all.concat().into_iter().map(Option::unwrap_or_default).collect();
        format!("| {} | {} |\n", self.name, all.join(" | "))
    }

    fn json(&self) -> Value {
        let side = |name: &str, Figure { value, spread, p99_ms }| json!({"name": name, "value": value, "spread": spread, "p99_ms": p99_ms});
        json!({
            "unit": self.unit,
            "levada": side(&self.name, self.figure),
            "beside": self.beside.as_ref().map(|(name, figure)| side(name, *figure)),
            "ratio": self.ratio(),
            "target": self.target_text(),
            "met": self.met(),
        })
    }
}

struct Table {
    name: &'static str,
    rows: Vec<Row>,
    notes: Vec<String>,
}

impl Table {
    fn markdown(&self) -> String {
        let header = if self.rows.is_empty() { "" } else { HEADER };
        let rows: String = self.rows.iter().map(Row::markdown).collect();
        format!("## {}\n\n{header}{rows}\n{}\n\n", self.name, self.notes.join("\n"))
    }
}

#[derive(Default)]
pub struct Report {
    tables: Vec<Table>,
}

impl Report {
    pub fn begin(&mut self, name: &'static str) {
        self.tables.push(Table { name, rows: Vec::new(), notes: Vec::new() });
    }

    pub fn row(
        &mut self,
        name: impl Into<String>,
        unit: &'static str,
        figure: impl Into<Figure>,
    ) -> &mut Row {
        let row =
            Row { name: name.into(), unit, figure: figure.into(), beside: None, target: None };
        self.table().rows.push_mut(row)
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.table().notes.push(text.into());
    }

    /// Sets the latest table's rows beside those of the same name in another report's.
    pub fn compare(&mut self, name: &str, mut other: Self) {
        for row in &mut self.table().rows {
            let twin = other.table().rows.iter().find(|twin| twin.name == row.name);
            (row.beside, row.target) = (twin.map(|twin| (name.into(), twin.figure)), None);
        }
    }

    fn table(&mut self) -> &mut Table {
        self.tables.last_mut().expect("a table is begun first")
    }

    pub fn print_latest(&mut self) {
        print!("{}", self.table().markdown());
    }

    fn markdown(&self) -> String {
        let tables: String = self.tables.iter().map(Table::markdown).collect();
        format!("{tables}{}\n", footnote())
    }

    /// Makes a folder named for the time, so that earlier results stay to compare with.
    pub fn save(&self, parent: &Path) -> Result<PathBuf> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let table = |Table { name, rows, notes }: &Table| json!({"name": name, "rows": Vec::from_iter(rows.iter().map(Row::json)), "notes": notes});
        let tables: Vec<Value> = self.tables.iter().map(table).collect();
        let results = json!({"time": now, "setting": setting(), "tables": tables});
        let folder = parent.join(now.replace(':', ""));
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join("results.json"), format!("{results:#}\n")))
            .and_then(|()| fs::write(folder.join("results.md"), self.markdown()))
            .with_context(|| format!("could not write in {}", folder.display()))?;
        let script = Path::new(crate::SOURCES).join("plots/plot.py");
        let plotted = Command::new("python3").arg(script).arg(&folder).status()?;
        ensure!(plotted.success(), "could not draw the plots in {}", folder.display());
        Ok(folder)
    }
}

/// To three significant digits, or a whole number.
fn number(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

pub fn footnote() -> String {
    format!("A figure is a median; its spread is the lowest and highest. {}", setting())
}

fn setting() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let is_rough = crate::effort::pick(cfg!(debug_assertions), true);
    let warning =
        if is_rough { " This was a quick run or a debug build: do not quote it." } else { "" };
    format!("Taken on {cores} cores of {model}, Linux {}.{warning}", kernel.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(levada: f64, peer: Option<f64>, target: Target) -> Row {
        let beside = peer.map(|peer| ("peer".into(), peer.into()));
        Row { name: "row".into(), unit: "ms", figure: levada.into(), beside, target: Some(target) }
    }

    #[test]
    fn times_must_be_low_and_rates_high() {
        assert_eq!(row(1.0, Some(2.0), Target::RatioAtMost(0.5)).met(), Some(true));
        assert_eq!(row(1.0, Some(2.0), Target::RatioAtLeast(1.0)).met(), Some(false));
        assert_eq!(row(300.0, None, Target::Under(300.0)).met(), Some(false));
    }

    #[test]
    fn a_skipped_peer_is_not_a_win() {
        let line = row(0.5, None, Target::RatioAtMost(1.0)).markdown();
        assert_eq!(line, "| row | 0.500 ms |  |  |  |  |  |  |  | ≤ 1.00× | not judged |\n");
    }
}
