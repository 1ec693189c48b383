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
    /// Travels as the value of the message that carries the failure.
    #[serde(skip)]
    pub data: Value,
    pub step: Option<String>,
    pub items: Scope,
    pub attempts: u32,
    pub trace: Option<String>,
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
        })
    }
}
