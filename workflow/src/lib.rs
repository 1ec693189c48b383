//! The workflow language: `levada.yaml` in, a checked graph out.
//!
//! The text passes through `yaml` (a tree with positions), `syntax` and `function` (steps and
//! settings), `names` (who may see whom) and `lower` (the graph).
//!
//! This crate is internal to Levada and promises no stable API.

mod concurrency;
mod expr;
mod firings;
mod function;
mod graph;
mod input_schema;
mod keys;
mod lower;
mod mistake;
mod names;
mod outline;
mod overrides;
pub mod pack;
mod programs;
mod schedule;
mod schema;
mod syntax;
mod tolerance;
mod units;
mod warnings;
mod yaml;

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use concurrency::{Concurrency, Queue, WhenFull};
pub use expr::{SliceExceeded, TimeSlice};
pub use firings::Firings;
pub use function::{
    Function, Network, PlacedFile, PlacedVolume, Protocol, Retry, can_place_at, check_offered_name,
};
pub use graph::{
    Body, BodyId, Call, Case, Estimate, Formula, Graph, Link, Op, OpKind, Source, Try,
};
pub use input_schema::InputSchema;
use levada_proto::Durability;
pub use mistake::Invalid;
use mistake::Mistake;
pub use names::{check_secret, check_signal, is_reserved};
pub use outline::{Outline, Vertex};
pub use overrides::Overrides;
pub use schedule::{Missed, Overlap, Schedule};
pub use schema::json_schema;
pub use tolerance::Tolerance;
pub use units::{duration_of, parse_duration, parse_size};

pub const FILE_NAME: &str = "levada.yaml";

const MAX_FILE_BYTES: u64 = 8 << 20;

/// The size of the parser's stack. CEL's parser recurses with large frames, up to the depth that
/// `expr` allows.
const PARSER_STACK_BYTES: usize = 128 << 20;

/// A checked and compiled workflow.
#[derive(Debug)]
pub struct Workflow {
    pub name: String,
    pub timeout: Option<Duration>,
    pub durability: Durability,
    pub functions: Vec<Function>,
    pub schedules: Vec<Schedule>,
    pub input_schema: Option<Arc<InputSchema>>,
    pub concurrency: Option<Concurrency>,
    pub graph: Graph,
    /// The text that this was compiled from.
    pub source: String,
    /// What is valid, and probably not meant. Each names its place.
    pub warnings: Vec<String>,
}

impl Workflow {
    /// Reads a workflow's folder, and checks that it holds every handler, program and placed file.
    pub fn load(folder: &Path) -> Result<Self, Invalid> {
        let file = folder.join(FILE_NAME);
        let source = read_source(folder, &file)?;
        let mut workflow = Self::parse(&source, &file)?;
        let unfit = |why: std::io::Error| {
            Invalid::of_file(&folder.join(Overrides::FILE), &why.to_string(), None)
        };
        Overrides::read(folder).map_err(unfit)?.apply_to(&mut workflow);
        for function in &workflow.functions {
            programs::check(folder, function).map_err(|m| m.render(&file, &workflow.source))?;
        }
        Ok(workflow)
    }

    /// Compiles a workflow's text. `file` only names it in errors.
    pub fn parse(source: &str, file: &Path) -> Result<Self, Invalid> {
        check_size(file, source.len())?;
        let source = source.trim_start_matches('\u{feff}');
        let compiled = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(PARSER_STACK_BYTES);
            let thread = thread.spawn_scoped(scope, || Self::compile(source, file))?;
            Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        compiled
            .map_err(|error: std::io::Error| Invalid::of_file(file, &error.to_string(), None))?
            .map_err(|mistake| mistake.render(file, source))
    }

    fn compile(source: &str, path: &Path) -> Result<Self, Mistake> {
        let root = yaml::parse(source)?;
        expr::check_total_length(&root)?;
        let file = syntax::File::read(&root)?;
        let orders = names::check(&file)?;
        let graph = lower::lower(&file, &orders);
        let syntax::File { name, timeout, durability, functions, schedules, .. } = file;
        Ok(Self {
            name,
            timeout,
            durability,
            functions,
            schedules,
            input_schema: file.input_schema.map(Arc::new),
            concurrency: file.concurrency,
            graph,
            source: source.to_owned(),
            warnings: warnings::find(&root)
                .iter()
                .map(|it| it.render(path, source).to_string())
                .collect(),
        })
    }
}

fn check_size(file: &Path, bytes: usize) -> Result<(), Invalid> {
    if bytes as u64 > MAX_FILE_BYTES {
        let message = format!("it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20);
        return Err(Invalid::of_file(file, &message, Some("pass data as input, not in the file")));
    }
    Ok(())
}

fn read_source(folder: &Path, file: &Path) -> Result<String, Invalid> {
    if folder.is_file() {
        let help = format!("name the folder that holds {FILE_NAME}");
        return Err(Invalid::of_file(folder, "a workflow is a folder, not a file", Some(&help)));
    }
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if let Err(error) = read {
        let help = (error.kind() == std::io::ErrorKind::NotFound)
            .then_some("a workflow is a folder with this file; `levada init DIR` makes one");
        return Err(Invalid::of_file(file, &format!("cannot read it: {error}"), help));
    }
    check_size(file, bytes.len())?;
    if let Some(encoding) = levada_proto::value::wide_encoding(&bytes) {
        return Err(Invalid::of_file(
            file,
            &format!("it is {encoding} text"),
            Some("save it as UTF-8"),
        ));
    }
    String::from_utf8(bytes).map_err(|error| {
        let at = error.utf8_error().valid_up_to();
        Mistake::new(at..at, "the file is not UTF-8 text")
            .help("save it as UTF-8")
            .render(file, &String::from_utf8_lossy(error.as_bytes()))
    })
}
