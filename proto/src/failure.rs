use serde::{Deserialize, Serialize};

use crate::{Scope, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    Exception,
    Timeout,
    OutOfMemory,
    Crashed,
    Expression,
    Failed,
    Cancelled,
}

impl FailureKind {
    const ALL: [Self; 7] = [
        Self::Exception,
        Self::Timeout,
        Self::OutOfMemory,
        Self::Crashed,
        Self::Expression,
        Self::Failed,
        Self::Cancelled,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Exception => "exception",
            Self::Timeout => "timeout",
            Self::OutOfMemory => "out_of_memory",
            Self::Crashed => "crashed",
            Self::Expression => "expression",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// Why a step or a run failed: the `error` of a run's record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    /// The exception's class and then its bases, or the `type` of a `fail` step.
    pub types: Vec<String>,
    pub message: String,
    /// The failure's data. It travels as the value of the message that carries the failure.
    #[serde(skip)]
    pub data: Value,
    pub step: Option<String>,
    pub items: Scope,
    pub attempts: u32,
    pub trace: Option<String>,
    /// True if a `fail` step raised it, and no unintended failure in a `try` that it has left led
    /// to that.
    #[serde(default)]
    pub is_deliberate: bool,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Box<Self> {
        Box::new(Self {
            kind,
            types: Vec::new(),
            message: message.into(),
            data: Value::Null,
            step: None,
            items: Scope::new(),
            attempts: 1,
            trace: None,
            is_deliberate: false,
        })
    }

    /// Cuts its message and types to their limit, and frees the rest.
    pub fn shorten(&mut self) {
        const MAX_TEXT_BYTES: usize = 64 << 10;
        for text in self.types.iter_mut().chain([&mut self.message]) {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
            text.shrink_to_fit();
        }
    }

    /// Returns the value that expressions see as `error`.
    pub fn to_value(&self) -> Value {
        let text = |text: Option<&String>| text.map_or(Value::Null, |text| text.as_str().into());
        let items = self.items.iter().map(|item| Value::Int((*item).into()));
        Value::record([
            ("kind", self.kind.name().into()),
            ("type", text(self.types.first())),
            ("message", self.message.as_str().into()),
            ("data", self.data.clone()),
            ("step", text(self.step.as_ref())),
            ("items", Value::list(items.collect())),
            ("attempts", Value::Int(self.attempts.into())),
            ("trace", text(self.trace.as_ref())),
        ])
    }

    /// Reverses [`Self::to_value`], except that an exception's base classes and `is_deliberate` are
    /// lost.
    pub fn from_value(value: &Value) -> Option<Box<Self>> {
        let text = |key| Some(value.field(key)?.as_text()?.to_owned());
        let Value::List(items) = value.field("items")?.unpacked().ok()? else { return None };
        let kind = text("kind")?;
        Some(Box::new(Self {
            kind: FailureKind::ALL.into_iter().find(|known| known.name() == kind)?,
            types: text("type").into_iter().collect(),
            message: text("message")?,
            data: value.field("data")?.clone(),
            step: text("step"),
            items: items.iter().map(Value::as_number).collect::<Option<_>>()?,
            attempts: value.field("attempts")?.as_number()?,
            trace: text("trace"),
            is_deliberate: false,
        }))
    }
}
