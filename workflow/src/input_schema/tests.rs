use levada_proto::Value;

use crate::Workflow;

fn parse(settings: &str) -> Result<Workflow, String> {
    let yaml = format!("name: app\n{settings}\nsteps: [{{value: 1}}]");
    Workflow::parse(&yaml, "levada.yaml".as_ref()).map_err(|error| error.to_string())
}

fn check(schema: &str, input: &Value) -> String {
    let schema = parse(&format!("input_schema: {schema}")).unwrap().input_schema.unwrap();
    let why = schema.check(input).err().unwrap_or_default();
    why.trim_start_matches("the input does not fit `input_schema`: ").to_owned()
}

#[test]
fn an_input_that_does_not_fit_is_named_by_its_place_and_not_quoted() {
    let schema = "
  type: object
  required: [lines]
  additionalProperties: false
  properties:
    day: {type: string, format: date}
    default: {enum: [a, b]}
    by name: {additionalProperties: {type: boolean}}
    lines: {type: array, items: {$ref: '#/$defs/line'}}
  $defs:
    line: {required: [price], properties: {price: {type: number, minimum: 0}}}";
    for (input, why) in [
        (r#"{"lines": [{"price": 1}], "day": "2026-02-28", "default": "a"}"#, ""),
        ("{}", r#"`input` lacks "lines""#),
        (r#"{"lines": [{"price": 1}, {}]}"#, r#"`input.lines[1]` lacks "price""#),
        (
            r#"{"lines": [{"price": "hunter2"}]}"#,
            r#"`input.lines[0].price` is not of type "number""#,
        ),
        (r#"{"lines": [], "day": "2026-02-30"}"#, r#"`input.day` is not a "date""#),
        (
            r#"{"lines": [], "by name": {"7": 1}}"#,
            r#"`input["by name"]["7"]` is not of type "boolean""#,
        ),
        (
            r#"{"lines": [], "dya": 1}"#,
            "in `input`: Additional properties are not allowed ('dya' was unexpected)",
        ),
    ] {
        assert_eq!(check(schema, &Value::from_json(input.as_bytes()).unwrap()), why);
    }
}

#[test]
fn only_a_file_fits_the_format_binary_and_fits_no_other_type() {
    let schema = "
  properties:
    one: {type: string, format: binary, minLength: 100}
    maybe: {type: [string, 'null'], format: binary}
    many: {type: array, items: {format: binary}}
    text: {type: string}
    number: {type: number}";
    let file = || Value::Bytes(vec![1, 2].into());
    let named = Value::record([("name", "a.png".into()), ("data", file())]);
    for (key, value, why) in [
        ("one", file(), ""),
        ("one", "a.png".into(), "`input.one` must be a file"),
        ("one", Value::Null, "`input.one` must be a file"),
        ("maybe", Value::Null, ""),
        ("many", Value::list(vec![named, file()]), ""),
        ("many", Value::list(vec![Value::Int(1)]), "`input.many[0]` must be a file"),
        ("text", file(), "`input.text` must not be a file"),
        ("number", file(), "`input.number` must not be a file"),
        ("other", file(), ""),
    ] {
        assert_eq!(check(schema, &Value::record([(key, value)])), why, "{key}");
    }
    assert_eq!(check("{format: binary}", &file()), "");
    assert_eq!(check("{type: object}", &file()), "`input` must not be a file");
}

#[test]
fn a_bad_schema_and_a_schedule_that_does_not_fit_are_refused_at_their_lines() {
    for (settings, place, says) in [
        ("input_schema:\n  properties:\n    n: {type: int}", ":4:", "bad `input_schema`"),
        ("input_schema: {$ref: 'other.json'}", ":2:", "other.json"),
        ("input_schema: {pattern: '('}", ":2:", "bad `input_schema`"),
        ("input_schema: schema.json", ":2:", "must be a map"),
        ("input_schema: {required: [n]}\nschedules:\n  - cron: '@daily'", ":4:", r#"lacks "n""#),
    ] {
        let error = parse(settings).unwrap_err();
        let first = error.lines().next().unwrap();
        assert!(first.contains(place) && first.contains(says), "{error}");
    }
}

#[test]
fn a_schema_that_refers_to_itself_ends() {
    assert_eq!(check("{$ref: '#', type: number}", &Value::Int(1)), "");
}
