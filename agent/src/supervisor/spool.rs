//! Writes a task's output to its log, with secrets masked and within the cap.

use crate::host::masking::Masker;
use berth_model::text::show_mebibytes;
use std::collections::VecDeque;
use std::io::Write;

const MAX_TAIL_BYTES: u64 = 16 << 20;
/// Output that waits in memory while the disk is full. What comes after that is lost, since the job mustn't block.
const MAX_BACKLOG_BYTES: usize = 16 << 20;

pub struct Spool<W> {
    log: W,
    masker: Masker,
    head_room: u64,
    /// The end of what came after the head was full. It is written last, since a log only ever grows.
    tail: VecDeque<u8>,
    tail_room: usize,
    dropped: u64,
    cap: u64,
    backlog: Vec<u8>,
    /// What the backlog had no room for: since the log last said so, and in all.
    gap: u64,
    lost: u64,
    written: u64,
    failure: Option<std::io::Error>,
}

/// How much of a log is written as it comes.
pub fn head_bytes(cap: u64) -> u64 {
    cap - (cap / 2).min(MAX_TAIL_BYTES)
}

impl<W: Write> Spool<W> {
    pub fn new(log: W, secrets: Vec<Vec<u8>>, cap: u64) -> Self {
        let tail_room = cap - head_bytes(cap);
        Spool {
            log,
            masker: Masker::new(secrets),
            head_room: cap - tail_room,
            tail: VecDeque::new(),
            tail_room: tail_room as usize,
            dropped: 0,
            cap,
            backlog: Vec::new(),
            gap: 0,
            lost: 0,
            written: 0,
            failure: None,
        }
    }

    /// Says whether the log has grown. With no output, it only tries the backlog again.
    pub fn write(&mut self, output: &[u8]) -> bool {
        let before = self.written;
        if self.masker.has_secrets() {
            let masked = self.masker.push(output, false);
            self.store(&masked);
        } else {
            self.store(output);
        }
        self.written > before
    }

    pub fn is_behind(&self) -> bool {
        !self.backlog.is_empty()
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

    /// Gives how much the log took.
    fn write_some(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() {
            match self.log.write(&bytes[taken..]).map_err(|error| self.failure = Some(error)) {
                Ok(length @ 1..) => taken += length,
                _ => break,
            }
        }
        self.written += taken as u64;
        taken
    }

    fn append(&mut self, mut bytes: &[u8]) {
        while self.is_behind() {
            let mut backlog = std::mem::take(&mut self.backlog);
            backlog.drain(..self.write_some(&backlog));
            if !backlog.is_empty() {
                self.backlog = backlog;
                break;
            } else if let gap @ 1.. = std::mem::take(&mut self.gap) {
                self.backlog = format!("\n[berth: {gap} bytes of output were lost here]\n").into_bytes();
            }
        }
        if !self.is_behind() {
            bytes = &bytes[self.write_some(bytes)..];
        }
        let room = if self.gap > 0 { 0 } else { MAX_BACKLOG_BYTES.saturating_sub(self.backlog.len()) };
        let (kept, excess) = bytes.split_at(bytes.len().min(room));
        self.backlog.extend_from_slice(kept);
        self.gap += excess.len() as u64;
        self.lost += excess.len() as u64;
    }

    /// Gives the warnings about what the log lacks.
    pub fn finish(mut self) -> Vec<String> {
        let rest = self.masker.push(&[], true);
        self.store(&rest);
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
        let missing = self.lost + self.backlog.len() as u64;
        let lost = match self.failure {
            Some(error) if missing > 0 => Some(format!("{missing} bytes of output are missing from the log: {error}")),
            _ => None,
        };
        (self.dropped > 0).then_some(cut).into_iter().chain(lost).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spool(output: &str, chunk: usize, secrets: &[&str], cap: u64) -> (String, Vec<String>) {
        let mut log = Vec::new();
        let mut spool = Spool::new(&mut log, secrets.iter().map(|secret| secret.as_bytes().to_vec()).collect(), cap);
        for chunk in output.as_bytes().chunks(chunk) {
            let _ = spool.write(chunk);
        }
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
    fn output_waits_for_room_on_a_full_disk_and_the_log_says_where_some_was_lost() {
        struct Disk(Vec<u8>, usize);
        impl Write for &mut Disk {
            fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
                let length = bytes.len().min(self.1 - self.0.len());
                self.0.extend_from_slice(&bytes[..length]);
                if length > 0 { Ok(length) } else { Err(std::io::ErrorKind::StorageFull.into()) }
            }
            fn flush(&mut self) -> std::io::Result<()> {
                Ok(())
            }
        }
        let mut disk = Disk(Vec::new(), 3);
        let mut spool = Spool::new(&mut disk, Vec::new(), 1 << 30);
        assert!(spool.write(b"12345") && !spool.write(&vec![b'x'; MAX_BACKLOG_BYTES]));
        spool.log.1 = usize::MAX;
        assert!(spool.write(b"") && spool.write(b"end"));
        assert!(spool.finish()[0].starts_with("2 bytes of output are missing"));
        assert!(
            disk.0.starts_with(b"12345x") && disk.0.ends_with(b"x\n[berth: 2 bytes of output were lost here]\nend")
        );
    }

    #[test]
    fn a_log_over_its_cap_keeps_its_head_and_tail() {
        assert_eq!(spool("01234567", 3, &[], 8), ("01234567".to_owned(), Vec::new()));
        let (log, warnings) = spool("0123456789", 3, &[], 8);
        assert_eq!(log, format!("0123\n[berth: {}]\n6789", warnings[0]));
        assert!(warnings[0].starts_with("2 bytes of output were left out"));
    }
}
