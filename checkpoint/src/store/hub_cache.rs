//! The hub's standard cache, laid out as `huggingface_hub` has it so that each finds the other's
//! downloads: `blobs/HASH`, links to them in `snapshots/COMMIT/`, and `refs/BRANCH`.

use std::env;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rouse_api::rpc::File;

pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    variable(name).map(|path| match (path.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    })
}

fn hub_home() -> PathBuf {
    path_variable("HF_HOME").unwrap_or_else(|| {
        let cache =
            path_variable("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        cache.join("huggingface")
    })
}

pub fn token() -> Option<String> {
    let stored = || fs::read_to_string(path_variable("HF_TOKEN_PATH").unwrap_or_else(|| hub_home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// One repository's part of the cache.
#[derive(Clone)]
pub struct RepoCache {
    hub: PathBuf,
    folder: String,
}

impl RepoCache {
    /// A model that brings its `own` endpoint or token gets a cache for those. So it cannot supply another's files, nor
    /// can another have its files while the hub is away.
    pub fn new(repo: &str, own: [Option<&str>; 2]) -> Self {
        let hub = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
        let mut hub = hub.unwrap_or_else(|| hub_home().join("hub"));
        hub.extend((own != [None; 2]).then(|| format!("own-{}", blake3::hash(format!("{own:?}").as_bytes()))));
        Self { hub, folder: format!("models--{}", repo.replace('/', "--")) }
    }

    pub fn root(&self) -> PathBuf {
        self.hub.join(&self.folder)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root().join("snapshots").join(commit)
    }

    pub fn blob(&self, file: &File) -> PathBuf {
        self.root().join("blobs").join(&file.version)
    }

    pub fn commit_of(&self, branch: &str) -> Option<String> {
        fs::read_to_string(self.root().join("refs").join(branch)).ok().map(|commit| commit.trim().to_owned())
    }

    pub fn remember(&self, branch: &str, commit: &str) -> io::Result<()> {
        let path = self.root().join("refs").join(branch);
        create_parent(&path)?;
        fs::write(path, commit)
    }

    /// Waits until no other process is downloading the file. Dropping the result lets them go on.
    pub fn lock(&self, file: &File) -> io::Result<fs::File> {
        let path = self.hub.join(".locks").join(&self.folder).join(format!("{}.lock", file.version));
        create_parent(&path)?;
        create_parent(&self.blob(file))?;
        let lock = fs::File::create(path)?;
        lock.lock()?;
        Ok(lock)
    }

    pub fn link(&self, commit: &str, file: &File) -> io::Result<()> {
        let link = self.snapshot(commit).join(&file.path);
        create_parent(&link)?;
        let up = "../".repeat(2 + file.path.matches('/').count());
        fs::remove_file(&link).ok();
        std::os::unix::fs::symlink(format!("{up}blobs/{}", file.version), link)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
