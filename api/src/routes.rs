//! A router that knows what its routes are for, so that it can describe itself.

use axum::Router;
use axum::handler::Handler;
use axum::http::Method;
use axum::routing::{MethodFilter, MethodRouter, on};
use schemars::{JsonSchema, Schema, SchemaGenerator};

pub(crate) type Describe = fn(&mut SchemaGenerator) -> Schema;

/// The media type of a body, and its shape.
#[derive(Clone, Copy)]
pub struct Content(pub(crate) &'static str, pub(crate) Describe);

impl Content {
    pub const BYTES: Self = Self::raw("application/octet-stream");
    pub const TEXT: Self = Self("text/plain", SchemaGenerator::subschema_for::<String>);

    pub const fn json<T: JsonSchema>() -> Self {
        Self::of::<T>("application/json")
    }

    pub const fn of<T: JsonSchema>(media_type: &'static str) -> Self {
        Self(media_type, SchemaGenerator::subschema_for::<T>)
    }

    pub const fn raw(media_type: &'static str) -> Self {
        Self(media_type, |_| Schema::default())
    }
}

/// The description of one route, for the OpenAPI document.
#[derive(Clone, Default)]
pub struct Operation {
    pub(crate) method: Method,
    pub(crate) path: &'static str,
    /// The operation's name in a generated client.
    pub(crate) id: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) query: Option<Describe>,
    /// The request headers that it reads, each with its description.
    pub(crate) headers: Vec<(&'static str, &'static str)>,
    pub(crate) takes: Vec<Content>,
    /// The statuses of its answers, each with its content. Any other status comes with a problem.
    pub(crate) answers: Vec<(u16, Option<Content>)>,
    pub(crate) needs_no_bearer: bool,
}

impl Operation {
    pub fn new(
        method: Method,
        path: &'static str,
        id: &'static str,
        summary: &'static str,
    ) -> Self {
        Self { method, path, id, summary, ..Self::default() }
    }

    pub fn get(path: &'static str, id: &'static str, summary: &'static str) -> Self {
        Self::new(Method::GET, path, id, summary)
    }

    pub fn post(path: &'static str, id: &'static str, summary: &'static str) -> Self {
        Self::new(Method::POST, path, id, summary)
    }

    pub fn query<T: JsonSchema>(self) -> Self {
        Self { query: Some(T::json_schema), ..self }
    }

    pub fn header(mut self, header: (&'static str, &'static str)) -> Self {
        self.headers.push(header);
        self
    }

    pub fn takes(mut self, contents: impl IntoIterator<Item = Content>) -> Self {
        self.takes.extend(contents);
        self
    }

    pub fn answers(mut self, status: u16, content: impl Into<Option<Content>>) -> Self {
        self.answers.push((status, content.into()));
        self
    }

    /// Adds an answer with the status 200 and `T` as JSON.
    pub fn gives<T: JsonSchema>(self) -> Self {
        self.answers(200, Content::json::<T>())
    }

    pub fn without_bearer(self) -> Self {
        Self { needs_no_bearer: true, ..self }
    }
}

pub struct Routes<S = ()> {
    pub router: Router<S>,
    pub operations: Vec<Operation>,
}

impl<S: Clone + Send + Sync + 'static> From<Router<S>> for Routes<S> {
    fn from(router: Router<S>) -> Self {
        Self { router, operations: Vec::new() }
    }
}

impl<S: Clone + Send + Sync + 'static> Default for Routes<S> {
    fn default() -> Self {
        Router::new().into()
    }
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub fn add<H: Handler<T, S>, T: 'static>(self, handler: H, operation: Operation) -> Self {
        self.add_layered(handler, operation, |route| route)
    }

    pub fn add_layered<H: Handler<T, S>, T: 'static>(
        mut self,
        handler: H,
        operation: Operation,
        layer: impl FnOnce(MethodRouter<S>) -> MethodRouter<S>,
    ) -> Self {
        let method =
            MethodFilter::try_from(operation.method.clone()).expect("it is a usual method");
        self.router = self.router.route(operation.path, layer(on(method, handler)));
        self.operations.push(operation);
        self
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.operations.extend(other.operations);
        self.map(|router| router.merge(other.router))
    }

    pub fn map<T>(self, change: impl FnOnce(Router<S>) -> Router<T>) -> Routes<T> {
        Routes { router: change(self.router), operations: self.operations }
    }
}
