//! A JSON Schema of `levada.yaml`, for editors. It knows shapes, but not names or expressions.

use serde_json::{Map, Value, json};

use crate::keys::{self, Key, Shape};

pub fn json_schema() -> Value {
    let kinds = keys::STEP_KINDS.iter().map(|own| record(own.iter().chain(keys::ANY_STEP)));
    let mut schema = json!({
        // This is the latest draft that all editors know.
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Levada workflow",
    });
    if let (Value::Object(schema), Value::Object(file)) = (&mut schema, record(keys::FILE)) {
        schema.extend(file);
    }
    schema["definitions"] =
        json!({"function": record(keys::FUNCTION), "step": {"anyOf": Value::from_iter(kinds)}});
    schema
}

fn record<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Value {
    let (mut properties, mut required) = (Map::new(), Vec::<&str>::new());
    for Key { name, shape, about, is_required } in keys {
        let mut property = describe(*shape);
        property["description"] = json!(about);
        properties.insert((*name).into(), property);
        required.extend(is_required.then_some(*name));
    }
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn describe(shape: Shape) -> Value {
    let list = |item: &Shape| json!({"type": "array", "items": describe(*item)});
    match shape {
        Shape::Any => json!({}),
        Shape::Text => json!({"type": "string"}),
        Shape::Word => json!({"type": ["string", "number", "boolean"]}),
        Shape::Boolean => json!({"type": "boolean"}),
        Shape::Number => json!({"type": "number"}),
        Shape::Count(least) => json!({"type": "integer", "minimum": least}),
        Shape::Duration => {
            json!({"type": ["string", "number"], "minimum": 0, "examples": ["30s", "5m"]})
        }
        Shape::Size => {
            json!({"type": "string", "pattern": "[0-9.] *(B|[kKMGT]B?|[KMGT]iB?)$", "examples": ["512Mi"]})
        }
        Shape::Choice(names) => json!({"enum": names}),
        Shape::Record(keys) => record(keys),
        // Beside a bare `$ref`, a description would be ignored.
        Shape::Function => json!({"allOf": [{"$ref": "#/definitions/function"}]}),
        Shape::Step => json!({"$ref": "#/definitions/step"}),
        Shape::List(item) => list(item),
        Shape::OneOrMore(item) => json!({"anyOf": [describe(*item), list(item)]}),
        Shape::Map(value) => json!({"type": "object", "additionalProperties": describe(*value)}),
        Shape::OrText(other) => json!({"anyOf": [describe(*other), {"type": "string"}]}),
        Shape::OrNull(other) => json!({"anyOf": [describe(*other), {"type": "null"}]}),
    }
}
