//! Large and deep inputs end soon, with a result or a refusal.

use std::time::{Duration, Instant};

use levada_proto::Value;

use crate::{output, parse, refusal, sent, valid, with_expression, with_output};

/// Generous, for a debug build on a busy machine: it only tells linear work from quadratic.
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs on the smallest stack that an agent's threads have.
fn bounded<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let began = Instant::now();
    let result = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(2 << 20);
        thread.spawn_scoped(scope, work).unwrap().join().unwrap()
    });
    assert!(began.elapsed() < PATIENCE, "it took {:?}", began.elapsed());
    result
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (1..=count).map(|n| line(n) + "\n").collect()
}

fn nest(open: &str, core: &str, close: &str, depth: usize) -> String {
    format!("{}{core}{}", open.repeat(depth), close.repeat(depth))
}

#[test]
fn ten_thousand_steps_give_a_graph_of_linear_size() {
    let first = "name: t\nfunctions: {f: {handler: m.f}}\nsteps:\n";
    let ones = |count| lines(count, |_| "    - value: 1".into());
    let chain = |indent: &str, code: &str| {
        let step =
            |n| format!("{indent}- {{id: s{n}, call: f, with: {{x: '${{ s{}{code} }}'}}}}", n - 1);
        format!("{indent}- {{id: s0, value: 0}}\n{}", lines(10_000, step))
    };
    for steps in [
        chain("", ".x + 1"),
        format!("- parallel:\n{}", chain("  ", "")),
        format!("- parallel:\n{}- parallel:\n{}", ones(5000), ones(5000)),
        format!(
            "- parallel:\n  - id: wide\n    parallel:\n{}{}",
            ones(5000),
            lines(5000, |_| "  - {needs: wide, value: 1}".into())
        ),
        format!("- &step {{value: 1}}\n{}", "- *step\n".repeat(10_000)),
    ] {
        bounded(|| {
            let graph = valid(&format!("{first}{steps}")).graph;
            let edges: usize = graph.ops().map(|(id, _)| graph.predecessors(id).count()).sum();
            assert!(graph.ops().len() > 10_000 && edges < 40_000, "{edges} edges");
        });
    }
}

#[test]
fn each_limit_is_named() {
    let function = |setting: String| {
        format!("name: t\nsteps: []\nfunctions:\n  f:\n    handler: m.f\n    {setting}")
    };
    let aliases = |first: &str, count, line: &dyn Fn(usize) -> String| {
        let item = |n| format!("- &a{n} {}", line(n - 1));
        with_output(&format!("\n- &a0 {first}\n{}", lines(count, item)))
    };
    let ring = |n| format!("  - {{id: s{n}, needs: s{}, value: 1}}", n % 10_000 + 1);
    let sources = [
        ("a large file", "#".repeat(9 << 20)),
        ("deep brackets", with_output(&nest("[", "", "]", 100_000))),
        ("deep dashes", with_output(&format!("\n{}1", "- ".repeat(100_000)))),
        ("deep blocks", format!("name: t\nsteps: {}", nest("[{steps: ", "[]", "}]", 45))),
        ("deep aliases", aliases("1", 100, &|n| nest("[", &format!("*a{n}"), "]", 50))),
        ("an alias bomb", aliases("1", 40, &|n| format!("[*a{n}, *a{n}, *a{n}]"))),
        ("a merge bomb", aliases("{a: 1}", 40, &|n| format!("{{<<: [*a{n}, *a{n}, *a{n}]}}"))),
        ("a text bomb", aliases(&"x".repeat(1 << 20), 1000, &|_| "[*a0]".into())),
        ("a long expression", with_expression(&format!("[{}]", "1,".repeat(10_000)))),
        (
            "many expressions",
            aliases(&format!("${{ {}1 }}", "1||".repeat(5000)), 100, &|_| "[*a0]".into()),
        ),
        ("a deep expression", with_expression(&nest("(", "1", ")", 101))),
        ("a long key", format!("name: t\n? {}\n: 1", "k".repeat(100_000))),
        ("a long cycle", format!("name: t\nsteps:\n- parallel:\n{}", lines(10_000, ring))),
        (
            "many functions",
            format!(
                "name: t\nfunctions:\n{}",
                lines(1001, |n| format!("  f{n}: {{handler: m.f}}"))
            ),
        ),
        ("a large env", function(format!("env: {{A: {}}}", "x".repeat(200_000)))),
        ("many errors", function(format!("retry: {{attempts: 2, errors: [{}]}}", "E,".repeat(33)))),
    ];
    let told = |(title, source): (&str, String)| {
        format!("=== {title}\n{}\n", bounded(|| refusal(&source)))
    };
    insta::assert_snapshot!("limits", sources.map(told).concat());
}

#[test]
fn the_deepest_blocks_compile() {
    let source = format!("name: t\nsteps: {}", nest("[{parallel: ", "[]", "}]", 44));
    bounded(|| crate::graphs::assert_sound(&valid(&source)));
}

