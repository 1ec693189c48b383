//! Repeats what an instance has printed: in a daemon's log, or else on the terminal.

use std::io::Write;

use super::{Printer, Speaker};

pub(super) struct Said {
    pub speaker: Option<Speaker>,
    pub text: String,
}

/// Blocks.
pub(super) fn say(Printer { recorder, workflow, name, .. }: &Printer, all: &[Said]) {
    let lines =
        all.iter().flat_map(|said| said.text.lines().map(|line| (said.speaker.as_ref(), line)));
    if !recorder.is_daemon {
        let text: String = lines.flat_map(|(_, line)| ["[", name, "] ", line, "\n"]).collect();
        _ = std::io::stderr().write_all(text.as_bytes());
        return;
    }
    for (speaker, line) in lines {
        tracing::info!(
            workflow = workflow.name,
            function = name,
            run = speaker.map(|speaker| tracing::field::display(speaker.run)),
            step = speaker.map(|speaker| workflow.graph.op(speaker.place.op).label.as_str()),
            attempt = speaker.map(|speaker| speaker.attempt),
            redrive = speaker.map(|speaker| speaker.redrive),
            "{line}"
        );
    }
}
