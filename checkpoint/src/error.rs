//! What can be wrong with a checkpoint, worded for the person who must mend it.

use bytesize::ByteSize;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{text}` is not a model source: {cause}; write s3://bucket/prefix, hf://org/name[@revision] or a folder")]
    BadSource { text: String, cause: &'static str },

    /// The store said no, and will say so again until someone acts.
    #[error("cannot use {place}: {cause}; {remedy}")]
    Refused { place: String, cause: String, remedy: &'static str },

    /// The store could not be reached or broke off. Another try may work.
    #[error("cannot reach {place}: {cause}; check the network and the endpoint, then try again")]
    Unreachable { place: String, cause: String },

    #[error("{place} has no {file}; point the source at a Hugging Face checkpoint with safetensors weights")]
    Missing { place: String, file: String },

    #[error("{place} changed after the checkpoint was opened; try again to use the new files")]
    Changed { place: String },

    #[error("{file} is damaged: {cause}; download or push the checkpoint again")]
    Damaged { file: String, cause: String },

    #[error("{what} is not supported; {remedy}")]
    Unsupported { what: String, remedy: &'static str },

    #[error("the adapter does not fit its base: {tensor} {cause}; name the model that it was trained on as its `base`")]
    Misfit { tensor: String, cause: String },

    #[error(
        "the adapter and its base need {} but a worker has {}; raise --memory (`deviceMemory` in a GpuPool), or lower the base's `maxContext`",
        ByteSize(*needed), ByteSize(*available),
    )]
    AdapterDoesNotFit { needed: u64, available: u64 },

    /// In vLLM.
    #[error("{0}")]
    NoRoom(String),

    #[error(
        "vLLM reads its {} of files from the cache, which has {}; raise --cache-size (`cache.size` in a GpuPool)",
        ByteSize(*needed), ByteSize(*size),
    )]
    CacheTooSmall { needed: u64, size: u64 },

    #[error("its draft model cannot be used: {0}")]
    Draft(Box<Error>),

    #[error(
        "the model needs {} ({needed} bytes) but a worker has {} ({available} bytes); raise --memory (`deviceMemory` in a GpuPool){}; several GPUs take `engine: vllm`",
        ByteSize(*needed), ByteSize(*available),
        fitting_context.map_or_else(
            || ", since no context is short enough".to_owned(),
            |tokens| format!(", or set --max-context {tokens} (`maxContext` in a manifest)"),
        )
    )]
    DoesNotFit { needed: u64, available: u64, fitting_context: Option<u64> },
}

impl Error {
    /// Whether another try may work, with nothing mended.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Draft(cause) => cause.may_pass(),
            _ => matches!(self, Self::Unreachable { .. }),
        }
    }

    pub(crate) fn damaged(file: &str, cause: impl ToString) -> Self {
        Self::Damaged { file: file.to_owned(), cause: cause.to_string() }
    }

    pub(crate) fn io(path: &std::path::Path, error: &std::io::Error) -> Self {
        let remedy = match error.kind() {
            std::io::ErrorKind::StorageFull => "free some disk space",
            _ => "check the path and its permissions",
        };
        Self::Refused { place: path.display().to_string(), cause: error.to_string(), remedy }
    }
}

/// Parses a checkpoint's JSON file. Editors on Windows put a byte-order mark before it.
pub(crate) fn parse_json<'a, T: serde::Deserialize<'a>>(file: &str, bytes: &'a [u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))
        .map_err(|cause| Error::damaged(file, cause))
}
