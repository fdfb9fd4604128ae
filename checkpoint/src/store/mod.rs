//! Listing and reading files, wherever they are.

mod folder;
mod hub;
mod hub_cache;
mod s3;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use rouse_api::rpc::File;

pub(crate) use s3::Bucket;

use crate::{Error, Source};

/// A transfer that moves no byte for this long is given up and tried again. A slow one never is.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Tries of one transfer before its error is reported.
const ATTEMPTS: u32 = 4;

pub(crate) enum Store {
    Folder(PathBuf),
    Hub(hub::Hub),
    S3(Bucket),
}

impl Store {
    pub async fn connect(source: &Source) -> Result<Self, Error> {
        Ok(match source {
            Source::Folder(path) => Self::Folder(path.clone()),
            Source::Hub { repo, revision } => Self::Hub(hub::Hub::open(repo, revision).await?),
            Source::S3 { bucket, prefix } => Self::S3(Box::pin(Bucket::connect(bucket, prefix)).await),
        })
    }

    /// The source, spelt so that it cannot move to other files.
    pub fn pinned(&self, source: &Source) -> Source {
        match self {
            Self::Hub(hub) => hub.pinned(),
            Self::Folder(_) | Self::S3(_) => source.clone(),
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
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        match self {
            Self::Folder(root) => folder::read(root.join(&file.path), Some(file.version.clone()), range).await,
            Self::Hub(hub) => folder::read(hub.fetch(file).await?, None, range).await,
            Self::S3(bucket) => retry(|| bucket.read(file, range.clone())).await,
        }
    }
}

/// Attempts are boxed: the SDK's futures are so large that callers which held them would overflow a stack.
async fn retry<T, F: Future<Output = Result<T, Error>>>(mut attempt: impl FnMut() -> F) -> Result<T, Error> {
    for failures in 1..ATTEMPTS {
        match Box::pin(attempt()).await {
            Err(error @ Error::Unreachable { .. }) => tracing::debug!(%error, "trying again"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_millis(50 << failures)).await;
    }
    Box::pin(attempt()).await
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and will drop this task too.
        Err(_) => std::future::pending().await,
    }
}
