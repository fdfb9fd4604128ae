//! The Hugging Face hub. A file is downloaded whole into the standard cache, and read from there.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use bytesize::ByteSize;
use indicatif::ProgressBar;
use reqwest::{Client, RequestBuilder, Response, StatusCode, header};
use rouse_api::error_chain;
use rouse_api::rpc::{Access, File};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::fs;
use tokio::io::AsyncWriteExt;

use super::hub_cache::{RepoCache, token, variable};
use super::{CONNECT_TIMEOUT, MAX_FILES, STALL_TIMEOUT, blocking, folder, pause_or_give_up, retry};
use crate::checkpoint::CONFIG;
use crate::{Error, Source, progress_bar};

const COMMIT_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;
/// Smaller files arrive together and at once, and their bars would only garble each other.
const ANNOUNCED_BYTES: u64 = 16 << 20;

pub struct Hub {
    client: Client,
    pub endpoint: String,
    token: Option<String>,
    offline: bool,
    repo: String,
    /// A commit, once `open` has returned.
    revision: String,
    cache: RepoCache,
}

#[derive(Deserialize)]
struct RevisionInfo {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    size: u64,
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|b| b.is_ascii_hexdigit())
}

async fn has_size(path: &Path, size: u64) -> bool {
    fs::metadata(path).await.is_ok_and(|metadata| metadata.len() == size)
}

