//! Reading a log, wherever it lies.

use super::blocking;
use crate::storage::objects::Objects;
use anyhow::Result;
use bytes::Bytes;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

const CHUNK_BYTES: u64 = 256 << 10;

/// As much of a log as there is now.
#[derive(Default)]
pub(crate) struct View {
    pub(super) source: Option<Source>,
    pub length: u64,
    pub is_complete: bool,
}

pub(super) enum Source {
    Staged(Arc<File>),
    Object(Objects, String),
}

impl View {
    /// The bytes at `offset`, which is moved past them.
    pub async fn next(&self, offset: &mut u64) -> Result<Option<Bytes>> {
        self.next_up_to(offset, u64::MAX).await
    }

    pub async fn next_up_to(&self, offset: &mut u64, most: u64) -> Result<Option<Bytes>> {
        if *offset >= self.length {
            return Ok(None);
        }
        let chunk = self.read_until(*offset, self.length.min(offset.saturating_add(most))).await?;
        *offset += chunk.len() as u64;
        Ok(Some(chunk))
    }

    async fn read_until(&self, offset: u64, end: u64) -> Result<Bytes> {
        match &self.source {
            None => Ok(Bytes::new()),
            Some(Source::Object(objects, name)) => objects.read(name, offset, end).await,
            Some(Source::Staged(file)) => {
                let file = file.clone();
                let mut chunk = vec![0; end.saturating_sub(offset).min(CHUNK_BYTES) as usize];
                blocking(move || Ok(file.read_exact_at(&mut chunk, offset).map(|()| chunk.into())?)).await
            }
        }
    }

    /// Where the last `lines` lines start.
    pub async fn tail_offset(&self, mut lines: u64) -> Result<u64> {
        // A final newline ends the last line, and starts none.
        let mut end = self.length.saturating_sub(1);
        while end > 0 && lines > 0 {
            let start = end.saturating_sub(CHUNK_BYTES);
            let chunk = self.read_until(start, end).await?;
            for (at, _) in chunk.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
                lines -= 1;
                if lines == 0 {
                    return Ok(start + at as u64 + 1);
                }
            }
            end = start;
        }
        Ok(if lines == 0 { self.length } else { 0 })
    }
}
