use std::fmt;

/// An error that fails a call, with the kind `exception`. `?` makes one of any other error.
#[derive(Debug)]
pub struct Error {
    pub(crate) class: String,
    pub(crate) message: String,
}

impl Error {
    /// Makes an error. `class` is what `error.type` and the `errors` of a `retry` see.
    pub fn new(class: impl Into<String>, message: impl fmt::Display) -> Self {
        Self { class: class.into(), message: message.to_string() }
    }
}

/// Converts any error. Its class is the bare name of its type.
impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        let path = std::any::type_name::<E>().split('<').next().unwrap_or_default();
        Self::new(
            path.rsplit("::").next().unwrap_or(path),
            causes.map(ToString::to_string).collect::<Vec<_>>().join(": "),
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.class, self.message)
    }
}
