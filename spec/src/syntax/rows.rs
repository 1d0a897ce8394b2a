//! Long lists in a sweep, packed so that they take little more memory than their text.

use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::shapes::is_case;
use std::sync::Arc;

/// A table of texts in one allocation.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Cells {
    text: String,
    ends: Vec<u32>,
    rows: usize,
}

impl Cells {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn get(&self, row: usize, column: usize) -> &str {
        let at = row * (self.ends.len() / self.rows) + column;
        let start = at.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.text[start as usize..self.ends[at] as usize]
    }

    pub fn longest(&self, column: usize) -> usize {
        (0..self.rows).map(|row| self.get(row, column).len()).max().unwrap_or(0)
    }

    /// All rows must have the same number of cells.
    pub fn push(&mut self, row: &[impl AsRef<str>]) {
        for cell in row {
            self.text.push_str(cell.as_ref());
            self.ends.push(self.text.len() as u32);
        }
        self.rows += 1;
    }
}

/// Neighbours in a list that differ only in their texts: values, or cases with the same parameters.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rows {
    /// What they have in common, with a [`Kind::Cell`] in the place of each text.
    pub item: YamlNode,
    pub cells: Arc<Cells>,
}

/// Builds a list whose values and cases are packed into [`Rows`].
#[derive(Default)]
pub(crate) struct Packer {
    items: Vec<YamlNode>,
    open: Option<(YamlNode, Cells)>,
}

impl Packer {
    /// Says whether the item has joined the one before it, and so takes no more memory than its texts.
    pub fn push(&mut self, mut item: YamlNode) -> bool {
        let mut row = Vec::new();
        let is_a_case = is_case(&item);
        match &mut item.kind {
            Kind::Map(entries) if is_a_case => {
                entries.iter_mut().for_each(|entry| take_text(&mut entry.value, &mut row))
            }
            _ => take_text(&mut item, &mut row),
        }
        if row.is_empty() {
            self.close();
            self.items.push(item);
            return false;
        }
        let joins = self.open.as_ref().is_some_and(|(common, _)| *common == item);
        if !joins {
            self.close();
        }
        self.open.get_or_insert_with(|| (item, Cells::default())).1.push(&row);
        joins
    }

    fn close(&mut self) {
        let Some((item, mut cells)) = self.open.take() else { return };
        cells.text.shrink_to_fit();
        cells.ends.shrink_to_fit();
        self.items
            .push(YamlNode { span: item.span, kind: Kind::Rows(Box::new(Rows { item, cells: Arc::new(cells) })) });
    }

    pub fn finish(mut self) -> Vec<YamlNode> {
        self.close();
        self.items
    }
}

/// A text with a NUL stays where it is, for the parser to report.
fn take_text(node: &mut YamlNode, row: &mut Vec<String>) {
    if let Kind::Text(text) = &mut node.kind
        && !text.contains('\0')
    {
        row.push(std::mem::take(text));
        node.kind = Kind::Cell(row.len() - 1);
    }
}

pub(crate) fn packed(items: impl IntoIterator<Item = YamlNode>) -> Vec<YamlNode> {
    let mut packer = Packer::default();
    for item in items {
        let _ = packer.push(item);
    }
    packer.finish()
}
