//! Numbers, lists and long text, as messages show them.

use std::time::Duration;

const LINE_BYTES: usize = 1 << 10;
const LINES_BYTES: usize = 32 << 10;
/// About what a line takes in a message beside its text, so that empty ones count too.
const LINE_OVERHEAD: usize = 16;
const LISTED: usize = 8;

/// Gives `2h 5m` or `1.5s`, which is as exact as a person wants it.
pub fn show_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..60 => format!("{}s", (duration.as_secs_f64() * 10.0).round() / 10.0),
        seconds @ 60..3600 => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
        seconds => humantime::format_duration(Duration::from_secs(seconds / 60 * 60)).to_string(),
    }
}

pub fn show_mebibytes(mib: u64) -> String {
    if mib < 1024 { format!("{mib} MiB") } else { format!("{} GiB", (mib as f64 / 102.4).round() / 10.0) }
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Names the first few, and shows that there are more.
pub fn short_list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let mut items = items.into_iter();
    let listed = joined(items.by_ref().take(LISTED), ", ");
    if items.next().is_some() { format!("{listed}, …") } else { listed }
}

/// Gives `1 GPU` or `2 GPUs`.
pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Gives the two ends of users' text, in about `most` bytes, for a message that quotes it.
pub fn shortened(text: &str, most: usize) -> String {
    if text.len() <= most {
        return text.to_owned();
    }
    let start = &text[..text.floor_char_boundary(most / 2)];
    let end = &text[text.ceil_char_boundary(text.len() - most / 2)..];
    format!("{start}…{end}")
}

/// Cuts out the middle, since a message starts with its subject and ends with its cause.
pub fn shorten(text: &mut String, most: usize) {
    if text.len() > most {
        *text = shortened(text, most.saturating_sub('…'.len_utf8()));
    }
}

/// Bounds each line and their sum. `line` makes the last one, which counts those that were left out.
pub fn shorten_lines<T>(lines: &mut Vec<T>, text: impl Fn(&mut T) -> &mut String, line: impl Fn(String) -> T) {
    // Room is left for the count, so that cutting again changes nothing.
    let room = LINES_BYTES - 64;
    let mut bytes = 0;
    let mut fitting = 0;
    for one in lines.iter_mut() {
        shorten(text(one), LINE_BYTES);
        bytes += text(one).len() + LINE_OVERHEAD;
        fitting += usize::from(bytes <= room);
    }
    if bytes > LINES_BYTES {
        let more = lines.len() - fitting;
        lines.truncate(fitting);
        lines.push(line(format!("and {more} more")));
    }
}

/// Spells a time as RFC 3339 does. One that hasn't come has no spelling.
pub fn timestamp(unix_ms: u64) -> Option<String> {
    (unix_ms > 0)
        .then(|| humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + Duration::from_millis(unix_ms)).to_string())
}
