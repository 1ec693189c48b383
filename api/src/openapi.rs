//! The OpenAPI document of some routes.

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::routes::{Content, Operation};
use crate::shapes::ProblemDetails;

pub fn describe(operations: &[Operation]) -> Value {
    let settings = SchemaSettings::draft2020_12();
    let mut taken =
        settings.clone().with(|settings| settings.inline_subschemas = true).into_generator();
    let shared = settings.with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut given = shared.for_serialize().into_generator();
    let mut paths = json!({});
    for operation in operations {
        let mut described = json!({
            "operationId": operation.id,
            "summary": operation.summary,
            "parameters": parameters(operation, &mut taken),
            "responses": responses(operation, &mut given),
        });
        for Content(media_type, shape) in &operation.takes {
            described["requestBody"]["content"][media_type]["schema"] = shape(&mut taken).into();
        }
        if operation.needs_no_bearer {
            described["security"] = json!([]);
        }
        paths[operation.path][operation.method.as_str().to_lowercase()] = described;
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Levada",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "Expect new fields, statuses and kinds in later releases.",
        },
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": given.take_definitions(true),
        },
    })
}

fn parameters(operation: &Operation, generator: &mut SchemaGenerator) -> Vec<Value> {
    let text = json!({"type": "string"});
    let variables =
        operation.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    let mut all: Vec<Value> = variables
        .map(|name| json!({"name": name, "in": "path", "required": true, "schema": text}))
        .collect();
    let query = operation.query.map(|shape| shape(generator).to_value()).unwrap_or_default();
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        let is_required =
            query["required"].as_array().is_some_and(|all| all.contains(&json!(name)));
        let about = &schema["description"];
        all.push(json!({"name": name, "in": "query", "required": is_required, "description": about, "schema": schema}));
    }
    for (name, about) in &operation.headers {
        all.push(json!({"name": name, "in": "header", "description": about, "schema": text}));
    }
    all
}

fn responses(operation: &Operation, generator: &mut SchemaGenerator) -> Map<String, Value> {
    let answers = operation.answers.iter().map(|(status, content)| {
        let reason = axum::http::StatusCode::from_u16(*status)
            .ok()
            .and_then(|status| status.canonical_reason());
        (status.to_string(), reason.unwrap_or_default(), *content)
    });
    let problem = Content::of::<ProblemDetails>("application/problem+json");
    let mut responses = Map::new();
    for (status, reason, content) in
        answers.chain([("default".to_owned(), "A problem", Some(problem))])
    {
        let response = responses.entry(status).or_insert(json!({"description": reason}));
        if let Some(Content(media_type, shape)) = content {
            response["content"][media_type]["schema"] = shape(generator).into();
        }
    }
    responses
}
