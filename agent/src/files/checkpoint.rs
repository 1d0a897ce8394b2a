//! `BERTH_CHECKPOINT_DIR`. It lies beside the output directory while an attempt runs, since some programs want that
//! one empty. Afterwards it is among the outputs, and so is sent, kept and deleted as they are.

use super::archive;
use crate::host::remove_tree::remove_tree;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

const AMONG_OUTPUTS: &str = ".checkpoint";
const STAGED: &str = ".berth-restoring";

pub fn beside(output_dir: &Path) -> PathBuf {
    output_dir.with_extension("checkpoint")
}

pub fn among(output_dir: &Path) -> PathBuf {
    output_dir.join(AMONG_OUTPUTS)
}

/// Moves it among the outputs unless it is empty, and says whether it is there. Gives `None` if there was none.
pub fn put_away(output_dir: &Path) -> io::Result<Option<bool>> {
    match fs::remove_dir(beside(output_dir)) {
        Ok(()) => Ok(Some(false)),
        // An earlier agent may have got this far.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(among(output_dir).is_dir().then_some(true)),
        Err(_) => fs::rename(beside(output_dir), among(output_dir)).map(|()| Some(true)),
    }
}

/// Fills `directory` from the archive of an earlier attempt's outputs. It can be done again after a crash.
pub fn restore(outputs: impl Read, directory: &Path) -> io::Result<()> {
    let staged = directory.join(STAGED);
    remove_tree(directory);
    archive::unpack(outputs, &staged)?;
    for entry in fs::read_dir(among(&staged))? {
        let entry = entry?;
        fs::rename(entry.path(), directory.join(entry.file_name()))?;
    }
    remove_tree(&staged);
    fs::remove_dir(staged).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
