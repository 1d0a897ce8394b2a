//! Moves history out of etcd, and deletes the segments that this leaves unused.

use super::{Chores, TICK};
use crate::leader::Command;
use crate::storage::cold::Move;
use crate::storage::records;
use anyhow::Result;
use std::collections::BTreeSet;
use tokio::time::Instant;

/// So that a store which fills as fast as it is emptied is still compacted.
const MOVES_PER_ROUND: usize = 100;

impl Chores {
    /// Gives the key to go on from. It stops where nothing moves, since a long queue's definitions all stay.
    async fn move_from(&mut self, prefix: &'static str, mut from: String) -> Result<String> {
        for _ in 0..MOVES_PER_ROUND {
            let stays = |key: &str, value: &_| self.storage.keeps_in_the_store(key, value);
            let prepared = self.storage.db.prepare_move(prefix, &from, stays).await;
            let is_empty = prepared.as_ref().is_ok_and(Move::is_empty);
            // One that fails half-way leaves segments too.
            if !is_empty {
                self.unused_segments.get_or_insert_with(|| (Instant::now(), BTreeSet::new()));
            }
            let mut moved = prepared?;
            from = moved.rest.take().unwrap_or_default();
            if !is_empty {
                self.ask(|reply| Command::MoveOut(moved, reply)).await?;
            }
            if is_empty || from.is_empty() {
                break;
            }
        }
        Ok(from)
    }

    pub(super) async fn move_records_out(&mut self) -> Result<()> {
        let storage = self.storage.clone();
        if !storage.db.moves {
            return Ok(());
        }
        for name in storage.take_large_blobs() {
            self.move_from(records::BLOBS, name).await?;
        }
        for prefix in Move::PREFIXES {
            let from = self.next_to_move.get(prefix).cloned().unwrap_or_default();
            let rest = self.move_from(prefix, from).await?;
            self.next_to_move.insert(prefix, rest);
        }
        self.delete_unused_segments().await
    }

    async fn delete_unused_segments(&mut self) -> Result<()> {
        let Some((found_at, earlier)) = &self.unused_segments else { return Ok(()) };
        if !earlier.is_empty() && found_at.elapsed() < TICK {
            return Ok(());
        }
        let db = &self.storage.db;
        let unused = db.unused_segments().await?;
        self.ask(Command::Confirm).await?;
        db.objects.delete_all(&unused & earlier).await?;
        let left = &unused - earlier;
        self.unused_segments = (!left.is_empty()).then(|| (Instant::now(), left));
        Ok(())
    }
}
