//! Where each tensor lies, from the safetensors headers alone, and what its bytes mean.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt};
use half::{bf16, f16};
use rouse_api::rpc::File;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::checkpoint::MAX_METADATA_BYTES;
use crate::config::VLLM_REMEDY;
use crate::error::parse_json;
use crate::{Checkpoint, Error, Layout, Part};

const LENGTH_BYTES: u64 = 8;
/// Of all shards together, which have equal shares.
const MAX_HEADERS_BYTES: u64 = 256 << 20;
const PARALLEL_HEADERS: usize = 8;

pub struct TensorIndex {
    shards: Vec<Shard>,
    shard_of: HashMap<String, usize>,
}

struct Shard {
    file: File,
    data_start: u64,
    metadata: Metadata,
}

/// A tensor whose shape and type have been checked.
#[derive(Clone)]
pub struct Tensor {
    pub file: File,
    pub start: u64,
    pub row_bytes: u64,
    dtype: Dtype,
}

impl Shard {
    async fn read(checkpoint: &Checkpoint, file: File) -> Result<Self, Error> {
        let truncated = |needed: u64| {
            Error::damaged(&file.path, format!("it is truncated, with {} bytes where {needed} are needed", file.size))
        };
        if file.size < LENGTH_BYTES {
            return Err(truncated(LENGTH_BYTES));
        }
        let prefix = checkpoint.peek(&file, 0..LENGTH_BYTES).await?;
        let length = u64::from_le_bytes(prefix[..].try_into().expect("a read returns the whole range"));
        if length > MAX_METADATA_BYTES.max(file.size) {
            return Err(Error::damaged(&file.path, "it has no safetensors header (a Git LFS pointer, perhaps)"));
        }
        let limit = MAX_METADATA_BYTES.min(MAX_HEADERS_BYTES / checkpoint.shards().count() as u64);
        if length > limit {
            return Err(Error::damaged(
                &file.path,
                format!("its header has {length} bytes, past the limit of {limit}"),
            ));
        }
        let data_start = LENGTH_BYTES + length;
        if file.size < data_start {
            return Err(truncated(data_start));
        }
        let metadata: Metadata = parse_json(&file.path, &checkpoint.peek(&file, LENGTH_BYTES..data_start).await?)?;
        let end = data_start.saturating_add(metadata.data_len() as u64);
        if file.size < end {
            return Err(truncated(end));
        }
        Ok(Self { file, data_start, metadata })
    }
}

impl TensorIndex {
    /// Reads every shard's header, and checks that the shard is as long as it says.
    pub async fn read(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let reads: Vec<_> = checkpoint.shards().map(|file| Shard::read(checkpoint, file.clone())).collect();
        let shards: Vec<Shard> = futures::stream::iter(reads).buffered(PARALLEL_HEADERS).try_collect().await?;
        let names =
            |(index, shard): (usize, &Shard)| shard.metadata.offset_keys().into_iter().map(move |name| (name, index));
        Ok(Self { shard_of: shards.iter().enumerate().flat_map(names).collect(), shards })
    }

    /// In order.
    pub(crate) fn names(&self) -> BTreeSet<&str> {
        self.shard_of.keys().map(String::as_str).collect()
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.shards[*self.shard_of.get(name)?].metadata.info(name)?.shape)
    }

    /// As it is stored, but with 16 bits for 32.
    pub(crate) fn served_bytes(&self, name: &str) -> u64 {
        let info = self.shard_of.get(name).and_then(|shard| self.shards[*shard].metadata.info(name));
        info.map_or(0, |it| (it.data_offsets.1 - it.data_offsets.0) as u64 / if it.dtype == Dtype::F32 { 2 } else { 1 })
    }

    /// Each shard, and where its last tensor ends.
    pub fn files(&self) -> impl Iterator<Item = (&File, u64)> {
        self.shards.iter().map(|shard| (&shard.file, shard.data_start + shard.metadata.data_len() as u64))
    }

    /// Checks that every tensor of the layout is there, in its shape.
    pub(crate) fn check(&self, layout: &Layout) -> Result<(), Error> {
        layout.parts().try_for_each(|part| self.tensor(part).map(drop))
    }

    pub fn tensor(&self, part @ Part { name, shape: wanted }: &Part) -> Result<Tensor, Error> {
        let found = self.shard_of.get(name).map(|index| &self.shards[*index]);
        let Some((shard, TensorInfo { dtype, shape, data_offsets })) =
            found.and_then(|shard| Some((shard, shard.metadata.info(name)?)))
        else {
            return Err(Error::damaged(
                "the checkpoint",
                format!("its config calls for the tensor {name}, which it lacks"),
            ));
        };
        if shape != wanted {
            let cause = format!("{name} has the shape {shape:?}, but the config calls for {wanted:?}");
            return Err(Error::damaged(&shard.file.path, cause));
        }
        if !matches!(dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32) {
            return Err(Error::Unsupported { what: format!("the type {dtype:?} of {name}"), remedy: VLLM_REMEDY });
        }
        Ok(Tensor {
            file: shard.file.clone(),
            start: shard.data_start + data_offsets.0 as u64,
            row_bytes: (part.columns() * dtype.bitsize() / 8) as u64,
            dtype: *dtype,
        })
    }
}

impl Tensor {
    /// From stored values to little-endian BF16.
    pub fn to_bf16<'a>(&self, stored: &'a [u8]) -> Cow<'a, [u8]> {
        match self.dtype {
            Dtype::BF16 => stored.into(),
            _ => self.to_f32(stored).into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        }
    }

    pub fn to_f32(&self, stored: &[u8]) -> Vec<f32> {
        match self.dtype {
            Dtype::BF16 => stored.as_chunks().0.iter().map(|bytes| bf16::from_le_bytes(*bytes).to_f32()).collect(),
            Dtype::F16 => stored.as_chunks().0.iter().map(|bytes| f16::from_le_bytes(*bytes).to_f32()).collect(),
            _ => stored.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect(),
        }
    }
}
