//! The pipe from which a supervisor reads its task's output.

use std::io::{PipeReader, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

const QUIET_BYTES: usize = 64 << 10;
/// A task that has written this much gets a pipe as large. Not all do, since the kernel limits a user's pipes together.
const FLOOD_BYTES: usize = 1 << 20;
/// Programs write a few KiB at a time. In a flood, each such piece would wake every process up to the log's readers.
const GATHER_FOR: Duration = Duration::from_micros(500);

pub struct Output {
    pipe: Option<PipeReader>,
    buffer: Vec<u8>,
    total: usize,
    is_gathering: bool,
}

impl Output {
    pub fn new(pipe: Option<PipeReader>) -> Output {
        Output { pipe, buffer: vec![0; QUIET_BYTES], total: 0, is_gathering: false }
    }

    /// There is none to wait on during a pause.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().filter(|_| !self.is_gathering).map(AsFd::as_fd)
    }

    pub fn pause(&self) -> Option<Duration> {
        self.is_gathering.then_some(GATHER_FOR)
    }

    /// It doesn't block.
    pub fn read(&mut self) -> &[u8] {
        let read = self.pipe.as_mut().and_then(|pipe| pipe.read(&mut self.buffer).ok());
        self.pipe.take_if(|_| read == Some(0));
        let length = read.unwrap_or(0);
        let was_quiet = self.total < FLOOD_BYTES;
        self.total = self.total.saturating_add(length);
        if let Some(pipe) = self.pipe.as_ref().filter(|_| was_quiet && self.total >= FLOOD_BYTES)
            && rustix::pipe::fcntl_setpipe_size(pipe, FLOOD_BYTES).is_ok()
        {
            self.buffer.resize(FLOOD_BYTES, 0);
        }
        // The pipe is far from full, so the pause doesn't hold up the task.
        self.is_gathering = self.buffer.len() == FLOOD_BYTES && (1..FLOOD_BYTES / 4).contains(&length);
        &self.buffer[..length]
    }
}

#[test]
fn only_a_flood_is_gathered_and_only_while_it_lasts() {
    use std::io::Write;
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&reader, true).unwrap();
    let mut output = Output::new(Some(reader));
    for piece in 1..=300 {
        writer.write_all(&[piece as u8; 4096]).unwrap();
        assert_eq!(output.read(), [piece as u8; 4096]);
        assert_eq!(output.pause().is_some(), piece >= 256);
    }
    assert!(output.file().is_none() && output.read().is_empty());
    assert!(output.file().is_some() && output.pause().is_none());
}
