//! JSON as the parser can take it: with no `NaN` or `Infinity`, which Python writes, and with nothing in it that
//! would make the parser hold much of the file.

use std::collections::VecDeque;
use std::io::{self, Read};

/// The parser holds a whole string or number. No key and no metric's value is this long.
const MAX_TOKEN_BYTES: usize = 64 << 10;
/// It holds a byte for each list or object that is open, even one that it skips.
const MAX_DEPTH: usize = 10_000;

/// Gives the same text, with `null` for each of those words, and a stand-in for each longer string.
pub struct Tamed<R> {
    input: R,
    ready: VecDeque<u8>,
    state: State,
    /// The string that is being read, up to just past the limit.
    string: Vec<u8>,
    digits: usize,
    depth: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Outside,
    /// The sign is held back, since it may belong to `-Infinity`.
    AfterMinus,
    InWord,
    InString,
    AfterBackslash,
}

impl<R: Read> Tamed<R> {
    pub fn new(input: R) -> Self {
        Tamed { input, ready: VecDeque::new(), state: State::Outside, string: Vec::new(), digits: 0, depth: 0 }
    }

    fn translate(&mut self, byte: u8) -> io::Result<()> {
        if matches!(self.state, State::InString | State::AfterBackslash) {
            self.add_to_string(byte);
            return Ok(());
        }
        let next = match (self.state, byte) {
            (_, b'"') => State::InString,
            (State::InWord, _) if byte.is_ascii_alphabetic() => return Ok(()),
            (_, b'N' | b'I') => State::InWord,
            (_, b'-') => State::AfterMinus,
            _ => State::Outside,
        };
        if self.state == State::AfterMinus && next != State::InWord {
            self.ready.push_back(b'-');
        }
        match next {
            State::InWord => self.ready.extend(b"null"),
            State::AfterMinus => {}
            _ => self.ready.push_back(byte),
        }
        self.state = next;
        self.count(byte)
    }

    fn count(&mut self, byte: u8) -> io::Result<()> {
        self.digits = if byte.is_ascii_digit() { self.digits + 1 } else { 0 };
        match byte {
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        if self.digits > MAX_TOKEN_BYTES {
            Err(io::Error::other("a number is longer than the limit of 64 KiB"))
        } else if self.depth > MAX_DEPTH {
            Err(io::Error::other("it is nested deeper than the limit of 10,000"))
        } else {
            Ok(())
        }
    }

    fn add_to_string(&mut self, byte: u8) {
        // A line break is an error here, which the parser is to find where it stands.
        if byte == b'\n' || (byte == b'"' && self.state == State::InString) {
            if self.string.len() > MAX_TOKEN_BYTES {
                self.string.fill(b'?');
            }
            self.ready.extend(&self.string);
            self.ready.push_back(byte);
            self.string.clear();
            self.state = State::Outside;
            return;
        }
        if self.string.len() <= MAX_TOKEN_BYTES {
            self.string.push(byte);
        }
        self.state =
            if byte == b'\\' && self.state == State::InString { State::AfterBackslash } else { State::InString };
    }
}

impl<R: Read> Read for Tamed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.is_empty() {
            let length = self.input.read(buffer)?;
            if length == 0 {
                break;
            }
            buffer[..length].iter().try_for_each(|byte| self.translate(*byte))?;
        }
        self.ready.read(buffer)
    }
}
