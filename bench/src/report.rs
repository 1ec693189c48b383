//! The results, as a Markdown table and as JSON.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, thread};

use anyhow::{Context, Result};
use serde_json::{Value, json};

const HEADER: &str = "\
| row | Levada | p99 | peer | peer's p99 | Levada / peer | target | result |
|---|--:|--:|--:|--:|--:|---|---|
";

#[derive(Clone, Copy)]
pub struct Figure {
    /// In the row's unit.
    pub value: f64,
    pub p99_ms: Option<f64>,
}

impl Figure {
    pub fn plain(value: f64) -> Self {
        Self { value, p99_ms: None }
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMostPeer,
    AtLeastPeer,
    Under(f64),
    RatioUnder(f64),
    RatioOver(f64),
}

pub struct Row {
    pub name: String,
    pub unit: &'static str,
    pub levada: Option<Figure>,
    pub peer: Option<Figure>,
    pub target: Option<Target>,
}

impl Row {
    pub fn plain(
        name: impl Into<String>,
        unit: &'static str,
        levada: f64,
        peer: Option<f64>,
        target: Option<Target>,
    ) -> Self {
        Self {
            name: name.into(),
            unit,
            levada: Some(Figure::plain(levada)),
            peer: peer.map(Figure::plain),
            target,
        }
    }

    fn ratio(&self) -> Option<f64> {
        Some(self.levada?.value / self.peer?.value)
    }

    /// `None` without a target, or without the figures to judge it by.
    fn met(&self) -> Option<bool> {
        Some(match self.target? {
            Target::AtMostPeer => self.ratio()? <= 1.0,
            Target::AtLeastPeer => self.ratio()? >= 1.0,
            Target::Under(limit) => self.levada?.value < limit,
            Target::RatioUnder(limit) => self.ratio()? < limit,
            Target::RatioOver(limit) => self.ratio()? > limit,
        })
    }

    fn target_text(&self) -> Option<String> {
        Some(match self.target? {
            Target::AtMostPeer => "≤ 1×".into(),
            Target::AtLeastPeer => "≥ 1×".into(),
            Target::Under(limit) => format!("< {limit} {}", self.unit),
            Target::RatioUnder(limit) => format!("< {limit}×"),
            Target::RatioOver(limit) => format!("> {limit}×"),
        })
    }

    fn markdown(&self) -> String {
        let value = |figure: Option<Figure>| Some(quantity(figure?.value, self.unit));
        let p99 = |figure: Option<Figure>| Some(quantity(figure?.p99_ms?, "ms"));
        let result = self.target.map(|_| match self.met() {
            Some(true) => "met",
            Some(false) => "**missed**",
            None => "not judged",
        });
        let cells = [
            value(self.levada),
            p99(self.levada),
            value(self.peer),
            p99(self.peer),
            self.ratio().map(|ratio| format!("{ratio:.3}×")),
            self.target_text(),
            result.map(String::from),
        ];
        format!("| {} | {} |\n", self.name, cells.map(Option::unwrap_or_default).join(" | "))
    }

    fn json(&self) -> Value {
        let figure = |figure: Figure| json!({"value": figure.value, "p99_ms": figure.p99_ms});
        json!({
            "row": self.name,
            "unit": self.unit,
            "levada": self.levada.map(figure),
            "peer": self.peer.map(figure),
            "ratio": self.ratio(),
            "target": self.target_text(),
            "met": self.met(),
        })
    }
}

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
    notes: Vec<String>,
}

impl Report {
    pub fn push(&mut self, row: Row) {
        self.rows.push(row);
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub fn markdown(&self) -> String {
        let rows: String = self.rows.iter().map(Row::markdown).collect();
        let notes: String = self.notes.iter().map(|note| format!("- {note}\n")).collect();
        format!("{HEADER}{rows}\n{notes}- Host: {}.\n", host())
    }

    /// Writes a file named for the time, so that earlier results stay to compare with.
    pub fn save(&self, folder: &Path) -> Result<PathBuf> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let rows: Vec<Value> = self.rows.iter().map(Row::json).collect();
        let results = json!({"time": now, "host": host(), "rows": rows, "notes": self.notes});
        let path = folder.join(format!("{}.json", now.replace(':', "")));
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, format!("{results:#}\n")))
            .with_context(|| format!("could not write {}", path.display()))?;
        Ok(path)
    }
}

fn quantity(value: f64, unit: &str) -> String {
    let decimals = match value {
        100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$} {unit}")
}

fn host() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or(std::env::consts::ARCH, |(_, model)| model);
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    format!("{cores} cores of {model}, Linux {}", kernel.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(levada: f64, peer: Option<f64>, target: Target) -> Row {
        let (levada, peer) = (Some(Figure::plain(levada)), peer.map(Figure::plain));
        Row { name: "row".into(), unit: "ms", levada, peer, target: Some(target) }
    }

    #[test]
    fn times_must_be_low_and_rates_high() {
        assert_eq!(row(1.0, Some(2.0), Target::AtMostPeer).met(), Some(true));
        assert_eq!(row(1.0, Some(2.0), Target::AtLeastPeer).met(), Some(false));
        assert_eq!(row(300.0, None, Target::Under(300.0)).met(), Some(false));
    }

    #[test]
    fn a_skipped_peer_is_not_a_win() {
        let line = row(0.5, None, Target::AtMostPeer).markdown();
        assert_eq!(line, "| row | 0.50 ms |  |  |  |  | ≤ 1× | not judged |\n");
    }
}
