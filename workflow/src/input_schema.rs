//! A workflow's `input_schema`, a JSON Schema in which `format: binary` marks a file.

use jsonschema::error::ValidationErrorKind;
use jsonschema::{Keyword, PatternOptions, ValidationError, Validator};
use levada_proto::Value;
use serde_json::{Map, Value as Json};

use crate::mistake::{Mistake, shorten};
use crate::yaml::{Kind, Node};

/// The text that stands for bytes while an input is checked.
const FILE: &str = "\0file\0";
/// Our own keyword, which says whether a value must be a file or must not be one.
const IS_FILE: &str = "x-levada-file";
/// The keywords whose values are data.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
/// The keywords whose values map the user's names to schemas.
const BY_NAME: [&str; 6] =
    ["properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"];

const MAX_SCHEMA_BYTES: usize = 256 << 10;
const MESSAGE_CHARS: usize = 300;

#[derive(Debug)]
pub struct InputSchema {
    /// The schema as it was written.
    pub source: Json,
    validator: Validator,
    /// About what a check costs besides reading the input, as so many bytes of JSON.
    cost: u64,
}

impl InputSchema {
    pub(crate) fn read(node: &Node) -> Result<Self, Mistake> {
        node.entries("`input_schema`")?;
        let source = node_json(node)?;
        let text = source.to_string();
        if text.len() > MAX_SCHEMA_BYTES {
            let limit = MAX_SCHEMA_BYTES >> 10;
            return Err(node.mistake(format!("`input_schema` may take {limit} KiB as JSON")));
        }
        let build = |schema: &Json| {
            let validator = jsonschema::options()
                .should_validate_formats(true)
                .with_pattern_options(PatternOptions::regex())
                .with_keyword(IS_FILE, |_, rule, _| Ok(Box::new(FileRule(rule.clone()))))
                .build(schema);
            validator.map_err(|error| {
                let mistake = at_pointer(node, error.instance_path().as_str());
                mistake.mistake(format!("bad `input_schema`: {error}"))
            })
        };
        // The schema is first checked as it was written, so that errors quote that.
        build(&source)?;
        let mut marked = source.clone();
        mark_files(&mut marked);
        // References can make a short schema do any amount of work.
        let cost = if text.contains("\"$ref\"") { u64::MAX } else { text.len() as u64 };
        Ok(Self { validator: build(&marked)?, source, cost })
    }

    /// Returns the cost of [`InputSchema::check`], for `blocking_if_large`.
    pub fn cost(&self, input: &Value) -> u64 {
        let weight = input.weight();
        let reading = if weight.stored { u64::MAX } else { weight.text_bytes.saturating_mul(4) };
        reading.saturating_add(self.cost)
    }

    /// Checks an input. An error names the first place that does not fit. It quotes no value, which
    /// may be large or secret.
    pub fn check(&self, input: &Value) -> Result<(), String> {
        let instance = value_json(input)?;
        self.validator.validate(&instance).map_err(|error| {
            let place = format!("`{}`", place_of(&instance, error.instance_path().as_str()));
            let why = match error.kind() {
                ValidationErrorKind::Required { property } => format!("{place} lacks {property}"),
                ValidationErrorKind::Custom { message, .. } => format!("{place} {message}"),
                _ if *error.instance().as_ref() == FILE => format!("{place} must not be a file"),
                _ => match error.masked_with(&*place).to_string() {
                    why if why.contains(&place) => why,
                    why => format!("in {place}: {why}"),
                },
            };
            format!("the input does not fit `input_schema`: {}", shorten(&why, MESSAGE_CHARS))
        })
    }
}

/// The value of `IS_FILE`: false, true, or "or null".
struct FileRule(Json);

