//! The keys of `levada.yaml`. The parser takes no others, and `schema` describes these to editors.

use levada_proto::Durability;

use crate::{Missed, Network, Overlap, Protocol, WhenFull};

#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub name: &'static str,
    pub shape: Shape,
    pub about: &'static str,
    pub is_required: bool,
}

/// The type of a key's value.
#[derive(Clone, Copy)]
pub(crate) enum Shape {
    Any,
    Text,
    /// Text, or a number or a boolean as it is written.
    Word,
    Boolean,
    Number,
    /// A whole number that is at least this.
    Count(u32),
    Duration,
    Size,
    Choice(&'static [&'static str]),
    Record(&'static [Key]),
    Function,
    Step,
    List(&'static Shape),
    OneOrMore(&'static Shape),
    Map(&'static Shape),
    /// This shape or text, which may be an expression.
    OrText(&'static Shape),
    OrNull(&'static Shape),
}

const fn key(name: &'static str, shape: Shape, about: &'static str) -> Key {
    Key { name, shape, about, is_required: false }
}

const fn required(name: &'static str, shape: Shape, about: &'static str) -> Key {
    Key { name, shape, about, is_required: true }
}

const fn names<T: Copy, const N: usize>(choices: [(&'static str, T); N]) -> [&'static str; N] {
    let (mut names, mut index) = ([""; N], 0);
    while index < N {
        names[index] = choices[index].0;
        index += 1;
    }
    names
}

pub(crate) const DURABILITIES: [(&str, Durability); 3] =
    [("none", Durability::None), ("run", Durability::Run), ("step", Durability::Step)];
pub(crate) const PROTOCOLS: [(&str, Protocol); 3] =
    [("exec", Protocol::Exec), ("native", Protocol::Native), ("lambda", Protocol::Lambda)];
pub(crate) const NETWORKS: [(&str, Network); 3] =
    [("outside", Network::Outside), ("none", Network::None), ("host", Network::Host)];
pub(crate) const MISSED: [(&str, Missed); 3] =
    [("skip", Missed::Skip), ("latest", Missed::Latest), ("all", Missed::All)];
pub(crate) const OVERLAPS: [(&str, Overlap); 3] =
    [("skip", Overlap::Skip), ("queue", Overlap::Queue), ("allow", Overlap::Allow)];
pub(crate) const WHEN_FULL: [(&str, WhenFull); 3] =
    [("queue", WhenFull::Queue), ("skip", WhenFull::Skip), ("replace", WhenFull::Replace)];

const STEPS: Shape = Shape::List(&Shape::Step);
const NAMES: Shape = Shape::OneOrMore(&Shape::Text);
const CONDITION: Shape = Shape::OrText(&Shape::Boolean);
const BODY: Key = required("steps", STEPS, "Steps that run each after the one before.");

#[rustfmt::skip]
pub(crate) const FILE: &[Key] = &[
    required("name", Shape::Text, "Letters, digits, `_` and `-`."),
    key("description", Shape::Text, "Text for readers."),
    key("defaults", Shape::Function, "Settings for every function."),
    key("functions", Shape::Map(&Shape::Function), "The functions that steps call, by name."),
    BODY,
    key("output", Shape::Any, "The run's result. By default the last step's value."),
    key("on_failure", STEPS, "Steps that run when the run fails or times out. They see `input`, `run` and `error`."),
    key("timeout", Shape::Duration, "Of a whole run. By default none."),
    key("durability", Shape::Choice(&names(DURABILITIES)), "What outlives a crash. By default `step` with a `finally`, `sleep` or `wait`, and else `run`."),
    key("schedules", Shape::List(&Shape::Record(SCHEDULE)), "When it starts by itself."),
    key("input_schema", Shape::Map(&Shape::Any), "A JSON Schema that each run's input must fit. `format: binary` marks a file."),
    key("concurrency", Shape::Record(CONCURRENCY), "How many runs may be under way in the whole cluster."),
];

#[rustfmt::skip]
pub(crate) const CONCURRENCY: &[Key] = &[
    required("limit", Shape::Count(1), "The most runs under way."),
    key("key", Shape::Any, "An expression over `input`. The limit then holds for each of its values."),
    key("when_full", Shape::Choice(&names(WHEN_FULL)), "What a further run does. By default `queue`."),
];

#[rustfmt::skip]
pub(crate) const FUNCTION: &[Key] = &[
    key("handler", Shape::Text, "Python `module.function`. The module is in the workflow's folder."),
    key("command", Shape::List(&Shape::Word), "A program and its arguments, in place of `handler`."),
    key("protocol", Shape::Choice(&names(PROTOCOLS)), "How the command is called. By default `exec`."),
    key("image", Shape::Text, "An OCI image, for the containerd runtime."),
    key("memory", Shape::Size, "The most that one instance may use. By default 256Mi."),
    key("cpu", Shape::Number, "Cores, as a share under contention. By default 1."),
    key("disk", Shape::Size, "The most in its temporary folder. By default a share of what the node can spare."),
    key("network", Shape::Choice(&names(NETWORKS)), "What it reaches from a container. By default `outside`."),
    key("timeout", Shape::Duration, "Of one attempt, without its wait or a cold start. By default 5m."),
    key("start_timeout", Shape::Duration, "For an instance to load. By default 5m."),
    key("grace", Shape::Duration, "For a cancelled call to return before it is killed. By default 1s."),
    key("retry", Shape::Record(RETRY), "By default one attempt."),
    key("calls_per_instance", Shape::Count(1), "Calls at once in one instance: tasks for `async def`, threads for `def`. By default 1."),
    key("min_instances", Shape::Count(0), "Kept warm on each node that runs it."),
    key("max_instances", Shape::Count(1), "On each node. By default what that can hold."),
    key("env", Shape::Map(&Shape::Word), "Environment variables."),
    key("rate", Shape::Text, "The most calls started, over all nodes, such as `10/s`."),
    key("secrets", NAMES, "Names of secrets, which it gets as variables."),
    key("files", Shape::Map(&Shape::Text), "Absolute paths, each with the file or folder to see there."),
    key("node_labels", Shape::Map(&Shape::Word), "It runs only on nodes with these labels."),
    key("devices", Shape::Map(&Shape::Count(1)), "How many of its node's devices of each kind an instance has to itself."),
    key("volumes", Shape::Map(&Shape::Word), "Absolute paths, each with the name of the node's volume to see there."),
    key("avoid", NAMES, "Functions that must not share its node."),
];

#[rustfmt::skip]
pub(crate) const RETRY: &[Key] = &[
    required("attempts", Shape::Count(1), "How many in all."),
    key("backoff", Shape::Duration, "The first delay, which doubles. By default 100ms."),
    key("max_backoff", Shape::Duration, "The longest delay. By default 60s."),
    key("errors", NAMES, "Kinds of failure, or exception classes. By default all."),
];

#[rustfmt::skip]
pub(crate) const SCHEDULE: &[Key] = &[
    required("cron", Shape::Text, "Minute, hour, day, month and weekday, such as `30 6 * * mon-fri`."),
    key("timezone", Shape::Text, "Such as `Europe/Lisbon`. By default UTC."),
    key("input", Shape::Any, "Of its runs."),
    key("missed", Shape::Choice(&names(MISSED)), "Which missed firings are made up for. By default `latest`."),
    key("overlap", Shape::Choice(&names(OVERLAPS)), "While the run before is under way. By default `skip`."),
];

pub(crate) const ESTIMATE: &[Key] = &[
    key("time", Shape::Duration, "Of one call."),
    key("size", Shape::Size, "Of one call's value."),
    key("calls", Shape::Count(1), "In one run."),
];

pub(crate) const CASE: &[Key] = &[key("when", CONDITION, "The last case may leave it out."), BODY];

pub(crate) const FAILURE: &[Key] = &[
    key("type", Shape::Any, "Becomes `error.type`."),
    key("message", Shape::Any, "Becomes `error.message`."),
    key("data", Shape::Any, "Becomes `error.data`."),
];

pub(crate) const ANY_STEP: &[Key] = &[
    key("id", Shape::Text, "The name by which expressions read its value."),
    key("needs", NAMES, "In a `parallel`, siblings to wait for."),
];

/// Each kind of step: its keyword, and then the keys that go with that. `steps` is last, as other
/// kinds have it too.
#[rustfmt::skip]
pub(crate) const STEP_KINDS: &[&[Key]] = &[
    &[
        required("call", Shape::Text, "Runs this function."),
        key("with", Shape::OrNull(&Shape::OrText(&Shape::Map(&Shape::Any))), "Its keyword arguments."),
        key("timeout", Shape::Duration, "In place of the function's."),
        key("retry", Shape::Record(RETRY), "In place of the function's."),
        key("estimate", Shape::Record(ESTIMATE), "What the first plan goes by."),
    ],
    &[required("parallel", STEPS, "Runs each step as soon as the siblings that it reads have ended.")],
    &[required("switch", Shape::List(&Shape::Record(CASE)), "Runs the first case whose `when` is true.")],
    &[
        required("foreach", Shape::OrText(&Shape::List(&Shape::Any)), "Runs its steps for each item, side by side."),
        required("as", Shape::Text, "Names the item."),
        key("index", Shape::Text, "Names the item's number, from 0."),
        key("concurrency", Shape::Count(1), "The most items under way."),
        key("batch", Shape::Count(1), "Makes each item a list of up to this many."),
        key("tolerate", Shape::OrText(&Shape::Count(0)), "How many items may fail, such as 3 or 5%. The value is then `{results, failures}`."),
        BODY,
    ],
    &[
        required("loop", Shape::Any, "Repeats its steps, from this state. Their value is the next."),
        required("as", Shape::Text, "Names the state."),
        required("while", CONDITION, "Whether to go on."),
        BODY,
    ],
    &[
        required("try", STEPS, "Steps whose failure is handled."),
        key("catch", STEPS, "Run after a failure, which they see as `error`."),
        key("finally", STEPS, "Run in every case, also after a cancel."),
    ],
    &[required("sleep", Shape::Duration, "Waits this long, holding no instance.")],
    &[
        required("wait", Shape::Text, "Waits until the run gets this signal."),
        key("timeout", Shape::Duration, "After which it fails. By default none."),
    ],
    &[
        required("workflow", Shape::Text, "Runs this deployed workflow as a child."),
        key("with", Shape::Any, "Its input."),
    ],
    &[required("value", Shape::Any, "Runs nothing, and has this value.")],
    &[required("fail", Shape::OrText(&Shape::Record(FAILURE)), "Fails with this message or error.")],
    &[BODY],
];
