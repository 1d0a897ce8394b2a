//! Writes a task's output to its log, with secrets masked and within the cap.

use berth_spec::units::show_mebibytes;
use std::collections::VecDeque;
use std::io::Write;

const MASK: &[u8] = b"***";
const MAX_TAIL_BYTES: u64 = 16 << 20;

pub struct Spool<W> {
    log: W,
    /// Longest first, so that a secret which contains another is masked whole.
    secrets: Vec<Vec<u8>>,
    /// Output that may turn out to be the start of a secret.
    held: Vec<u8>,
    head_room: u64,
    /// The end of what came after the head was full. It is written last, since a log only ever grows.
    tail: VecDeque<u8>,
    tail_room: usize,
    dropped: u64,
    cap: u64,
    failure: Option<std::io::Error>,
}

impl<W: Write> Spool<W> {
    pub fn new(log: W, mut secrets: Vec<Vec<u8>>, cap: u64) -> Self {
        secrets.retain(|secret| !secret.is_empty());
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let tail_room = (cap / 2).min(MAX_TAIL_BYTES);
        let (held, tail) = Default::default();
        Spool {
            log,
            secrets,
            held,
            head_room: cap - tail_room,
            tail,
            tail_room: tail_room as usize,
            dropped: 0,
            cap,
            failure: None,
        }
    }

    pub fn write(&mut self, output: &[u8]) {
        if self.secrets.is_empty() {
            return self.store(output);
        }
        self.held.extend_from_slice(output);
        self.release(false);
    }

    fn release(&mut self, is_end: bool) {
        let (mut masked, mut rest) = (Vec::with_capacity(self.held.len()), &self.held[..]);
        loop {
            let plain =
                rest.iter().position(|byte| self.secrets.iter().any(|secret| secret[0] == *byte)).unwrap_or(rest.len());
            masked.extend_from_slice(&rest[..plain]);
            rest = &rest[plain..];
            if rest.is_empty()
                || (!is_end && self.secrets.iter().any(|secret| secret.len() > rest.len() && secret.starts_with(rest)))
            {
                break;
            }
            let secret = self.secrets.iter().find(|secret| rest.starts_with(secret));
            masked.extend_from_slice(if secret.is_some() { MASK } else { &rest[..1] });
            rest = &rest[secret.map_or(1, Vec::len)..];
        }
        self.held = rest.to_vec();
        self.store(&masked);
    }

    fn store(&mut self, output: &[u8]) {
        let (head, rest) = output.split_at(output.len().min(self.head_room as usize));
        self.head_room -= head.len() as u64;
        self.append(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.tail_room);
        self.tail.drain(..excess);
        self.dropped += excess as u64;
    }

    /// A full disk loses output, but mustn't block or kill the job.
    fn append(&mut self, bytes: &[u8]) {
        if let Err(error) = self.log.write_all(bytes) {
            self.failure = Some(error);
        }
    }

    /// Gives the warnings about what the log lacks.
    pub fn finish(mut self) -> Vec<String> {
        self.release(true);
        let cut = format!(
            "{} bytes of output were left out, to keep the log within {}",
            self.dropped,
            show_mebibytes(self.cap >> 20)
        );
        if self.dropped > 0 {
            self.append(format!("\n[berth: {cut}]\n").as_bytes());
        }
        let tail = Vec::from(std::mem::take(&mut self.tail));
        self.append(&tail);
        let lost = self.failure.map(|error| format!("some output is missing from the log: {error}"));
        (self.dropped > 0).then_some(cut).into_iter().chain(lost).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spool(output: &str, chunk: usize, secrets: &[&str], cap: u64) -> (String, Vec<String>) {
        let mut log = Vec::new();
        let mut spool = Spool::new(&mut log, secrets.iter().map(|secret| secret.as_bytes().to_vec()).collect(), cap);
        output.as_bytes().chunks(chunk).for_each(|chunk| spool.write(chunk));
        let warnings = spool.finish();
        (String::from_utf8(log).unwrap(), warnings)
    }

    #[test]
    fn secrets_are_masked_wherever_the_output_is_cut() {
        for chunk in 1..30 {
            assert_eq!(
                spool("hf_hf_ab hf_abcd hf_abc hf_", chunk, &["hf_ab", "hf_abcd", ""], 999).0,
                "hf_*** *** ***c hf_"
            );
        }
    }

    #[test]
    fn a_log_over_its_cap_keeps_its_head_and_tail() {
        assert_eq!(spool("01234567", 3, &[], 8), ("01234567".to_owned(), Vec::new()));
        let (log, warnings) = spool("0123456789", 3, &[], 8);
        assert_eq!(log, format!("0123\n[berth: {}]\n6789", warnings[0]));
        assert!(warnings[0].starts_with("2 bytes of output were left out"));
    }
}