/// Each goes as deep as the limit allows, inside the deepest YAML, and at its core does the work
/// that itself recurses most.
#[test]
fn the_deepest_expressions_fit_a_small_stack() {
    let input = Value::from_json(nest("[", "1", "]", 100).as_bytes()).unwrap();
    let pattern = nest("(", "a", ")*", 15);
    let core = format!("(input == input ? string(input).matches('{pattern}') : false)");
    for (open, close) in [
        ("(", ")"),
        ("[", "][0]"),
        ("{'a': ", "}.a"),
        ("[1].map(x, ", ")[0]"),
        ("[1].all(x, ", ")"),
        ("[1].exists_one(x, ", ")"),
        ("[1].filter(x, ", ") != []"),
        ("bool(", ")"),
        ("!(", ")"),
        ("false ? false : ", ""),
        ("false || true && (", ")"),
        ("{}.?a.orValue(", ")"),
        ("optional.of(", ").value()"),
        ("[?optional.of(", ")][0]"),
        ("optional.of(1).optMap(x, ", ").value()"),
        ("[1].map(x, optional.of(", ")).unwrapOpt()[0]"),
        ("cel.bind(x, 1, ", ")"),
        ("[true].sortBy(x, ", ")[0]"),
        ("{'a': 1}.transformMap(k, v, ", ").a"),
        ("", " == true"),
        ("", ".bool()"),
    ] {
        let source = |depth| {
            let expression = format!("\"${{ {} }}\"", nest(open, &core, close, depth));
            with_output(&nest("{a: ", &expression, "}", 89))
        };
        bounded(|| {
            let most = ((16 << 10) - 200) / (open.len() + close.len());
            let message = refusal(&source(most));
            assert!(message.contains("at most 100 deep"), "{open}{close}: {message}");
            let depths: Vec<usize> = (0..=101).collect();
            let deepest = depths.partition_point(|depth| parse(&source(*depth)).is_ok()) - 1;
            assert!(deepest >= 20, "{open}{close}: {deepest}");
            let result = output(&valid(&source(deepest & !1)), &sent(&input));
            assert_eq!(result, Ok(nest("{\"a\":", "true", "}", 89)), "{open}{close}");
        });
    }
}

#[test]
fn the_parser_gives_up_on_long_nonsense() {
    for piece in
        ["(", "[", "{1:", "f(", "a.b(", "a[", "a?", "a?b:", "-(", "!-", ".", "a{b:", ")", "a ", "é"]
    {
        for count in [50, 4000] {
            let code = piece.repeat(count) + &"}".repeat(piece.matches('{').count() * count);
            let message = bounded(|| refusal(&with_expression(&code)));
            assert!(message.contains("expression"), "{piece}: {message}");
        }
    }
}

#[test]
fn long_flat_expressions_have_values() {
    for (code, expected) in [
        (format!("size([{}])", "1,".repeat(5000)), "5000"),
        (format!("{}true", "false||".repeat(2000)), "true"),
        (format!("{}1", "1+".repeat(100)), "101"),
    ] {
        let result = bounded(|| output(&valid(&with_expression(&code)), &Value::Null));
        assert_eq!(result.as_deref(), Ok(expected));
    }
}

#[test]
fn a_value_cannot_grow_past_its_limits() {
    let failure = |code: &str, input: &Value| {
        bounded(|| output(&valid(&with_expression(code)), input).unwrap_err())
    };
    let deepest = Value::from_json(nest("[", "1", "]", 100).as_bytes()).unwrap();
    assert!(failure("[input]", &deepest).ends_with("at most 100 deep"));
    let doubled = format!("[1]{}", ".map(x, [x, x])".repeat(40));
    assert!(failure(&doubled, &Value::Null).ends_with("at most 1024 MiB of JSON text"));

    let padding = Value::from("x".repeat(100_000).as_str());
    let layered = (0..50).fold(Value::Null, |inner, _| {
        let deep = (0..45).fold(inner, |inner, _| Value::list(vec![inner]));
        sent(&Value::list(vec![padding.clone(), deep]))
    });
    assert!(failure("input == input", &layered).ends_with("at most 100 deep"));
}

/// Without its price, each of these would run for hours or fill the memory.
#[test]
fn every_costly_operation_counts_against_the_budget() {
    let text = || Value::from("0".repeat(4 << 20).as_str());
    let input = Value::list(vec![text(), text()]);
    for work in [
        "lists.range(1000).all(y, true)",
        "input[0] == input[1]",
        "input[0] <= input[1]",
        "input[0] in input.slice(1, 2)",
        "size(input.sort()) > 0",
        "input[0] + input[1] != ''",
        "!'a'.contains(input[0])",
        "!input[0].matches('1')",
        "!'a'.matches('b' + string(x))",
        "input[0].replace('', input[1]) != ''",
        "input[0].replace('0', '') == ''",
        "size(input[0].split('')) > 0",
        "int(input[0]) == 0",
        "size({input[0]: 1}) == 1",
        "!(input[0] in {'a': 1, 'b': 2})",
        "{'a': 1, 'b': 2}[input[0]]",
        "string(input) != ''",
        "size(input.distinct()) > 0",
        "sets.contains(input, input)",
        "size([0, 1].sortBy(y, input[y])) > 0",
        "'%s'.format([input]) != ''",
        "'%x'.format(input) != ''",
        "input[0].lastIndexOf('1') < 0",
        "duration(input[0]) == duration(0)",
    ] {
        let workflow = valid(&with_expression(&format!("lists.range(1000000).all(x, {work})")));
        let message = bounded(|| output(&workflow, &input)).unwrap_err();
        assert!(message.contains("too many operations"), "{work}: {message}");
    }
}