impl<'i> Keyword<'i> for FileRule {
    fn validate(&self, instance: &'i Json) -> Result<(), ValidationError<'i>> {
        let why = if self.0 == false { "must not be a file" } else { "must be a file" };
        if self.is_valid(instance) { Ok(()) } else { Err(ValidationError::custom(why)) }
    }

    fn is_valid(&self, instance: &'i Json) -> bool {
        // Each file of a list arrives as `{name, data}`.
        let is_file = *instance == FILE || instance["data"] == FILE;
        match self.0 {
            Json::Bool(false) => *instance != FILE,
            Json::Bool(true) => is_file,
            _ => is_file || instance.is_null(),
        }
    }
}

/// Puts `IS_FILE` in place of each `format: binary`, and beside each other `type`.
fn mark_files(schema: &mut Json) {
    let keywords = match schema {
        Json::Array(schemas) => return schemas.iter_mut().for_each(mark_files),
        Json::Object(keywords) => keywords,
        _ => return,
    };
    for (keyword, value) in keywords.iter_mut() {
        match value {
            _ if DATA.contains(&&**keyword) => {}
            Json::Object(named) if BY_NAME.contains(&&**keyword) => {
                named.values_mut().for_each(mark_files)
            }
            _ => mark_files(value),
        }
    }
    if keywords.get("format").is_some_and(|format| format == "binary") {
        let types = keywords.get("type").and_then(Json::as_array);
        let takes_null = types.is_some_and(|types| types.iter().any(|it| it == "null"));
        let about_text = ["type", "format", "minLength", "maxLength", "pattern"];
        keywords.retain(|keyword, _| !about_text.contains(&&**keyword));
        keywords.insert(IS_FILE.into(), if takes_null { "or null".into() } else { true.into() });
    } else if keywords.contains_key("type") {
        keywords.insert(IS_FILE.into(), false.into());
    }
}

fn node_json(node: &Node) -> Result<Json, Mistake> {
    Ok(match &node.kind {
        Kind::Null => Json::Null,
        Kind::Bool(flag) => (*flag).into(),
        Kind::Integer(number) => serde_json::Number::from_i128(*number)
            .ok_or_else(|| node.mistake("this integer does not fit in 64 bits"))?
            .into(),
        Kind::Float(number) => (*number).into(),
        Kind::Text(text) => text.as_str().into(),
        Kind::List(items) => items.iter().map(node_json).collect::<Result<_, _>>()?,
        Kind::Map(entries) => {
            let entries = entries.iter().map(|it| Ok((it.key.clone(), node_json(&it.value)?)));
            entries.collect::<Result<Map<_, _>, _>>()?.into()
        }
    })
}

fn value_json(value: &Value) -> Result<Json, String> {
    let json = value.to_json().map_err(|error| error.to_string())?;
    let mut instance: Json = serde_json::from_str(&json.text).map_err(|error| error.to_string())?;
    for (pointer, _) in &json.blobs {
        instance.pointer_mut(pointer).into_iter().for_each(|bytes| *bytes = FILE.into());
    }
    Ok(instance)
}

fn segments(pointer: &str) -> impl Iterator<Item = String> {
    pointer.split('/').skip(1).map(|segment| segment.replace("~1", "/").replace("~0", "~"))
}

/// Returns the node at a JSON Pointer, or the nearest one above it.
fn at_pointer<'a>(mut node: &'a Node, pointer: &str) -> &'a Node {
    for segment in segments(pointer) {
        let inner = match &node.kind {
            Kind::List(items) => segment.parse().ok().and_then(|index: usize| items.get(index)),
            Kind::Map(entries) => entries.iter().find(|it| it.key == segment).map(|it| &it.value),
            _ => None,
        };
        let Some(inner) = inner else { break };
        node = inner;
    }
    node
}

/// Writes a JSON Pointer as an expression would, such as `input.lines[2].price`.
fn place_of(mut value: &Json, pointer: &str) -> String {
    let mut place = String::from("input");
    for segment in segments(pointer) {
        let is_name = segment.starts_with(|first: char| !first.is_ascii_digit())
            && segment.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let index = segment.parse::<usize>().ok().filter(|_| value.is_array());
        place += &match index {
            Some(index) => format!("[{index}]"),
            None if is_name => format!(".{segment}"),
            None => format!("[{:?}]", shorten(&segment, 60)),
        };
        value = index.map_or(&value[&segment], |index| &value[index]);
    }
    place
}

#[cfg(test)]
mod tests;
