//! A job as JSON, in which it travels and is stored. It is streamed both ways, and a sweep's lists are packed.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::rows::{Cells, Packer};
use indexmap::IndexMap;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde::ser::{Serialize, SerializeSeq, Serializer};
use std::cell::Cell;
use std::{fmt, io};

/// Refuses JSON that needs more than `most_nodes` once it is packed.
pub(crate) fn parse(json: &str, most_nodes: usize) -> Result<YamlNode> {
    let nodes = Cell::new(0);
    let mut parser = serde_json::Deserializer::from_str(json);
    let root = Reader { nodes: &nodes, most_nodes, place: Place::Root }.deserialize(&mut parser);
    root.and_then(|root| parser.end().map(|()| root)).map_err(|error| {
        if nodes.get() > most_nodes {
            Diagnostic::new(Span::default(), format!("the job has more than the limit of {most_nodes} parts"))
                .hint("give neighbouring cases the same parameters in the same order, or split the job")
        } else {
            Diagnostic::new(Span::default(), format!("the job isn't valid JSON: {error}"))
        }
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    Sweep,
    Elsewhere,
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    nodes: &'a Cell<usize>,
    most_nodes: usize,
    place: Place,
}

type Read<E> = std::result::Result<Kind, E>;

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = YamlNode;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> std::result::Result<YamlNode, D::Error> {
        self.nodes.set(self.nodes.get() + 1);
        if self.nodes.get() > self.most_nodes {
            return Err(de::Error::custom("too many nodes"));
        }
        Ok(YamlNode { span: Span::default(), kind: parser.deserialize_any(self)? })
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Kind;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Read<E> {
        Ok(Kind::Empty)
    }

    fn visit_bool<E>(self, holds: bool) -> Read<E> {
        Ok(Kind::Text(holds.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Read<E> {
        Ok(Kind::Text(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Read<E> {
        Ok(Kind::Text(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Read<E> {
        Ok(Kind::Text(serde_json::Value::from(number).to_string()))
    }

    fn visit_str<E>(self, text: &str) -> Read<E> {
        Ok(Kind::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Read<A::Error> {
        if self.place != Place::Sweep {
            let list = std::iter::from_fn(|| items.next_element_seed(self).transpose());
            return list.collect::<std::result::Result<_, _>>().map(Kind::List);
        }
        let mut packer = Packer::default();
        loop {
            let nodes_before = self.nodes.get();
            let Some(item) = items.next_element_seed(self)? else { return Ok(Kind::List(packer.finish())) };
            if packer.push(item) {
                self.nodes.set(nodes_before);
            }
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Read<A::Error> {
        // Of two equal keys, the later gives the value.
        let mut values = IndexMap::new();
        while let Some(key) = entries.next_key::<String>()? {
            let place = match self.place {
                Place::Root if key == "sweep" => Place::Sweep,
                Place::Root => Place::Elsewhere,
                place => place,
            };
            values.insert(key, entries.next_value_seed(Reader { place, ..self })?);
        }
        Ok(Kind::Map(values.into_iter().map(|(key, value)| Entry { key, key_span: Span::default(), value }).collect()))
    }
}

/// A node, with the row from which its cells are filled.
struct Filled<'a>(&'a YamlNode, Option<(&'a Cells, usize)>);

impl Serialize for Filled<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        let Filled(node, row) = *self;
        match &node.kind {
            Kind::Empty => out.serialize_unit(),
            Kind::Text(text) => out.serialize_str(text),
            Kind::Cell(column) => row.map(|(cells, row)| cells.get(row, *column)).serialize(out),
            Kind::Map(entries) => out.collect_map(entries.iter().map(|entry| (&entry.key, Filled(&entry.value, row)))),
            Kind::List(_) | Kind::Rows(_) => {
                let mut list = out.serialize_seq(None)?;
                for item in node.items() {
                    let Kind::Rows(rows) = &item.kind else {
                        list.serialize_element(&Filled(item, None))?;
                        continue;
                    };
                    for row in 0..rows.cells.rows() {
                        list.serialize_element(&Filled(&rows.item, Some((&rows.cells, row))))?;
                    }
                }
                list.end()
            }
        }
    }
}

impl Serialize for YamlNode {
    fn serialize<S: Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
        Filled(self, None).serialize(out)
    }
}

/// The length of the node's JSON, unless that is over `most`. Nothing is kept, and the count stops there.
pub(crate) fn length(node: &YamlNode, most: usize) -> Option<usize> {
    struct Room(usize);
    impl io::Write for Room {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut room = Room(most);
    serde_json::to_writer(&mut room, node).ok().map(|()| most - room.0)
}

pub(crate) fn write(node: &YamlNode) -> String {
    serde_json::to_string(node).expect("every key is a text")
}
