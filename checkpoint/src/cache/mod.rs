//! A node's bounded store of packed weights, which its workers share.
//!
//! An entry is written under a temporary name and renamed, so it appears whole or not at all. Whoever
//! writes or maps a file holds a lock on it, and nothing that is locked is evicted. All but [`Files`] blocks.

#[allow(unsafe_code)]
mod entry;
mod files;
mod upkeep;

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytesize::ByteSize;

pub use entry::Entry;
pub use files::Files;

/// Only files with these endings are ever counted or deleted.
const PUBLISHED: &str = "rouse-weights";
const UNFINISHED: &str = "rouse-unfinished";

#[derive(Clone, Debug)]
pub struct Cache {
    pub folder: PathBuf,
    /// Beyond it, the entries least recently used are deleted.
    pub max_bytes: u64,
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|found| found == ending)
}

/// Deletes an entry, unless somebody is writing or using it.
fn try_remove(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    if file.try_lock().is_err() {
        return Ok(false);
    }
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.map(|()| true)
}

fn remove_unused(path: &Path) -> bool {
    try_remove(path).unwrap_or(false)
}

fn size_of(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(files) => files.flatten().map(|file| size_of(&file.path())).sum(),
        Err(_) => path.metadata().map_or(0, |it| it.len()),
    }
}

impl Cache {
    /// `packing` names the order in which a back end wants the weights.
    fn path(&self, revision: &str, packing: &str) -> PathBuf {
        self.folder.join(format!("{revision}.{packing}.v{}.{PUBLISHED}", entry::FORMAT))
    }

    fn files(&self) -> impl Iterator<Item = PathBuf> {
        fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.path())
    }

    /// The revisions that have an entry, unchecked.
    pub fn revisions(&self) -> BTreeSet<String> {
        let revision = |path: PathBuf| Some(path.file_name()?.to_str()?.split('.').next()?.to_owned());
        self.files().filter(|path| has_ending(path, PUBLISHED)).filter_map(revision).collect()
    }

    /// Maps an entry and checks every byte of it. A damaged one is deleted.
    pub fn open(&self, revision: &str, packing: &str) -> Option<Entry> {
        self.stream(revision, packing, &|_, _, _| {})
    }

    /// As [`Self::open`], and `sink` sees the weights on the way, before it is known that they are intact.
    pub fn stream(&self, revision: &str, packing: &str, sink: entry::Sink<'_>) -> Option<Entry> {
        let path = self.path(revision, packing);
        let checked = File::open(&path).and_then(|file| {
            file.lock_shared()?;
            file.set_modified(SystemTime::now()).ok();
            Entry::map(file)?.verify(revision, sink)
        });
        if let Some(error) = checked.as_ref().err().filter(|error| error.kind() == io::ErrorKind::InvalidData) {
            tracing::warn!(file = %path.display(), "a cache entry is damaged, so the source is read again: {error}");
            fs::remove_file(&path).ok();
        }
        checked.ok()
    }

    /// Stores weights and the notes that go with them, and maps the result.
    pub fn publish(&self, revision: &str, packing: &str, weights: &[u8], notes: &[u8]) -> io::Result<Entry> {
        let size = entry::size(weights, notes);
        let turn = self.take_room(size)?;
        let unfinished = tempfile::Builder::new().suffix(&format!(".{UNFINISHED}")).tempfile_in(&self.folder)?;
        unfinished.as_file().lock_shared()?;
        unfinished.as_file().set_len(size)?;
        drop(turn);

        // Without a sync: what a power cut tears, the checksum finds.
        entry::write(unfinished.as_file(), revision, weights, notes)?;
        Entry::map(unfinished.persist(self.path(revision, packing))?)
    }

    /// Other writers wait until the result is dropped, by when the room must have been filled.
    fn take_room(&self, size: u64) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let turn = self.take_turn()?;
        self.make_room(size).map(|()| turn)
    }

    fn take_turn(&self) -> io::Result<File> {
        let turn = File::open(&self.folder)?;
        turn.lock().map(|()| turn)
    }

    fn make_room(&self, size: u64) -> io::Result<()> {
        let full = |cause: &str| {
            let (size, limit) = (ByteSize(size), ByteSize(self.max_bytes));
            io::Error::other(format!("{size} do not fit {cause} {limit}; raise --cache-size"))
        };
        let room = self.max_bytes.checked_sub(size).ok_or_else(|| full("a cache of"))?;
        // An unfinished file that nobody holds was left by a writer that died.
        let kept = |path: &PathBuf| has_ending(path, PUBLISHED) || has_ending(path, UNFINISHED) && !remove_unused(path);
        let described = |path: PathBuf| path.metadata().and_then(|it| Ok((it.modified()?, size_of(&path), path))).ok();
        let mut files: Vec<(SystemTime, u64, PathBuf)> = self.files().filter(kept).filter_map(described).collect();
        files.sort();
        let mut used: u64 = files.iter().map(|(_, length, _)| length).sum();
        for (_, length, path) in files {
            if used > room && remove_unused(&path) {
                used -= length;
            }
        }
        if used > room { Err(full("beside the entries in use, in a cache of")) } else { Ok(()) }
    }
}
