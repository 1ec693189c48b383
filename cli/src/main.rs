//! The `levada` command.

mod client;
mod commands;
mod folder;
mod local;
mod logging;
mod panics;
mod progress;
mod signals;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use commands::{Command, Usage};
use logging::{Format, Level};
use signals::Interrupted;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A serverless workflow engine for your own Linux machines
#[derive(Parser)]
#[command(name = "levada", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    // The allocator does without huge pages, which would add half to an idle agent's size. But it
    // has forbidden them to the whole process, and functions would inherit that.
    _ = rustix::thread::disable_transparent_huge_pages(false);
    panics::end_process_on_panic();
    let matches = Arguments::command().get_matches();
    let Arguments { command } =
        Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let (_, flags) = matches.subcommand().expect("clap requires a command");
    match command {
        // The daemons start logging themselves, as their options say.
        Command::Agent(_) | Command::Controller(_) => {}
        // `run` logs only what its functions print, and what goes wrong.
        Command::Run(_) => logging::start(Format::Text, Level::Warn),
        _ => logging::start(Format::Text, Level::Info),
    }
    _ = levada_net::tls::crypto_provider().install_default();
    let Err(error) = command.execute(flags) else { return ExitCode::SUCCESS };
    if let Some(Interrupted(signal)) = error.downcast_ref() {
        return ExitCode::from(128 + *signal as u8);
    }
    logging::last_words(format_args!("{error:#}"));
    ExitCode::from(if error.is::<Usage>() || error.is::<levada_workflow::Invalid>() {
        2
    } else {
        1
    })
}
