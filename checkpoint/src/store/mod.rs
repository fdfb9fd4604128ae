//! Listing and reading files, wherever they are.

mod folder;
mod hub;
mod hub_cache;
mod s3;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use rouse_api::rpc::{Access, File};

pub(crate) use s3::Bucket;

use crate::{Error, Source};

/// A transfer that moves no byte for this long is given up and tried again. A slow one never is.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Tries of one transfer before its error is reported.
const ATTEMPTS: u32 = 4;
/// A listing stops here: a source with more is not one checkpoint.
const MAX_FILES: usize = 20_000;
/// Small enough to be in the CPU's cache still when it is used.
const DISK_CHUNK_BYTES: usize = 1 << 20;

pub(crate) enum Store {
    Folder(PathBuf),
    Hub(hub::Hub),
    S3(Bucket),
}

impl Store {
    pub async fn connect(source: &Source, access: &Access) -> Result<Self, Error> {
        Ok(match source {
            Source::Folder(path) => Self::Folder(path.clone()),
            Source::Hub { repo, revision } => Self::Hub(hub::Hub::open(repo, revision, access).await?),
            Source::S3 { bucket, prefix } => Self::S3(Box::pin(Bucket::connect(bucket, prefix, access)).await),
        })
    }

    /// The source, spelt so that it cannot move to other files.
    pub fn pinned(&self, source: &Source) -> Source {
        match self {
            Self::Hub(hub) => hub.pinned(),
            Self::Folder(_) | Self::S3(_) => source.clone(),
        }
    }

    /// The server within which a file's version stands for its content. A folder's versions are only times.
    pub fn version_scope(&self) -> Option<&str> {
        match self {
            Self::Folder(_) => None,
            Self::Hub(hub) => Some(&hub.endpoint),
            Self::S3(bucket) => Some(&bucket.endpoint),
        }
    }

    pub async fn list(&self) -> Result<Vec<File>, Error> {
        match self {
            Self::Folder(root) => folder::list(root.clone()).await,
            Self::Hub(hub) => hub.list().await,
            Self::S3(bucket) => retry(|| bucket.list()).await,
        }
    }

    /// Reads a range of exactly the listed version of a file.
    pub async fn read(&self, file: &File, range: Range<u64>) -> Result<Bytes, Error> {
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        self.stream(file, range, |chunk| bytes.extend_from_slice(chunk)).await?;
        Ok(bytes.into())
    }

    pub async fn peek(&self, file: &File, range: Range<u64>) -> Result<Bytes, Error> {
        match self {
            Self::Hub(hub) if !range.is_empty() && !hub.has(file).await => {
                retry(|| hub.read_remote(file, range.clone())).await
            }
            _ => self.read(file, range).await,
        }
    }

    pub async fn stream(
        &self,
        file: &File,
        mut range: Range<u64>,
        mut sink: impl FnMut(&[u8]) + Send,
    ) -> Result<(), Error> {
        let (path, version) = match self {
            Self::Folder(root) => (root.join(&file.path), Some(&file.version)),
            Self::Hub(hub) => (hub.fetch(file).await?, None),
            Self::S3(bucket) => {
                // A transfer that breaks goes on where it was. Only tries that bring nothing count.
                let mut failures = 0;
                while !range.is_empty() {
                    let before = range.start;
                    let Err(error) = Box::pin(bucket.stream(file, &mut range, &mut sink)).await else { continue };
                    failures = if range.start > before { 0 } else { failures + 1 };
                    pause_or_give_up(error, failures).await?;
                }
                return Ok(());
            }
        };
        for start in range.clone().step_by(DISK_CHUNK_BYTES) {
            let chunk = start..range.end.min(start + DISK_CHUNK_BYTES as u64);
            sink(&folder::read(path.clone(), version.cloned(), chunk).await?);
        }
        Ok(())
    }
}

async fn pause_or_give_up(error: Error, failures: u32) -> Result<(), Error> {
    if failures >= ATTEMPTS || !matches!(error, Error::Unreachable { .. }) {
        return Err(error);
    }
    tracing::debug!(%error, "trying again");
    tokio::time::sleep(Duration::from_millis(50 << failures)).await;
    Ok(())
}

/// Attempts are boxed: the SDK's futures are so large that callers which held them would overflow a stack.
async fn retry<T, F: Future<Output = Result<T, Error>>>(mut attempt: impl FnMut() -> F) -> Result<T, Error> {
    let mut failures = 0;
    loop {
        failures += 1;
        match Box::pin(attempt()).await {
            Ok(value) => return Ok(value),
            Err(error) => pause_or_give_up(error, failures).await?,
        }
    }
}

/// Runs file work off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}
