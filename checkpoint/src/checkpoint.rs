//! The pinned files of one model, and reading them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use rouse_api::rpc::{Access, File, Revision};
use serde::Deserialize;

use crate::adapter::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::error::parse_json;
use crate::store::Store;
use crate::{Config, Error, Footprint, Layout, Source, TensorIndex, sentences};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";

/// Files that decide how a model is served, apart from its shards.
pub(crate) const SERVING_FILES: [&str; 13] = [
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    SHARD_INDEX,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    sentences::MODULES,
    sentences::POOLING,
    sentences::LIMITS,
];

/// Files that a copy should keep, for its licence or for other programs.
const COMPANION_FILES: [&str; 14] = [
    "LICENSE",
    "LICENSE.md",
    "LICENSE.txt",
    "NOTICE",
    "README.md",
    "added_tokens.json",
    "hf_quant_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "tokenizer.model",
    "video_preprocessor_config.json",
    "vocab.json",
];

/// Bounds any file or header that is read whole. The largest real ones are tokenizers of about 35 MB.
pub(crate) const MAX_METADATA_BYTES: u64 = 64 << 20;

/// The largest real checkpoints have some hundreds.
const MAX_SHARDS: usize = 1024;

pub struct Checkpoint {
    store: Store,
    revision: Revision,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// Pins the files that the source holds now.
    pub async fn resolve(source: &Source, access: &Access) -> Result<Self, Error> {
        Self::list(source, access).await?.into_model().await
    }

    /// The same for an adapter.
    pub async fn resolve_adapter(source: &Source, access: &Access) -> Result<Self, Error> {
        Self::list(source, access).await?.into_adapter()
    }

    pub(crate) async fn into_model(mut self) -> Result<Self, Error> {
        self.refuse_adapter()?;
        self.file(CONFIG)?;
        self.file(TOKENIZER)?;
        self.pin().await.map(|()| self)
    }

    pub(crate) fn into_adapter(mut self) -> Result<Self, Error> {
        let own = [ADAPTER_CONFIG, ADAPTER_WEIGHTS];
        if let Some(file) = own.into_iter().find(|file| self.file(file).is_err()) {
            let remedy = "point the source at a folder that PEFT has saved as safetensors, or leave `base` out";
            return Err(Error::Refused { place: self.revision.source, cause: format!("it has no {file}"), remedy });
        }
        self.keep_only(|path| own.contains(&path));
        Ok(self)
    }

    pub(crate) fn is_adapter(&self) -> bool {
        self.file(ADAPTER_CONFIG).is_ok() && self.file(WEIGHTS).is_err() && self.file(SHARD_INDEX).is_err()
    }

    pub(crate) fn refuse_adapter(&self) -> Result<(), Error> {
        (!self.is_adapter()).then_some(()).ok_or_else(|| Error::Refused {
            place: self.revision.source.clone(),
            cause: "it is an adapter, and no whole model".into(),
            remedy: "serve it by a manifest whose `base` names the Model that it adapts",
        })
    }

    /// With every file that the source holds, and no id.
    pub(crate) async fn list(source: &Source, access: &Access) -> Result<Self, Error> {
        let store = Store::connect(source, access).await?;
        let mut files = store.list().await?;
        // A name becomes part of a path or a URL, and must not lead out of the source.
        files.retain(|file| file.path.split('/').all(|part| !["", ".", ".."].contains(&part)));
        let revision = Revision { id: String::new(), source: store.pinned(source).to_string(), files };
        Ok(Self { store, revision })
    }

    /// Keeps only the checkpoint's own files, and names the revision after them.
    pub(crate) async fn pin(&mut self) -> Result<(), Error> {
        // As in `transformers`, a single file wins over an index.
        let index = if self.file(WEIGHTS).is_ok() { None } else { self.read_optional(SHARD_INDEX).await? };
        let shards: BTreeSet<String> = match index {
            Some(index) => parse_json::<ShardIndex>(SHARD_INDEX, &index)?.weight_map.into_values().collect(),
            None => [WEIGHTS.to_owned()].into(),
        };
        if shards.len() > MAX_SHARDS {
            return Err(Error::damaged(SHARD_INDEX, format!("it names more than {MAX_SHARDS} files")));
        }
        for shard in &shards {
            self.file(shard)?;
        }
        self.keep_only(|path| shards.contains(path) || SERVING_FILES.contains(&path));
        Ok(())
    }

