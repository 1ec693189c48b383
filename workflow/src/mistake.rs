//! Errors in a workflow's file, and how they are shown.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use annotate_snippets::{Annotation, AnnotationKind, Group, Level, Renderer, Snippet};

/// Byte offsets in the file.
pub(crate) type Span = Range<usize>;

/// The longest message. One may quote anything in the file.
const MESSAGE_CHARS: usize = 300;

const CHOICES_SHOWN: usize = 20;

/// A workflow that cannot run. Displays as a finished message for its author.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    pub(crate) fn of_file(file: &Path, message: &str, help: Option<&str>) -> Self {
        Self::new(file.display(), message, None, help)
    }

    /// The first line is `place: message`, which editors and scripts can read.
    fn new(
        place: impl Display,
        message: &str,
        snippet: Option<Snippet<'_, Annotation<'_>>>,
        help: Option<&str>,
    ) -> Self {
        let help = help.map(|help| Level::HELP.message(shorten(help, MESSAGE_CHARS)));
        // Whoever prints this says "error".
        let title = format!("{place}: {}", shorten(message, MESSAGE_CHARS));
        let group = Group::with_title(Level::ERROR.no_name().primary_title(title));
        Self(Renderer::plain().render(&[group.elements(snippet).elements(help)]))
    }
}

/// An error at a place in the file, not yet formatted.
#[derive(Debug)]
pub(crate) struct Mistake {
    span: Span,
    /// The value of the scalar at the span, and an offset in it.
    inside: Option<(Arc<str>, usize)>,
    message: String,
    help: Option<String>,
}

impl Mistake {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, inside: None, message: message.into(), help: None }
    }

    pub fn into_message(self) -> String {
        self.message
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Narrows the position to an offset in `text`, the value of the scalar at the span.
    pub fn inside(self, text: &Arc<str>, offset: usize) -> Self {
        Self { inside: Some((text.clone(), offset)), ..self }
    }

    /// Suggests the known word nearest to a wrong one, or else adds the choices to the help.
    pub fn suggest<'a>(self, wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<&str> = known.into_iter().collect();
        let plain = |word: &str| word.chars().take(40).collect::<String>().to_lowercase();
        let wrong = plain(wrong);
        let letters = |word: &str| BTreeSet::from_iter(word.chars());
        // `whit` is nearer to `wait`, but is meant to be `with`.
        let likeness = |word| {
            let is_jumble = letters(&wrong) == letters(&plain(word));
            strsim::normalized_damerau_levenshtein(&wrong, &plain(word))
                + if is_jumble { 0.3 } else { 0.0 }
        };
        let rated = known.iter().rev().map(|word| (likeness(word), word));
        let choices = || {
            let more = if known.len() > CHOICES_SHOWN { " and more" } else { "" };
            let one_of = if known.len() > 1 { "one of " } else { "" };
            format!("{one_of}`{}`{more}", known[..known.len().min(CHOICES_SHOWN)].join("`, `"))
        };
        let help = match (rated.max_by(|a, b| a.0.total_cmp(&b.0)), &self.help) {
            (Some((0.5.., word)), _) => format!("did you mean `{word}`?"),
            (Some(_), None) => format!("expected {}", choices()),
            (Some(_), Some(help)) if known.len() <= CHOICES_SHOWN => {
                format!("{help}; or use {}", choices())
            }
            _ => return self,
        };
        self.help(help)
    }

    pub fn render(&self, file: &Path, source: &str) -> Invalid {
        let at = source.floor_char_boundary(self.offset(source));
        // YAML also ends a line with a lone `\r`. These replacements move no offset.
        let lines = source.split("\r\n").map(|part| part.replace('\r', "\n"));
        let source = lines.collect::<Vec<_>>().join("\r\n");
        let line = source[..at].matches('\n').count() + 1;
        let column = source[..at].chars().rev().take_while(|c| *c != '\n').count() + 1;
        let snippet = Snippet::source(source).annotation(AnnotationKind::Primary.span(at..at));
        let place = format_args!("{}:{line}:{column}", file.display());
        Invalid::new(place, &self.message, Some(snippet), self.help.as_deref())
    }

    /// Returns the mistake's offset in the file. Quotes, escapes and indentation add to a scalar
    /// there, but keep the order of its visible characters.
    fn offset(&self, source: &str) -> usize {
        let narrowed = || {
            let (text, offset) = self.inside.as_ref()?;
            let mut in_file = source.get(self.span.clone())?.char_indices();
            for (at, wanted) in text.char_indices().filter(|(_, c)| !c.is_whitespace()) {
                let (found, _) = in_file.find(|(_, c)| *c == wanted)?;
                if at >= *offset {
                    return Some(found);
                }
            }
            None
        };
        self.span.start + narrowed().unwrap_or(0)
    }
}

/// Fits a user's text into one line, and leaves out its middle if it is long.
pub(crate) fn shorten(text: &str, most_chars: usize) -> String {
    let half = most_chars / 2;
    let ends = text.char_indices().nth(half).zip(text.char_indices().nth_back(half - 1));
    let short = match ends {
        Some(((head, _), (tail, _))) if head < tail => {
            format!("{}…{}", &text[..head], &text[tail..])
        }
        _ => text.to_owned(),
    };
    short.replace(char::is_control, " ")
}
