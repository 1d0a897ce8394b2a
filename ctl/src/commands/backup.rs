//! `ctl backup` and `ctl restore`.

use crate::cluster;
use crate::daemon::storage_flags::StorageFlags;
use crate::output::note;
use anyhow::{Context, Result, ensure};
use berth_model::text::{plural, show_mebibytes};
use berth_proto::v1::BackupRequest;
use bytes::Bytes;
use clap::Args;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};

const MAX_RESTARTS: u32 = 3;
/// A backup starts with its cluster's keys, which fill at least this.
const KEYS_BYTES: u64 = 512;

#[derive(Args)]
pub struct BackupFlags {
    /// The file to write. It holds the cluster's keys, so keep it as secret as the admin token
    #[arg(value_name = "FILE", required_unless_present = "output")]
    file: Option<PathBuf>,
    /// The same, as a flag
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    output: Option<PathBuf>,
    /// Read a stopped controller's state, with the flags that it had, in place of asking the cluster
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    storage: StorageFlags,
}

#[derive(Args)]
pub struct RestoreFlags {
    /// What `ctl backup` wrote
    file: PathBuf,
    /// The new controller's data directory. Give the flags below as that controller will have them
    #[arg(long, env = "BERTH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
    #[command(flatten)]
    storage: StorageFlags,
}

/// An earlier backup of that name stays until the new one is whole.
pub async fn backup(BackupFlags { file, output, data_dir, storage }: BackupFlags) -> Result<()> {
    let path = file.or(output).unwrap_or_default();
    let unwritable = || format!("can't write {}", path.display());
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut staged = tempfile::NamedTempFile::new_in(folder).with_context(unwritable)?;
    if let Some(data_dir) = data_dir {
        let config = storage.config(data_dir)?;
        let (chunks, mut written) = tokio::sync::mpsc::channel::<Bytes>(2);
        let copy = async {
            while let Some(chunk) = written.recv().await {
                staged.write_all(&chunk).with_context(unwritable)?;
            }
            Ok(())
        };
        tokio::try_join!(berth_controller::back_up(&config, chunks), copy)?;
    } else {
        let mut tries = 0;
        let mut last_failure = String::new();
        let download = async |mut api: berth_client::Api| {
            tries += u32::from(staged.stream_position()? > 0);
            ensure!(tries < MAX_RESTARTS, "the backup broke off {MAX_RESTARTS} times: {last_failure}");
            staged.as_file().set_len(0).and_then(|()| staged.rewind()).with_context(unwritable)?;
            let mut chunks = api.backup(BackupRequest {}).await?.into_inner();
            while let Some(chunk) =
                chunks.message().await.inspect_err(|status| last_failure = status.message().to_owned())?
            {
                staged.write_all(&chunk.data).with_context(unwritable)?;
                Some(&chunk.note).filter(|text| !text.is_empty()).inspect(|text| note(format!("warning: {text}")));
            }
            Ok(())
        };
        cluster::connect_to_existing().await?.call(download).await?;
    }
    let beginning = |path: &Path| {
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(KEYS_BYTES).read_to_end(&mut bytes)).map_or(Vec::new(), |_| bytes)
    };
    let earlier = if path.is_file() { beginning(&path) } else { Vec::new() };
    ensure!(
        earlier.is_empty() || earlier == beginning(staged.path()),
        "{} isn't a backup of this cluster: remove it, or choose another name",
        path.display()
    );
    let size = staged.as_file().sync_all().and_then(|()| staged.stream_position()).with_context(unwritable)?;
    staged
        .persist(&path)
        .map_err(|failure| failure.error)
        .and_then(|_| File::open(folder)?.sync_all())
        .with_context(unwritable)?;
    note(format!(
        "wrote {} ({}). It holds the cluster's keys: keep it secret",
        path.display(),
        show_mebibytes(size.div_ceil(1 << 20))
    ));
    Ok(())
}

pub async fn restore(RestoreFlags { file, data_dir, storage }: RestoreFlags) -> Result<()> {
    let restored = berth_controller::restore(&file, &storage.config(data_dir)?).await?;
    note(format!(
        "restored the jobs up to {}; the next gets the id {}. Start `ctl controller` with the same flags",
        restored.last_job, restored.next_job
    ));
    note("the admin and join tokens are those at the backup: if one was replaced since, replace it again");
    if !restored.users.is_empty() {
        note(format!(
            "these users' tokens work as at the backup, even if revoked since: {}. See `ctl users remove` and `ctl users rotate`",
            restored.users.join(", ")
        ));
    }
    note(
        "Berth takes your word that the old controllers have stopped, and so has all that they started after the backup: such points run again",
    );
    if restored.running_points > 0 {
        note(format!(
            "at the backup it had {} running: what its node still has goes on, and the rest is lost, which a sweep runs again",
            plural(restored.running_points, "point")
        ));
    }
    Ok(())
}
