//! Follows each recipe of the manual from top to bottom, as its reader would.
//!
//! - A block that begins with the comment `# PATH` is a file.
//! - An `sh` block is a server, for another terminal.
//! - In a `console` block, each `$` line is a command, and what follows is what the terminal shows.
//!   `…` stands for any text within a line or, alone on a line, for any lines.

use std::fs;
use std::time::{Duration, Instant};

use regex::Regex;

use crate::harness::{Daemon, User, has_modules, own_address, repository};

/// Commands that only look. The reader repeats them until the cluster has got that far.
const LOOKING: [&str; 4] = ["levada show ", "levada runs ", "levada logs ", "cat "];
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a command as if in one shell with the earlier ones, whose variables it keeps in a file.
const SHELL: &str = r#"exec 2>&1; set -a; . ./variables; eval "$0"; status=$?; export -p > variables; exit $status"#;

struct Reader {
    servers: Vec<Daemon>,
    user: User,
    /// Stands for `127.0.0.1`, so that the tests do not compete for the recipes' ports.
    host: String,
    commands: usize,
}

impl Reader {
    fn follow(pages: &[&str]) {
        let host = own_address().ip().to_string();
        let mut reader = Self { servers: Vec::new(), user: User::new(), host, commands: 0 };
        reader.user.write("variables", "");
        for page in pages {
            let text = fs::read_to_string(repository().join(format!("docs/recipes/{page}.md")));
            let text = text.unwrap().replace("127.0.0.1", &reader.host);
            reader.commands = 0;
            text.split("```").skip(1).step_by(2).for_each(|block| reader.block(block));
            assert!(reader.commands >= 2, "{page} has too few commands");
        }
    }

    fn block(&mut self, block: &str) {
        match block.split_once('\n').unwrap() {
            ("text", _) => {}
            ("sh", "levada dev\n") => self.servers.push(self.user.dev("").0),
            ("sh", command) => {
                let mut words = command.split_whitespace();
                let mut server =
                    self.user.spawn(self.user.command(words.next().unwrap()).args(words));
                server.wait_for("Ready");
                self.servers.push(server);
            }
            ("console", _) => {
                for example in block.split("\n$ ").skip(1) {
                    let (command, shown) = example.split_once('\n').unwrap_or((example, ""));
                    self.command(command, shown);
                }
            }
            (_, file) => {
                let path = file.lines().next().and_then(|line| line.strip_prefix("# "));
                self.user.write(path.unwrap_or_else(|| panic!("no file name in:\n{file}")), file);
            }
        }
    }

    fn command(&mut self, command: &str, shown: &str) {
        self.commands += 1;
        // What follows the debugger's prompt is typed, and without a terminal it is not echoed.
        let prompts = Regex::new(r"(?m)^\(Pdb\) (.*)\n?").unwrap();
        let typed = prompts.captures_iter(shown).map(|prompt| format!("{}\n", &prompt[1]));
        self.user.write("typed", typed.collect::<String>());
        let expected = pattern(&prompts.replace_all(shown, "(Pdb) "));
        let should_fail = shown.lines().any(|line| line.starts_with("error: "));
        let may_repeat = LOOKING.iter().any(|start| command.starts_with(start));
        let deadline = Instant::now() + PATIENCE;
        loop {
            let (has_failed, printed) = self.run(command);
            if has_failed == should_fail && expected.is_match(&format!("{}\n", printed.trim_end()))
            {
                return;
            }
            assert!(
                may_repeat && Instant::now() < deadline,
                "`{command}` (failed: {has_failed}) printed:\n{printed}\nThe recipe shows:\n{shown}"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    /// Returns whether it failed, and its stdout and stderr together.
    fn run(&self, command: &str) -> (bool, String) {
        let mut shell = self.user.command("bash");
        shell.args(["-c", SHELL, command]).env("PATH", crate::docs::path_with_levada());
        shell.stdin(fs::File::open(self.user.path("typed")).unwrap());
        if command.contains("pytest") {
            // In place of `pip install`.
            shell.env("PYTHONPATH", repository().join("sdk/python"));
            shell.env("PYTEST_PLUGINS", "levada.pytest_plugin").env("PYTHONDONTWRITEBYTECODE", "1");
        }
        let output = shell.output().unwrap();
        (!output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

fn pattern(shown: &str) -> Regex {
    let line = |line: &str| match line {
        "…" => r"(.*\n)*".to_owned(),
        _ => regex::escape(line.trim_end()).replace('…', ".*") + r" *\n",
    };
    Regex::new(&format!("^{}$", shown.trim_end().split('\n').map(line).collect::<String>()))
        .unwrap()
}

/// Makes a test of each list of pages, and checks that the lists leave out no recipe.
macro_rules! recipes {
    ($($test:ident: $pages:expr $(, if $condition:expr)?;)*) => {
        $(
            #[test]
            fn $test() {
                $(if !$condition {
                    return;
                })?
                Reader::follow(&$pages);
            }
        )*

        #[test]
        fn every_recipe_is_followed() {
            let followed = [$(&$pages[..]),*].concat();
            for entry in fs::read_dir(repository().join("docs/recipes")).unwrap() {
                let path = entry.unwrap().path();
                assert!(followed.contains(&path.file_stem().unwrap().to_str().unwrap()), "{path:?}");
            }
        }
    };
}

recipes! {
    a_model_is_loaded_once: ["load-a-model"];
    an_api_is_called_through_its_failures: ["call-an-api"];
    bad_items_are_skipped: ["skip-bad-items"];
    a_failure_is_told: ["notify"];
    a_run_waits_for_its_approval: ["approve"];
    a_schedule_is_backfilled: ["backfill"];
    a_project_is_tested: ["project"], if has_modules("pytest");
    a_failed_step_is_debugged_mended_and_resumed: ["debug-a-step", "mend-and-resume"];
}