impl Hub {
    /// Pins a branch or tag to its commit. Without the hub, the commit last seen is used.
    pub async fn open(repo: &str, revision: &str, access: &Access) -> Result<Self, Error> {
        let (named, given_token) = (access.get("HF_ENDPOINT"), access.get("HF_TOKEN").map(str::to_owned));
        let endpoint = named.map(str::to_owned).or_else(|| variable("HF_ENDPOINT"));
        let endpoint = endpoint.unwrap_or_else(|| "https://huggingface.co".to_owned());
        let client = Client::builder()
            .user_agent(concat!("rouse/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(STALL_TIMEOUT)
            .build()
            .map_err(|error| Error::Unreachable { place: endpoint.clone(), cause: error_chain(&error) })?;
        let mut hub = Self {
            client,
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            // Our own token never goes to a server that somebody else has named.
            token: given_token.or_else(|| token().filter(|_| named.is_none())),
            offline: variable("HF_HUB_OFFLINE")
                .is_some_and(|v| ["1", "on", "yes", "true"].contains(&&*v.to_lowercase())),
            repo: repo.to_owned(),
            revision: revision.to_owned(),
            cache: RepoCache::new(repo, [named, access.get("HF_TOKEN")]),
        };
        if is_hash(revision, COMMIT_DIGITS) {
            return Ok(hub);
        }
        hub.revision = match retry(|| hub.find_commit()).await {
            Ok(commit) if is_hash(&commit, COMMIT_DIGITS) => {
                // A read-only cache that already holds the files is still of use.
                hub.cache.remember(revision, &commit).ok();
                commit
            }
            Ok(_) => return Err(hub.unreachable("its answer names no commit")),
            Err(error) if hub.is_away(&error) => hub.cache.commit_of(revision).ok_or(error)?,
            Err(error) => return Err(error),
        };
        Ok(hub)
    }

    /// The commit that the files come from is asked for first: a mirror's API may name a newer one, which
    /// it does not hold.
    async fn find_commit(&self) -> Result<String, Error> {
        let (Self { endpoint, repo, .. }, revision) = (self, self.revision.replace('/', "%2F"));
        let commit = match self.send(self.client.head(format!("{endpoint}/{repo}/resolve/{revision}/{CONFIG}"))).await {
            Ok(file) => file.headers().get("x-repo-commit").and_then(|commit| Some(commit.to_str().ok()?.to_owned())),
            Err(error @ Error::Unreachable { .. }) => return Err(error),
            Err(_) => None,
        };
        match commit {
            Some(commit) => Ok(commit),
            None => Ok(self
                .get_json::<RevisionInfo>(&format!("{endpoint}/api/models/{repo}/revision/{revision}"))
                .await?
                .0
                .sha),
        }
    }

    pub fn pinned(&self) -> Source {
        Source::Hub { repo: self.repo.clone(), revision: self.revision.clone() }
    }

    pub async fn list(&self) -> Result<Vec<File>, Error> {
        match retry(|| self.list_remote()).await {
            Err(error) if self.is_away(&error) => {
                let files = folder::list(self.cache.snapshot(&self.revision)).await.map_err(|_| error)?;
                tracing::warn!(repo = self.repo, "the hub is out of reach, so the cached files are used");
                Ok(files)
            }
            outcome => outcome,
        }
    }

    async fn list_remote(&self) -> Result<Vec<File>, Error> {
        let (mut files, mut pages) = (Vec::new(), 0);
        let mut next =
            Some(format!("{}/api/models/{}/tree/{}?recursive=true", self.endpoint, self.repo, self.revision));
        while let Some(url) = next {
            let entries: Vec<TreeEntry>;
            (entries, next) = self.get_json(&url).await?;
            files.extend(entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| File {
                path: entry.path,
                size: entry.size,
                version: entry.lfs.map_or(entry.oid, |large| large.oid),
            }));
            pages += 1;
            if files.len().max(pages) > MAX_FILES {
                return Err(self.refused(format!("it holds more than {MAX_FILES} files"), "name one checkpoint"));
            }
        }
        Ok(files)
    }

    pub async fn has(&self, file: &File) -> bool {
        has_size(&self.cache.snapshot(&self.revision).join(&file.path), file.size).await
    }

    /// Reads a range that is not empty, past the cache.
    pub async fn read_remote(&self, file: &File, range: Range<u64>) -> Result<Bytes, Error> {
        let response = self.get(&self.url_of(file), Some(format!("{}-{}", range.start, range.end - 1))).await?;
        if response.content_length() != Some(range.end - range.start) {
            return Err(self.refused("the hub ignores ranges", "download the model, and name its folder"));
        }
        response.bytes().await.map_err(|error| self.unreachable(error_chain(&error.without_url())))
    }

    fn url_of(&self, file: &File) -> String {
        format!("{}/{}/resolve/{}/{}", self.endpoint, self.repo, self.revision, file.path)
    }

    /// The file's path in the cache, after downloading it if need be.
    pub async fn fetch(&self, file: &File) -> Result<PathBuf, Error> {
        let path = self.cache.snapshot(&self.revision).join(&file.path);
        if has_size(&path, file.size).await {
            return Ok(path);
        }
        if !is_hash(&file.version, COMMIT_DIGITS) && !is_hash(&file.version, SHA256_DIGITS) {
            return Err(self.refused(format!("the hub gave no hash for {}", file.path), ACCESS_REMEDY));
        }
        let in_cache = |error| Error::io(&self.cache.root(), &error);
        let (cache, wanted) = (self.cache.clone(), file.clone());
        let _lock = blocking(move || cache.lock(&wanted)).await.map_err(in_cache)?;
        if has_size(&path, file.size).await {
            return Ok(path);
        }
        let blob = self.cache.blob(file);
        if !has_size(&blob, file.size).await {
            let partial = blob.with_extension("incomplete");
            // Only tries that get no further count.
            let (mut furthest, mut failures) = (0, 0);
            while let Err(error) = Box::pin(self.download(file, &partial)).await {
                let reached = fs::metadata(&partial).await.map_or(0, |it| it.len());
                failures = if reached > furthest { 0 } else { failures + 1 };
                furthest = furthest.max(reached);
                pause_or_give_up(error, failures).await?;
            }
            fs::rename(&partial, &blob).await.map_err(in_cache)?;
        }
        self.cache.link(&self.revision, file).map_err(in_cache)?;
        Ok(path)
    }

    /// Continues from what `partial` holds.
    async fn download(&self, file: &File, partial: &Path) -> Result<(), Error> {
        let on_disk = |error| Error::io(partial, &error);
        let mut out = fs::OpenOptions::new().create(true).append(true).open(partial).await.map_err(on_disk)?;
        let mut have = out.metadata().await.map_err(on_disk)?.len();
        if have < file.size {
            let mut response = self.get(&self.url_of(file), (have > 0).then(|| format!("{have}-"))).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                have = 0;
                out.set_len(0).await.map_err(on_disk)?;
            }
            let bar = if file.size < ANNOUNCED_BYTES {
                ProgressBar::hidden()
            } else {
                tracing::info!(repo = self.repo, file = file.path, size = %ByteSize(file.size), "downloading");
                progress_bar(file.path.clone(), file.size).with_position(have)
            };
            let end = loop {
                match response.chunk().await {
                    Ok(Some(chunk)) => {
                        out.write_all(&chunk).await.map_err(on_disk)?;
                        bar.inc(chunk.len() as u64);
                    }
                    end => break end,
                }
            };
            out.flush().await.map_err(on_disk)?;
            end.map_err(|error| self.unreachable(error_chain(&error.without_url())))?;
        }
        out.sync_all().await.map_err(on_disk)?;
        let (path, listed) = (partial.to_owned(), file.clone());
        if !blocking(move || is_intact(&path, &listed)).await.map_err(on_disk)? {
            fs::remove_file(partial).await.map_err(on_disk)?;
            return Err(self.unreachable(format!("{} arrived with the wrong size or checksum", file.path)));
        }
        Ok(())
    }

