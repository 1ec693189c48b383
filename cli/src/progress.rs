//! Stderr: messages, and on a terminal one line of progress below them.

use std::convert::Infallible;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

/// How long work goes on before its progress is shown.
const QUIET_TIME: Duration = Duration::from_millis(500);
const REFRESH: Duration = Duration::from_millis(200);

static TERMINAL: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Prints a line on stderr. Unlike `eprintln!`, this does not panic when nobody is listening.
pub fn say(message: impl Display) {
    write(format!("{message}\n").as_bytes());
}

pub fn write(text: &[u8]) {
    TERMINAL.suspend(|| _ = io::stderr().write_all(text));
}

/// Shows what `describe` says while the work goes on.
pub async fn during<T>(work: impl Future<Output = T>, describe: impl AsyncFnMut() -> String) -> T {
    tokio::select! {
        result = work => result,
        never = show(describe) => match never {},
    }
}

async fn show(mut describe: impl AsyncFnMut() -> String) -> Infallible {
    if !io::stderr().is_terminal() {
        return std::future::pending().await;
    }
    tokio::time::sleep(QUIET_TIME).await;
    let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    let bar = TERMINAL
        .add(bar.with_style(style.expect("the template is valid")).with_elapsed(QUIET_TIME));
    loop {
        bar.set_message(describe().await);
        bar.tick();
        tokio::time::sleep(REFRESH).await;
    }
}

/// Escapes the control characters that a terminal would obey, since a function may repeat a
/// stranger's text.
pub fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() && !matches!(character, '\t' | '\n') {
            true => shown.extend(character.escape_debug()),
            false => shown.push(character),
        }
    }
    shown
}

/// Asks a question on the terminal. With no terminal, the answer is yes.
pub fn confirm(question: &str) -> anyhow::Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(true);
    }
    write(format!("{question} [y/N] ").as_bytes());
    let mut reply = String::new();
    io::stdin().read_line(&mut reply).context("cannot read the answer")?;
    Ok(["y", "yes"].contains(&&*reply.trim().to_lowercase()))
}
