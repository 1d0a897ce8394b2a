//! A named pipe that takes a container's output past the engine, which drops what is printed while it restarts.

use bollard::models::{ContainerCreateBody, Mount, MountType};
use rustix::fs::{CWD, FileType, Mode};
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tokio::net::unix::pipe::{OpenOptions, Receiver};

/// The image must have it.
pub(super) const SHELL: &str = "/bin/sh";
const INSIDE: &str = "/.berth-output";
const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct OutputPipe {
    path: PathBuf,
    pipe: Receiver,
}

fn pass_on(bytes: &[u8]) {
    let _ = io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
}

impl OutputPipe {
    pub fn make(task_directory: &Path) -> io::Result<OutputPipe> {
        let path = task_directory.join("output");
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0)?;
        // Only the container can reach it, since the folder of tasks is closed.
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(OutputPipe { pipe: OpenOptions::new().read_write(true).open_receiver(&path)?, path })
    }

    pub fn redirect(&self, mut body: ContainerCreateBody) -> ContainerCreateBody {
        let wrapper = [SHELL.to_owned(), "-c".to_owned(), format!(r#"exec "$@" >{INSIDE} 2>&1"#), "sh".to_owned()];
        body.entrypoint.get_or_insert_default().splice(..0, wrapper);
        body.host_config.get_or_insert_default().mounts.get_or_insert_default().push(Mount {
            typ: Some(MountType::BIND),
            source: Some(self.path.display().to_string()),
            target: Some(INSIDE.to_owned()),
            ..Mount::default()
        });
        body
    }

    /// To standard output. The pipe has no end, since this process holds it open for writing too.
    pub async fn copy_forever(&self) -> std::convert::Infallible {
        let mut buffer = vec![0; CHUNK_BYTES];
        while self.pipe.readable().await.is_ok() {
            if let Ok(length) = self.pipe.try_read(&mut buffer) {
                pass_on(&buffer[..length]);
            }
            // Signals must get their turn beside a flood.
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    }

    /// Once the container has ended.
    pub fn copy_the_rest(self) {
        let mut rest = Vec::new();
        if let Ok(pipe) = self.pipe.into_nonblocking_fd() {
            let _ = fs::File::from(pipe).read_to_end(&mut rest);
        }
        pass_on(&rest);
    }
}
