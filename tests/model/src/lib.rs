//! Seeded random workflows, and a plain recursive interpreter that says what they should give.
//! It shares no code with the language or the engine. Internal to Levada.

#![forbid(unsafe_code)]

mod edit;
mod generate;
mod interpret;
mod seeds;
mod write;

use std::collections::{BTreeMap, BTreeSet};

pub use interpret::call;
pub use seeds::{check_seeds, has_few_seeds, seeds};
use serde_json::Value;

/// `model.py`: the same functions as [`call`], for real instances.
pub const PYTHON: &str = include_str!("model.py");

/// The workflow that random workflows start as a child. Its one call is `in_child`.
pub const CHILD: &str = "name: child
functions: {digest: {handler: model.digest}}
steps: [{id: in_child, call: digest, with: '${ input }'}]";

/// The payload of every signal.
pub const PAYLOAD: u64 = 11;

/// The step id of a call or a child run, and its item or iteration in each `foreach` and `loop`.
pub type CallKey = (String, Vec<u32>);

/// A random workflow with its input, and what a run of it should do.
pub struct Case {
    pub yaml: String,
    pub input: Value,
    /// The run's output, or `None` if it fails.
    pub output: Option<Value>,
    /// The calls that a run that succeeds must make, each with those that must end before it
    /// starts.
    pub calls: BTreeMap<CallKey, BTreeSet<CallKey>>,
    /// True if a `catch` runs. The run may then make other calls too, in the steps that were
    /// stopped.
    pub catches: bool,
    /// The signals that must be sent.
    pub signals: Vec<String>,
    /// The awkward things that happened, so that a test can check that it met them.
    pub met: BTreeSet<&'static str>,
}

/// How many awkward things there are to meet.
pub const AWKWARD_THINGS: usize = 11;

pub fn case(seed: u64) -> Case {
    let (steps, output, input) = generate::workflow(seed);
    let yaml = write::workflow(seed, &steps, output.as_ref());
    interpret::workflow(yaml, &steps, output.as_ref(), input)
}

/// Returns the seed's workflow after its author has changed or added a call, and the id of the step
/// there.
pub fn edited_case(seed: u64) -> (Case, String) {
    let (mut steps, output, input) = generate::workflow(seed);
    let place = edit::edit(&mut steps, &mut fastrand::Rng::with_seed(!seed));
    let yaml = write::workflow(seed, &steps, output.as_ref());
    (interpret::workflow(yaml, &steps, output.as_ref(), input), place)
}

struct Step {
    id: String,
    kind: Kind,
}

enum Kind {
    Call {
        function: &'static str,
        salt: u64,
        data: Term,
    },
    Value(Term),
    Fail,
    Sleep(u64),
    /// A wait, with the indexes of the `foreach` blocks around it. With `None`, its signal never
    /// comes.
    Wait(Option<Vec<String>>),
    Child {
        salt: u64,
        data: Term,
    },
    /// A loop, whose state is `<id>_state`: the iteration's number, and the previous one's value.
    Loop {
        iterations: u64,
        steps: Vec<Step>,
    },
    /// A `try`. Its `finally` begins with a call `<id>_cleanup`, which is told in `undoes` whether
    /// there is an error.
    Try {
        steps: Vec<Step>,
        catch: Option<Vec<Step>>,
        finally: Option<Vec<Step>>,
    },
    Raise,
    Steps(Vec<Step>),
    /// A `parallel`, with its branches in an order in which they could run.
    Parallel(Vec<Branch>),
    Switch(Vec<(Option<Term>, Vec<Step>)>),
    /// A `foreach`, whose variables are `<id>_item` and `<id>_index`.
    Foreach {
        list: Term,
        concurrency: Option<u32>,
        steps: Vec<Step>,
    },
}

struct Branch {
    step: Step,
    /// The indexes of the earlier branches that it waits for.
    needs: Vec<usize>,
    /// The key by which branches are sorted when they are written.
    rank: u32,
}

enum Term {
    Number(u64),
    Name(String),
    /// `error.attempts`.
    Attempts,
    List(Vec<Term>),
    /// Whether the named number leaves this remainder when divided by 3.
    Leaves(String, u64),
}

/// Returns a `parallel`'s branches in the order in which they are written.
fn written(branches: &[Branch]) -> Vec<&Branch> {
    let mut sorted: Vec<&Branch> = branches.iter().collect();
    sorted.sort_by_key(|branch| branch.rank);
    sorted
}
