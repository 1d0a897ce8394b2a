//! Splits listings into messages by size, since one point's attempts may take a thousand times what another's do.

use prost::Message;

/// With one item of the largest size on top, that is still under the 4 MiB that gRPC clients accept by default.
pub(super) const PAGE_BYTES: usize = 1 << 20;

pub(super) fn by_size<T: Message>(items: Vec<T>) -> Vec<Vec<T>> {
    let mut pages: Vec<Vec<T>> = Vec::new();
    let mut bytes = 0;
    for item in items {
        let size = item.encoded_len();
        match pages.last_mut() {
            Some(page) if bytes + size <= PAGE_BYTES => {
                page.push(item);
                bytes += size;
            }
            _ => {
                pages.push(vec![item]);
                bytes = size;
            }
        }
    }
    pages
}
