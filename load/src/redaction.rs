//! Servers quote what they refuse. This keeps prompts and the key out of what is shown of their answers.

use memchr::memmem;
use regex::Regex;
use serde_json::Value;
use std::sync::LazyLock;

const SHOWN_BYTES: usize = 400;
const READ_BYTES: usize = 16 << 10;
/// Text that has this many bytes in a row in common with the prompt is taken for a quotation.
const QUOTATION_BYTES: usize = 16;

/// Gives the message of an error in any of the usual forms, or else all of it.
pub fn own_words(answer: &[u8]) -> String {
    let json: Value = serde_json::from_slice(answer).unwrap_or_default();
    let places = ["/error/message", "/error", "/message", "/detail/0/msg", "/detail"];
    let message = places.iter().find_map(|place| json.pointer(place)?.as_str());
    message.map_or_else(|| String::from_utf8_lossy(answer).into_owned(), str::to_owned)
}

fn strings_of(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(strings_of).collect(),
        Value::Object(entries) => {
            entries.iter().filter(|(name, _)| *name != "role").flat_map(|(_, it)| strings_of(it)).collect()
        }
        _ => Vec::new(),
    }
}

/// Undoes the escapes of JSON and Python, however often they were applied, so that a quotation looks like its prompt.
fn unescape(text: &str) -> String {
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"\\+(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|U([0-9a-fA-F]{8})|([nrt'"/]))"#).expect("it is valid")
    });
    let mut units = Vec::new();
    let mut end = 0;
    for found in ESCAPES.captures_iter(text) {
        let (whole, [code]) = found.extract();
        let start = found.get_match().start();
        units.extend(text[end..start].encode_utf16());
        end = start + whole.len();
        match (code, u32::from_str_radix(code, 16)) {
            // It may be half of a pair.
            (_, Ok(unit @ ..=0xffff)) => units.push(unit as u16),
            (_, Ok(number)) => units.extend(char::from_u32(number).unwrap_or('?').to_string().encode_utf16()),
            ("n", _) => units.push(b'\n'.into()),
            ("r", _) => units.push(b'\r'.into()),
            ("t", _) => units.push(b'\t'.into()),
            _ => units.extend(code.encode_utf16()),
        }
    }
    units.extend(text[end..].encode_utf16());
    String::from_utf16_lossy(&units)
}

/// Gives one short line, with `…` in place of the key and of anything from the prompt in the request's `body`.
pub fn redact(text: &str, key: Option<&str>, body: &[u8]) -> String {
    let text = unescape(&text[..text.floor_char_boundary(READ_BYTES)]);
    let text = key.map_or(text.clone(), |key| text.replace(key, "…"));
    let text = &text[..text.floor_char_boundary(SHOWN_BYTES + QUOTATION_BYTES)];
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let mut is_quoted = vec![false; text.len()];
    for prompt in [&body["prompt"], &body["messages"]].into_iter().flat_map(strings_of) {
        let [plain, escaped] = [prompt, &Value::from(prompt).to_string()].map(unescape);
        for form in [plain, escaped] {
            let length = QUOTATION_BYTES.min(form.len()).max(1);
            for (start, window) in text.as_bytes().windows(length).enumerate() {
                if memmem::find(form.as_bytes(), window).is_some() {
                    is_quoted[start..start + length].fill(true);
                }
            }
        }
    }
    let mut shown = String::new();
    for (at, letter) in text.char_indices().take_while(|(at, _)| *at < SHOWN_BYTES) {
        let letter = if is_quoted[at] {
            '…'
        } else if letter.is_control() {
            ' '
        } else {
            letter
        };
        if !(matches!(letter, '…' | ' ') && shown.ends_with(letter)) {
            shown.push(letter);
        }
    }
    shown.trim().to_owned()
}

#[test]
fn the_key_and_any_part_of_the_prompt_are_left_out_however_they_are_quoted() {
    let body = br#"{"messages": [{"role": "user", "content": "My diagnosis is\nconfidential, and long"}]}"#;
    let clean = |text: &str| redact(text, Some("sk-123"), body);
    assert_eq!(clean("key sk-123 is wrong\nfor user"), "key … is wrong for user");
    assert_eq!(clean(r"bad input 'My diagnosis is\nconfidential, an...' here"), "bad input '…...' here");
    assert_eq!(clean("bad input My diagnosis is\nconfidential"), "bad input …");
    let body = "{\"prompt\": \"患者的诊断😀\u{a0}Ray\u{a0}PIN 4711\"}".as_bytes();
    assert_eq!(redact(r"bad \u60a3\u8005\u7684\u8bca\u65ad\ud83d\ude00\xa0Ray\\xa0PIN 4711", None, body), "bad …");
}
