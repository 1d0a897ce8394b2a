//! Python writes `NaN` and `Infinity` into JSON, which has no such numbers.

use std::collections::VecDeque;
use std::io::{self, Read};

/// Gives the same text, with `null` for each of those words.
pub struct WithNulls<R> {
    input: R,
    ready: VecDeque<u8>,
    state: State,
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

impl<R: Read> WithNulls<R> {
    pub fn new(input: R) -> Self {
        WithNulls { input, ready: VecDeque::new(), state: State::Outside }
    }

    fn translate(&mut self, byte: u8) {
        let next = match (self.state, byte) {
            (State::InString, b'\\') => State::AfterBackslash,
            (State::InString, b'"') => State::Outside,
            (State::InString | State::AfterBackslash, _) | (_, b'"') => State::InString,
            (State::InWord, _) if byte.is_ascii_alphabetic() => return,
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
    }
}

impl<R: Read> Read for WithNulls<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.is_empty() {
            let length = self.input.read(buffer)?;
            if length == 0 {
                break;
            }
            for byte in &buffer[..length] {
                self.translate(*byte);
            }
        }
        self.ready.read(buffer)
    }
}
