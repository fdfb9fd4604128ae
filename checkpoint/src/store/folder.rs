//! Files on a local disk or mount.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rouse_api::rpc::File;

use super::{MAX_FILES, STALL_TIMEOUT, blocking};
use crate::Error;

/// Checkpoints nest files at most this deep. It also ends a loop of links.
const MAX_DEPTH: usize = 2;

/// A network mount may never answer.
async fn unless_stalled<T: Send + 'static>(
    path: PathBuf,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let stalled = |_| Error::Unreachable {
        place: path.display().to_string(),
        cause: format!("its file system has not answered for {STALL_TIMEOUT:?}"),
    };
    tokio::time::timeout(STALL_TIMEOUT, blocking(work)).await.map_err(stalled)?
}

pub async fn list(root: PathBuf) -> Result<Vec<File>, Error> {
    unless_stalled(root.clone(), move || {
        let mut files = Vec::new();
        walk(&root, "", MAX_DEPTH, &mut files).map_err(|error| Error::io(&root, &error))?;
        if files.len() > MAX_FILES {
            let (place, cause) = (root.display().to_string(), format!("it holds more than {MAX_FILES} files"));
            return Err(Error::Refused { place, cause, remedy: "name the folder of one checkpoint" });
        }
        Ok(files)
    })
    .await
}

fn walk(dir: &Path, prefix: &str, depth: usize, files: &mut Vec<File>) -> io::Result<()> {
    for entry in fs::read_dir(dir)? {
        if files.len() > MAX_FILES {
            break;
        }
        let entry = entry?;
        let path = format!("{prefix}{}", entry.file_name().to_string_lossy());
        // What cannot be read, such as `lost+found`, matters only if the checkpoint needs it, and
        // is then reported as missing.
        let Ok(metadata) = fs::metadata(entry.path()) else { continue };
        if metadata.is_file() {
            files.push(File { path, size: metadata.len(), version: version(&metadata) });
        } else if metadata.is_dir() && depth > 0 {
            walk(&entry.path(), &format!("{path}/"), depth - 1, files).ok();
        }
    }
    Ok(())
}

fn version(metadata: &fs::Metadata) -> String {
    format!("{}.{:09}/{}", metadata.mtime(), metadata.mtime_nsec(), metadata.len())
}

pub async fn read(path: PathBuf, listed_version: Option<String>, range: Range<u64>) -> Result<Bytes, Error> {
    unless_stalled(path.clone(), move || {
        let failed = |error: io::Error| Error::io(&path, &error);
        let file = fs::File::open(&path).map_err(failed)?;
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let outcome = file.read_exact_at(&mut bytes, range.start);
        // Checked after the read, so that a write during it is caught too.
        let found = version(&file.metadata().map_err(failed)?);
        if listed_version.is_some_and(|listed| listed != found) {
            return Err(Error::Changed { place: path.display().to_string() });
        }
        outcome.map(|()| bytes.into()).map_err(failed)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_mount_that_does_not_answer_is_named() {
        let (_never, answer) = std::sync::mpsc::channel::<()>();
        let read = unless_stalled("/mount".into(), move || Ok(answer.recv()));
        let (outcome, ()) = tokio::join!(biased; read, tokio::time::advance(STALL_TIMEOUT));
        assert!(outcome.unwrap_err().to_string().contains("/mount: its file system has not answered"));
    }
}
