//! Finds a failed command's error at the end of what it printed. Most runtimes print a stack, or
//! their own version, after it.

use std::sync::LazyLock;

use regex::Regex;

/// The lines that follow an error, and are not it.
const TRAILER: &str = r"^(\s|$|\}$|Node\.js v|Caused by: |note: |stack backtrace:|exit status \d|goroutine \d|\[signal |Require stack:|- /|created by |[\w./*()\[\]]+\(.*\)$)";
/// An error with its type, as Python, Node, Java and C# write it, and as Ruby does.
const TYPED: [&str; 2] = [
    r#"^(Uncaught |Unhandled exception\. |Exception in thread "[^"]*" )?([\w$]+\.)*(?<class>([A-Z]\w*)?(Error|Exception))( \[\w+\])?(: (?<message>.*))?$"#,
    r"^\S+:\d+:in .*?': (?<message>.*) \((\w+::)*(?<class>[A-Z]\w*)\)$",
];

/// Returns the error's type, if that is plain, and its message.
pub(super) fn of(printed: &str) -> (Option<&str>, &str) {
    static PATTERNS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [TRAILER, TYPED[0], TYPED[1]].map(|pattern| Regex::new(pattern).expect("it is valid"))
    });
    let [trailer, typed @ ..] = &*PATTERNS;
    let last = || printed.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
    let line = printed.lines().rfind(|line| !trailer.is_match(line)).unwrap_or_else(last);
    match typed.iter().find_map(|pattern| pattern.captures(line)) {
        Some(found) => {
            let text = |name| found.name(name).map(|part| part.as_str());
            (text("class"), text("message").unwrap_or_default())
        }
        None => (None, line.trim()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_error_is_found_above_its_stack() {
        for (printed, class, message) in [
            (
                "throw x\n^\n\nRangeError: too far\n    at f (s.js:1:7)\n\nNode.js v20.20.2\n",
                Some("RangeError"),
                "too far",
            ),
            (
                "TypeError [ERR_X]: no\n    at f {\n  code: 'ERR_X'\n}\n\nNode.js v22.1.0",
                Some("TypeError"),
                "no",
            ),
            (
                "Traceback:\n  File \"a\"\njson.decoder.JSONDecodeError: bad\n",
                Some("JSONDecodeError"),
                "bad",
            ),
            (
                "Exception in thread \"main\" java.io.IOException: shut\n\tat A.b(A.java:1)\nCaused by: x\n\t... 1 more",
                Some("IOException"),
                "shut",
            ),
            (
                "a.rb:1:in `<main>': boom (Net::ReadTimeout)\n\tfrom a.rb:2\n",
                Some("ReadTimeout"),
                "boom",
            ),
            (
                "panic: nil map\n\ngoroutine 1 [running]:\nmain.main()\n\t/a.go:4 +0x1\nexit status 2\n",
                None,
                "panic: nil map",
            ),
            (
                "thread 'main' panicked at a.rs:1:1:\nno rows\nnote: run with `RUST_BACKTRACE=1`\n",
                None,
                "no rows",
            ),
            ("ValueError: was handled\ncp: cannot stat 'x'\n", None, "cp: cannot stat 'x'"),
            ("  only this\n", None, "only this"),
        ] {
            assert_eq!(super::of(printed), (class, message));
        }
    }
}
