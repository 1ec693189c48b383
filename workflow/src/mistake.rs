//! Errors in a workflow's file, and how they are shown.

use std::ops::Range;
use std::path::Path;

/// Byte offsets in the file.
pub(crate) type Span = Range<usize>;

/// How much of a long line is shown on each side of the mistake.
const CONTEXT_CHARS: usize = 70;

/// A workflow that cannot run. Displays as a finished message for its author.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    pub(crate) fn of_file(file: &Path, message: &str, help: Option<&str>) -> Self {
        Self(format!("{}: {message}{}", file.display(), help_line(help)))
    }
}

#[derive(Debug)]
pub(crate) struct Mistake {
    span: Span,
    /// Points inside the span: at this text, and then that many characters on.
    inside: Option<(String, usize)>,
    message: String,
    help: Option<String>,
}

impl Mistake {
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { span, inside: None, message: message.into(), help: None }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Narrows the position, if quoting and escapes have left `text` as it is in the file.
    pub fn inside(self, text: &str, characters_on: usize) -> Self {
        Self { inside: Some((text.to_owned(), characters_on)), ..self }
    }

    /// Suggests the known word nearest to a wrong one.
    pub fn suggest<'a>(self, wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<&str> = known.into_iter().collect();
        let lowercase = wrong.chars().take(100).collect::<String>().to_lowercase();
        let likeness = |word: &&str| strsim::normalized_damerau_levenshtein(&lowercase, word);
        let nearest =
            known.iter().rev().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        match nearest {
            None => self,
            Some(word) if likeness(&word) >= 0.5 || known.len() > 20 => {
                self.help(format!("did you mean `{word}`?"))
            }
            Some(_) => self.help(format!("expected one of `{}`", known.join("`, `"))),
        }
    }

    pub fn render(&self, file: &Path, source: &str) -> Invalid {
        let at = source.floor_char_boundary(self.offset(source));
        let line_start = source[..at].rfind(['\n', '\r']).map_or(0, |end| end + 1);
        let number = source[..at].matches('\n').count() + 1;
        let before: Vec<char> = source[line_start..at].chars().collect();
        let column = before.len() + 1;
        let before = &before[before.len().saturating_sub(CONTEXT_CHARS)..];
        let after = source[at..].chars().take_while(|c| !matches!(c, '\n' | '\r'));
        let shown = before.iter().copied().chain(after.take(CONTEXT_CHARS));
        let shown: String = shown.map(|c| if c.is_control() { ' ' } else { c }).collect();
        Invalid(format!(
            "{}:{number}:{column}: {}\n  | {shown}\n  | {}^{}",
            file.display(),
            self.message,
            " ".repeat(before.len()),
            help_line(self.help.as_deref()),
        ))
    }

    fn offset(&self, source: &str) -> usize {
        let narrowed = || {
            let (text, characters_on) = self.inside.as_ref()?;
            let found = source.get(self.span.clone())?.find(text.as_str())?;
            let skipped = text.chars().take(*characters_on).map(char::len_utf8).sum::<usize>();
            Some(found + skipped)
        };
        self.span.start + narrowed().unwrap_or(0)
    }
}

fn help_line(help: Option<&str>) -> String {
    help.map(|help| format!("\n  help: {help}")).unwrap_or_default()
}
