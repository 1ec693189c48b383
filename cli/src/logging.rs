//! Where `tracing` goes: stderr, as text or as JSON.

use std::fmt::Display;
use std::sync::OnceLock;

use serde::Deserialize;

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    /// One object a line
    Json,
}

#[derive(Clone, Copy, Default, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

static FORMAT: OnceLock<Format> = OnceLock::new();

pub fn start(format: Format, level: Level) {
    let level = match level {
        Level::Error => tracing::Level::ERROR,
        Level::Warn => tracing::Level::WARN,
        Level::Info => tracing::Level::INFO,
        Level::Debug => tracing::Level::DEBUG,
    };
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match FORMAT.get_or_init(|| format) {
        Format::Text => log.init(),
        Format::Json => log.json().flatten_event(true).init(),
    }
}

/// Logs why the process ends.
pub fn last_words(error: impl Display) {
    match FORMAT.get() {
        Some(Format::Json) => tracing::error!("{error}"),
        _ => crate::progress::say(format_args!("error: {error}")),
    }
}
