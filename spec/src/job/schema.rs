//! A JSON Schema of job files, for editors. It checks the structure; values are checked at submit.

use crate::syntax::fields::{ANCHORS_PREFIX, FieldDef, Form, METRIC, TOP_LEVEL};
use serde_json::{Map, Value, json};

pub fn json_schema() -> Value {
    let value = json!({"$ref": "#/definitions/value"});
    let sweep = json!({"$ref": "#/definitions/sweep"});
    let mut schema = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A Berth job",
        "patternProperties": {format!("^{ANCHORS_PREFIX}"): true},
        "definitions": {
            "value": {"type": ["string", "number", "boolean", "null"]},
            // Ranges, files and cases are all mappings, so an axis has the form of a sweep.
            "sweep": {"anyOf": [value, {"type": "array", "items": sweep}, {"type": "object", "additionalProperties": sweep}]},
        },
    });
    for (key, part) in fields(&TOP_LEVEL.concat()).as_object().into_iter().flatten() {
        schema[key] = part.clone();
    }
    schema
}

fn fields(words: &[FieldDef]) -> Value {
    let property =
        |word: &FieldDef| (word.name.to_owned(), json!({"description": word.about, "anyOf": forms(word.form)}));
    json!({"type": "object", "additionalProperties": false, "properties": Map::from_iter(words.iter().map(property))})
}

fn forms(form: Form) -> Value {
    let value = json!({"$ref": "#/definitions/value"});
    match form {
        Form::Value => json!([value]),
        Form::Choice(words) => {
            let typed = words.iter().map(|word| word.parse().map_or_else(|_| json!(word), Value::Bool));
            json!([{"enum": typed.collect::<Value>()}, value])
        }
        // In a list, YAML reads `{rate}` as a mapping.
        Form::Values => json!([value, {"type": "array", "items": {"anyOf": [value, {"type": "object"}]}}]),
        Form::Mapping => json!([{"type": "object", "additionalProperties": value}]),
        Form::Fields(words) => json!([fields(words)]),
        Form::ValueOr(words) => json!([value, fields(words)]),
        Form::Named(tables) => json!([{"type": "object", "additionalProperties": fields(&tables.concat())}]),
        Form::Free => json!([value, {"type": "object"}]),
        Form::Sweep => json!([{"type": ["object", "array"], "allOf": [{"$ref": "#/definitions/sweep"}]}]),
        Form::Metrics => json!([{"type": "object", "additionalProperties": {"anyOf": [value, fields(METRIC)]}}]),
    }
}
