//! An entry that is a folder with a checkpoint's own files, for an engine that reads those.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt};
use rouse_api::rpc::{Access, Revision};
use tempfile::TempDir;

use super::{Cache, PUBLISHED, UNFINISHED, remove_unused};
use crate::store::blocking;
use crate::{Checkpoint, Error, Recipe, Source, TensorIndex};

const FORMAT: u64 = 1;
/// Together these bound the memory of a download.
const PART_BYTES: u64 = 16 << 20;
const PARALLEL_PARTS: usize = 12;

/// A checkpoint on this machine's disk. It is not evicted while this lasts.
pub struct Files {
    pub folder: PathBuf,
    /// Whether it was in the cache already.
    pub was_cached: bool,
    lock: Option<File>,
}

impl Files {
    /// From the cache, or else into it. A source that is a folder is used where it is.
    pub async fn fetch(cache: &Cache, recipe: &Recipe, access: &Access) -> Result<Self, Error> {
        let revision = recipe.revision.clone();
        if let Source::Folder(folder) = revision.source.parse()? {
            // This finds shards that have changed since they were pinned.
            TensorIndex::read(&Checkpoint::open(revision, access).await?).await?;
            return Ok(Self { folder, was_cached: false, lock: None });
        }
        let (cache, folder) =
            (cache.clone(), cache.folder.join(format!("{}.files.v{FORMAT}.{PUBLISHED}", recipe.id())));
        let (path, files) = (folder.clone(), revision.clone());
        if let Some(lock) = blocking(move || open(&path, &files)).await {
            return Ok(Self { folder, was_cached: true, lock: Some(lock) });
        }
        let (checkpoint, failed) = (Checkpoint::open(revision.clone(), access).await?, |it| Error::io(&folder, &it));
        let files = revision.clone();
        let (unfinished, lock, targets) = blocking(move || begin(&cache, &files)).await.map_err(failed)?;

        let parts: Vec<(usize, u64)> = (revision.files.iter().enumerate())
            .flat_map(|(index, file)| (0..file.size).step_by(PART_BYTES as usize).map(move |start| (index, start)))
            .collect();
        let copy = |(index, start): (usize, u64)| {
            let (checkpoint, file, target) = (&checkpoint, &revision.files[index], targets[index].clone());
            async move {
                let part = checkpoint.read(file, start..file.size.min(start + PART_BYTES)).await?;
                blocking(move || target.write_all_at(&part, start)).await.map_err(failed)
            }
        };
        futures::stream::iter(parts).map(copy).buffer_unordered(PARALLEL_PARTS).try_collect::<()>().await?;

        let path = folder.clone();
        let publish = move || {
            // There is no checksum to find what a power cut has torn.
            targets.iter().try_for_each(|target| target.sync_all())?;
            // Another worker may have been quicker.
            fs::rename(unfinished.path(), &path).map(|()| lock).or_else(|error| open(&path, &revision).ok_or(error))
        };
        let lock = blocking(publish).await.map_err(failed)?;
        Ok(Self { folder, was_cached: false, lock: Some(lock) })
    }

    pub fn is_in_cache(&self) -> bool {
        self.lock.is_some()
    }
}

/// One that is not whole is deleted.
fn open(folder: &Path, revision: &Revision) -> Option<File> {
    let lock = File::open(folder).ok()?;
    lock.lock_shared().ok()?;
    lock.set_modified(SystemTime::now()).ok();
    if revision.files.iter().all(|file| folder.join(&file.path).metadata().is_ok_and(|it| it.len() == file.size)) {
        return Some(lock);
    }
    drop(lock);
    remove_unused(folder);
    None
}

/// The files have their sizes from the start, so that other writers count them.
fn begin(cache: &Cache, revision: &Revision) -> io::Result<(TempDir, File, Vec<Arc<File>>)> {
    let _turn = cache.take_room(revision.files.iter().map(|file| file.size).sum())?;
    let folder = tempfile::Builder::new().suffix(&format!(".{UNFINISHED}")).tempdir_in(&cache.folder)?;
    let lock = File::open(folder.path())?;
    lock.lock_shared()?;
    let targets = revision.files.iter().map(|file| {
        let path = folder.path().join(&file.path);
        path.parent().map(fs::create_dir_all).transpose()?;
        let target = File::create(path)?;
        target.set_len(file.size).map(|()| Arc::new(target))
    });
    let targets = targets.collect::<io::Result<_>>()?;
    Ok((folder, lock, targets))
}
