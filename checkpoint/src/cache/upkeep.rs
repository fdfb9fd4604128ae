//! Listing and pruning a cache, beside the workers that use it.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::{Cache, PUBLISHED, UNFINISHED, has_ending, size_of, try_remove};

pub struct Stored {
    /// With those of a draft model or a base, and the quantization. Empty until it is finished.
    pub revision: String,
    /// The packing, `files`, or `unfinished`.
    pub form: String,
    pub bytes: u64,
    pub loaded: SystemTime,
    pub is_in_use: bool,
    path: PathBuf,
}

impl Stored {
    /// `None` if it has gone meanwhile.
    fn read(path: PathBuf) -> io::Result<Option<Self>> {
        let Some(file) = if_present(File::open(&path))? else { return Ok(None) };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (revision, form) = match name.split('.').collect::<Vec<_>>()[..] {
            [revision, form, .., PUBLISHED] => (revision.to_owned(), form.to_owned()),
            _ => (String::new(), "unfinished".to_owned()),
        };
        let (loaded, is_in_use) = (file.metadata()?.modified()?, file.try_lock().is_err());
        Ok(Some(Self { revision, form, bytes: size_of(&path), loaded, is_in_use, path }))
    }
}

fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

impl Cache {
    /// Stalest first.
    pub fn list(&self) -> io::Result<Vec<Stored>> {
        // Without the turn, a writer could take this one's locks for a worker's.
        let Some(_turn) = if_present(self.take_turn())? else { return Ok(Vec::new()) };
        self.stored()
    }

    /// Deletes unused entries of at least this age, stalest first, until the rest are within `max_bytes`. Returns them.
    pub fn prune(&self, age: Duration, is_trial: bool) -> io::Result<Vec<Stored>> {
        // A writer has the turn from making its file until it has locked that.
        let Some(_turn) = if_present(self.take_turn())? else { return Ok(Vec::new()) };
        let (stored, mut deleted) = (self.stored()?, Vec::new());
        let mut used: u64 = stored.iter().map(|entry| entry.bytes).sum();
        for entry in stored.into_iter().filter(|entry| !entry.is_in_use) {
            let is_due = used > self.max_bytes && entry.loaded.elapsed().unwrap_or_default() >= age;
            if is_due && (is_trial || if_present(try_remove(&entry.path))? == Some(true)) {
                used -= entry.bytes;
                deleted.push(entry);
            }
        }
        Ok(deleted)
    }

    fn stored(&self) -> io::Result<Vec<Stored>> {
        let mut stored = Vec::new();
        for file in self.folder.read_dir()? {
            let path = file?.path();
            if has_ending(&path, PUBLISHED) || has_ending(&path, UNFINISHED) {
                stored.extend(Stored::read(path)?);
            }
        }
        stored.sort_by_key(|entry| entry.loaded);
        Ok(stored)
    }
}
