//! Rewrites a pattern from RE2's syntax, which CEL uses, to that of the `regex` crate.
//!
//! In RE2, `\d`, `\s`, `\w` and `\b` know only ASCII. It has `\Q…\E` and octal escapes, and it takes
//! as plain characters a `{` that begins no count and, in a class, `[`, `&&`, `--` and `~~`.
//! Whatever is wrong is passed on as it is, for the crate to report.

pub(super) fn translate(pattern: &str) -> String {
    let mut translator = Translator { rest: pattern, output: String::new() };
    while !translator.rest.is_empty() {
        translator.piece();
    }
    translator.output
}

struct Translator<'a> {
    rest: &'a str,
    output: String,
}

impl<'a> Translator<'a> {
    fn take(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.ceil_char_boundary(bytes));
        self.rest = rest;
        taken
    }

    fn copy(&mut self, bytes: usize) {
        let taken = self.take(bytes);
        self.output.push_str(taken);
    }

    /// If the rest begins with `old`, writes `new` in its place.
    fn replace(&mut self, old: &str, new: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(old) else { return false };
        self.rest = rest;
        self.output.push_str(new);
        true
    }

    fn piece(&mut self) {
        if self.replace(r"\b", r"(?-u:\b)") || self.replace(r"\B", r"(?-u:\B)") {
            return;
        }
        if let Some(quoted) = self.rest.strip_prefix(r"\Q") {
            let (literal, rest) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            self.output.push_str(&regex::escape(literal));
            self.rest = rest;
        } else if self.replace("[", "[") {
            self.class();
        } else if self.rest.starts_with('\\') {
            if !self.named_class() {
                self.character();
            }
        } else if self.begins_count() || !self.replace("{", r"\{") {
            self.copy(1);
        }
    }

    /// Returns true before `{n}`, `{n,}` or `{n,m}`.
    fn begins_count(&self) -> bool {
        let Some(inside) = self.rest.strip_prefix('{') else { return false };
        let is_digit = |c: char| c.is_ascii_digit();
        let after = inside.trim_start_matches(is_digit);
        let after = after.strip_prefix(',').map_or(after, |it| it.trim_start_matches(is_digit));
        inside.starts_with(is_digit) && after.starts_with('}')
    }

    /// Translates what follows a `[`, up to its `]`.
    fn class(&mut self) {
        self.replace("^", "^");
        // A `]` that comes first is a member.
        while !self.rest.is_empty() {
            if let Some(name) = self.rest.strip_prefix("[:").and_then(|it| it.split_once(":]"))
                && name.0.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'^')
            {
                self.copy(name.0.len() + 4);
            } else if !self.named_class() {
                self.character();
                if !self.rest.starts_with("-]") && self.replace("-", "-") {
                    self.character();
                }
            }
            if self.replace("]", "]") {
                return;
            }
        }
    }

    /// Translates `\d`, `\pL` or the like. Returns false if the rest begins with none.
    fn named_class(&mut self) -> bool {
        const ASCII: [(&str, &str); 6] = [
            (r"\d", "[0-9]"),
            (r"\D", "[^0-9]"),
            (r"\s", r"[\t\n\f\r\x20]"),
            (r"\S", r"[^\t\n\f\r\x20]"),
            (r"\w", "[0-9A-Za-z_]"),
            (r"\W", "[^0-9A-Za-z_]"),
        ];
        const BRACED: [(&str, &str); 4] =
            [(r"\p{^", r"\P{"), (r"\P{^", r"\p{"), (r"\p{", r"\p{"), (r"\P{", r"\P{")];
        if BRACED.iter().any(|(old, new)| self.replace(old, new)) {
            self.copy_through_brace();
        } else if self.rest.starts_with(r"\p") || self.rest.starts_with(r"\P") {
            self.copy(3);
        } else {
            return ASCII.iter().any(|(old, new)| self.replace(old, new));
        }
        true
    }

    fn copy_through_brace(&mut self) {
        self.copy(self.rest.find('}').map_or(self.rest.len(), |at| at + 1));
    }

    /// Translates one character, escaped or not, so that it stands for itself.
    fn character(&mut self) {
        match self.rest.as_bytes() {
            [b'\\', b'x' | b'u' | b'U', b'{', ..] => self.copy_through_brace(),
            [b'\\', b'x', ..] => self.copy(4),
            [b'\\', b'0', ..] | [b'\\', b'1'..=b'7', b'0'..=b'7', ..] => {
                self.take(1);
                let digits = self.rest.bytes().take(3).take_while(|it| matches!(it, b'0'..=b'7'));
                let digits = self.take(digits.count()).bytes();
                let code = digits.fold(0, |sum, digit| sum * 8 + u32::from(digit - b'0'));
                self.output.push_str(&format!(r"\x{{{code:x}}}"));
            }
            [b'\\', b'<' | b'>', ..] => {
                self.take(1);
                self.copy(1);
            }
            [b'\\', ..] => self.copy(2),
            _ => {
                let plain = self.take(1);
                self.output.push_str(&regex::escape(plain));
            }
        }
    }
}
