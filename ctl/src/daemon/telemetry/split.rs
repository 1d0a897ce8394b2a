//! Splits an encoded OTLP request into several, each with the resource, scope and description that its items need.
//!
//! The three signals nest alike, so this works on protobuf's framing and decodes nothing else.

use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

/// For each level from the request down, the numbers of the fields whose items may be parted.
pub type Layout = &'static [&'static [u32]];

/// Resources, scopes, and spans or log records.
pub const RECORDS: Layout = &[&[1], &[2], &[2]];
/// Resources, scopes, metrics, the data of each kind, and its points.
pub const METRICS: Layout = &[&[1], &[2], &[2], &[5, 7, 9, 10, 11], &[1]];

/// A field's key and length.
const FRAMING_BYTES: usize = 6;

/// Each part has at most `room` bytes, unless one item alone has more.
pub fn split(message: &[u8], layout: Layout, room: usize) -> Result<Vec<Vec<u8>>, DecodeError> {
    let Some((parted, below)) = layout.split_first().filter(|_| message.len() > room) else {
        return Ok(vec![message.to_vec()]);
    };
    let mut common = Vec::new();
    let mut items = Vec::new();
    let mut rest = message;
    while !rest.is_empty() {
        let field = rest;
        let (number, kind) = decode_key(&mut rest)?;
        let mut value = rest;
        skip_field(kind, number, &mut rest, DecodeContext::default())?;
        if parted.contains(&number) && kind == WireType::LengthDelimited {
            let length = decode_varint(&mut value)? as usize;
            items.push((number, &value[..length]));
        } else {
            common.extend_from_slice(&field[..field.len() - rest.len()]);
        }
    }
    let mut parts = Vec::new();
    let mut part = common.clone();
    for (number, item) in items {
        for piece in split(item, below, room.saturating_sub(common.len() + FRAMING_BYTES))? {
            if part.len() > common.len() && part.len() + FRAMING_BYTES + piece.len() > room {
                parts.push(std::mem::replace(&mut part, common.clone()));
            }
            encode_key(number, WireType::LengthDelimited, &mut part);
            encode_varint(piece.len() as u64, &mut part);
            part.extend(piece);
        }
    }
    parts.push(part);
    Ok(parts)
}

#[test]
fn each_record_goes_out_once_with_its_resource_and_scope() {
    let field = |number, bytes: &[u8]| {
        let mut field = Vec::new();
        prost::encoding::bytes::encode(number, &bytes.to_vec(), &mut field);
        field
    };
    let request = |records: &[&str]| {
        let records = records.iter().flat_map(|record| field(2, record.as_bytes()));
        let scope = Vec::from_iter(field(1, b"scope").into_iter().chain(records));
        field(1, &[field(1, b"resource"), field(2, &scope)].concat())
    };
    let a = "a".repeat(100);
    let b = "b".repeat(100);
    let huge = "h".repeat(1000);
    let parts = split(&request(&[&a, &b, &a, &huge, &b]), RECORDS, 300).unwrap();
    assert_eq!(parts, [request(&[&a, &b]), request(&[&a]), request(&[&huge]), request(&[&b])]);
}
