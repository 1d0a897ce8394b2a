//! Streams a backup of the running cluster.

use crate::auth::Role;
use crate::grpc::{Rpc, Sink, store_failed};
use crate::housekeeping::Housekeeping;
use crate::leader::{Command, LeaderHandle};
use crate::storage::Storage;
use crate::storage::logs::Logs;
use berth_proto::v1;
use std::sync::Arc;

#[derive(Clone)]
pub(super) struct Backups {
    pub storage: Arc<Storage>,
    pub logs: Arc<Logs>,
    pub leader: LeaderHandle,
    pub housekeeping: Arc<Housekeeping>,
}

impl Backups {
    pub async fn send_backup(self, role: Role, sink: Sink<v1::LogChunk>) -> Rpc<()> {
        role.check_is_admin()?;
        let _no_housekeeping = self.housekeeping.turn.read().await;
        let (chunks, mut written) = tokio::sync::mpsc::channel(2);
        self.leader.ask(Command::Confirm).await?;
        let write =
            async { crate::storage::backup::write(&self.storage, &self.logs, chunks).await.map_err(store_failed) };
        let send = async {
            while let Some(data) = written.recv().await {
                sink.send(v1::LogChunk { data, ..Default::default() }).await?;
            }
            Ok(())
        };
        if let (false, ()) = tokio::try_join!(write, send)? {
            let note = "some outputs were still on their way from their nodes, and aren't in this backup".to_owned();
            sink.send(v1::LogChunk { note, ..Default::default() }).await?;
        }
        // A successor's housekeeping could have removed objects that the records name.
        Ok(self.leader.ask(Command::Confirm).await?)
    }
}
