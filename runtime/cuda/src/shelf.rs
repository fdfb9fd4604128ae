//! Small files that spare a worker's later starts some work. Each is named by a hash of all that it depends on, and
//! begins with a hash of its content. One that is missing or damaged is simply made again.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const FORMAT: u32 = 1;

pub struct Shelved {
    folder: PathBuf,
    name: String,
}

impl Shelved {
    pub fn new<'a>(folder: &Path, kind: &str, depends_on: impl IntoIterator<Item = &'a str>) -> Self {
        let hashes: Vec<[u8; 32]> = depends_on.into_iter().map(|part| blake3::hash(part.as_bytes()).into()).collect();
        let name = format!("{}.v{FORMAT}.{kind}", &blake3::hash(hashes.as_flattened()).to_hex()[..32]);
        Self { folder: folder.to_owned(), name }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.path()).ok()?;
        let (hash, content) = file.split_first_chunk()?;
        (blake3::hash(content) == *hash).then(|| content.to_vec())
    }

    pub fn write(&self, content: &[u8]) {
        let write = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&[blake3::hash(content).as_bytes(), content].concat())?;
            Ok(file.persist(self.path()).map(drop)?)
        };
        if let Err(error) = write() {
            tracing::warn!(
                "cannot write to {}, so every worker will start slowly: {error}; check --cache-dir",
                self.folder.display()
            );
        }
    }
}