    /// The answer, and the address of its next page.
    async fn get_json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>), Error> {
        let response = self.get(url, None).await?;
        let next = response.headers().get(header::LINK).and_then(|links| {
            let link = links.to_str().ok()?.split(',').find(|link| link.contains("rel=\"next\""))?;
            // Only the query is taken, since a mirror's links may name the host behind it.
            let query = link.split_once('>')?.0.split_once('?')?.1;
            Some(format!("{}?{query}", url.split('?').next()?))
        });
        Ok((response.json().await.map_err(|error| self.unreachable(error_chain(&error.without_url())))?, next))
    }

    async fn get(&self, url: &str, range: Option<String>) -> Result<Response, Error> {
        let with_range = |request: RequestBuilder, range| request.header(header::RANGE, format!("bytes={range}"));
        self.send(range.into_iter().fold(self.client.get(url), with_range)).await
    }

    async fn send(&self, mut request: RequestBuilder) -> Result<Response, Error> {
        if self.offline {
            return Err(self.refused("it is not in the cache and HF_HUB_OFFLINE is set", "unset it once to download"));
        }
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        let response = request.send().await.map_err(|error| self.unreachable(error_chain(&error.without_url())))?;
        let cause = format!("the hub answered {}", response.status());
        match response.status().as_u16() {
            200..300 => Ok(response),
            408 | 429 | 500.. => Err(self.unreachable(cause)),
            _ => Err(self.refused(cause, ACCESS_REMEDY)),
        }
    }

    fn is_away(&self, error: &Error) -> bool {
        self.offline || matches!(error, Error::Unreachable { .. })
    }

    fn unreachable(&self, cause: impl Into<String>) -> Error {
        Error::Unreachable { place: self.pinned().to_string(), cause: cause.into() }
    }

    fn refused(&self, cause: impl Into<String>, remedy: &'static str) -> Error {
        Error::Refused { place: self.pinned().to_string(), cause: cause.into(), remedy }
    }
}

const ACCESS_REMEDY: &str = "check the name and revision, and set HF_TOKEN if the model is private or gated";

/// Large files are named by their SHA-256. Small ones have a git hash, and only their size is checked.
fn is_intact(path: &Path, listed: &File) -> std::io::Result<bool> {
    let mut file = std::fs::File::open(path)?;
    if file.metadata()?.len() != listed.size {
        return Ok(false);
    }
    if listed.version.len() != SHA256_DIGITS {
        return Ok(true);
    }
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize()) == listed.version),
            read => hasher.update(&buffer[..read]),
        }
    }
}