    fn keep_only(&mut self, is_own: impl Fn(&str) -> bool) {
        let Revision { id, source, files } = &mut self.revision;
        files.retain(|file| is_own(&file.path) || COMPANION_FILES.contains(&&*file.path));
        files.sort_by(|a, b| a.path.cmp(&b.path));
        let mut hasher = blake3::Hasher::new();
        // Any server can claim a name and versions, so only those from the same one stand for the same content.
        hasher.update(format!("{source}\0{}", self.store.version_scope().unwrap_or_default()).as_bytes());
        for file in files {
            hasher.update(format!("\0{}\0{}\0{}", file.path, file.size, file.version).as_bytes());
        }
        *id = hasher.finalize().to_hex()[..32].to_owned();
    }

    /// Opens files that were pinned elsewhere.
    pub async fn open(revision: Revision, access: &Access) -> Result<Self, Error> {
        Ok(Self { store: Store::connect(&revision.source.parse()?, access).await?, revision })
    }

    pub fn revision(&self) -> &Revision {
        &self.revision
    }

    pub async fn config(&self) -> Result<Config, Error> {
        let mut config = Config::parse(&self.config_json().await?)?;
        if config.is_encoder() {
            config.max_context = config.max_context.min(self.trained_length().await?.unwrap_or(u32::MAX));
        }
        Ok(config)
    }

    /// This checks by their headers that the shards are whole.
    pub async fn footprint(&self) -> Result<Footprint, Error> {
        let (json, index) = tokio::try_join!(self.config_json(), TensorIndex::read(self))?;
        if Config::parse(&json).is_ok_and(|config| config.is_encoder()) {
            return Err(Error::Unsupported { what: "an embedding model in vLLM".into(), remedy: "leave `engine` out" });
        }
        let mut footprint = Footprint::parse(&json)?;
        footprint.weigh(&index);
        Ok(footprint)
    }

    pub async fn config_json(&self) -> Result<Bytes, Error> {
        self.read_whole(CONFIG).await
    }

    /// The content of `tokenizer.json`.
    pub async fn tokenizer(&self) -> Result<Bytes, Error> {
        self.read_whole(TOKENIZER).await
    }

    /// Equal for checkpoints that have the same tokenizer, as far as their store's listing tells.
    pub fn tokenizer_identity(&self) -> Result<String, Error> {
        let File { size, version, .. } = self.file(TOKENIZER)?;
        let scope = self.store.version_scope().filter(|_| !version.is_empty());
        Ok(format!("{size} {version} {}", scope.unwrap_or(&self.revision.id)))
    }

    /// Checks by their headers that the shards are whole, and hold the tensors that `config` calls for.
    pub async fn check_tensors(&self, config: &Config) -> Result<(), Error> {
        TensorIndex::read(self).await?.check(&Layout::of(config))
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = &File> {
        self.revision.files.iter().filter(|file| file.path.ends_with(".safetensors"))
    }

    pub(crate) async fn read(&self, file: &File, range: Range<u64>) -> Result<Bytes, Error> {
        self.store.read(file, range).await
    }

    /// As [`Self::read`], but a few bytes never cause a whole file to be downloaded.
    pub(crate) async fn peek(&self, file: &File, range: Range<u64>) -> Result<Bytes, Error> {
        self.store.peek(file, range).await
    }

    /// Gives `sink` a range of a file, in order and each byte once, as it arrives.
    pub async fn stream(&self, file: &File, range: Range<u64>, sink: impl FnMut(&[u8]) + Send) -> Result<(), Error> {
        self.store.stream(file, range, sink).await
    }

    pub(crate) async fn read_optional(&self, path: &str) -> Result<Option<Bytes>, Error> {
        match self.file(path) {
            Ok(_) => self.read_whole(path).await.map(Some),
            Err(_) => Ok(None),
        }
    }

    pub(crate) async fn read_whole(&self, path: &str) -> Result<Bytes, Error> {
        let file = self.file(path)?;
        if file.size > MAX_METADATA_BYTES {
            return Err(Error::damaged(
                path,
                format!("it has {} bytes, past the limit of {MAX_METADATA_BYTES}", file.size),
            ));
        }
        self.read(file, 0..file.size).await
    }

    fn file(&self, path: &str) -> Result<&File, Error> {
        let missing = || Error::Missing { place: self.revision.source.clone(), file: path.to_owned() };
        self.revision.files.iter().find(|file| file.path == path).ok_or_else(missing)
    }
}
