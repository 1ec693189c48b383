//! Repeats what an instance has printed: in a daemon's log, or else on the terminal.

use std::io::Write;

use super::printer::{Author, Printer};

pub(crate) struct Printed {
    pub author: Option<Author>,
    pub text: String,
}

/// Writes the lines to the daemon's log or the terminal. Blocks.
pub(crate) fn echo(Printer { sink, workflow, name, .. }: &Printer, all: &[Printed]) {
    let lines = all
        .iter()
        .flat_map(|printed| printed.text.lines().map(|line| (printed.author.as_ref(), line)));
    if !sink.is_daemon {
        let text: String = lines.flat_map(|(_, line)| ["[", name, "] ", line, "\n"]).collect();
        _ = std::io::stderr().write_all(text.as_bytes());
        return;
    }
    for (author, line) in lines {
        tracing::info!(
            workflow = workflow.name,
            function = name,
            run = author.map(|author| tracing::field::display(author.run)),
            step = author.map(|author| workflow.graph.op(author.place.op).label.as_str()),
            attempt = author.map(|author| author.attempt),
            redrive = author.map(|author| author.redrive),
            "{line}"
        );
    }
}
