//! Where each tensor lies, from the safetensors headers alone.

mod values;

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt};
use rouse_api::Format;
use rouse_api::rpc::File;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::checkpoint::MAX_METADATA_BYTES;
use crate::config::VLLM_REMEDY;
use crate::error::parse_json;
use crate::{Checkpoint, Error, Layout, Part};
use values::Scaling;
pub use values::{Scales, Tensor};

const LENGTH_BYTES: u64 = 8;
/// Of all shards together, which have equal shares.
const MAX_HEADERS_BYTES: u64 = 256 << 20;
const PARALLEL_HEADERS: usize = 8;
const FLOATS: [Dtype; 3] = [Dtype::BF16, Dtype::F16, Dtype::F32];

pub struct TensorIndex {
    shards: Vec<Shard>,
    shard_of: HashMap<String, usize>,
}

struct Shard {
    file: File,
    data_start: u64,
    metadata: Metadata,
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

    /// In any shape.
    fn find(&self, name: &str) -> Result<(Tensor, &[usize]), Error> {
        let found = self.shard_of.get(name).map(|index| &self.shards[*index]);
        let lacks =
            || Error::damaged("the checkpoint", format!("its config calls for the tensor {name}, which it lacks"));
        let (shard, TensorInfo { dtype, shape, data_offsets }) =
            found.and_then(|shard| Some((shard, shard.metadata.info(name)?))).ok_or_else(lacks)?;
        let start = shard.data_start + data_offsets.0 as u64;
        Ok((Tensor { file: shard.file.clone(), start, row_bytes: 0, dtype: *dtype, scaling: None }, shape))
    }

    /// In one of the `shapes`, whose index it gives, and of one of the `types`. A row has that many `elements`.
    fn checked(
        &self,
        name: &str,
        shapes: &[Vec<usize>],
        types: &[Dtype],
        elements: impl Fn(usize) -> usize,
    ) -> Result<(Tensor, usize), Error> {
        let (tensor, shape) = self.find(name)?;
        if !types.contains(&tensor.dtype) {
            return Err(Error::Unsupported {
                what: format!("the type {:?} of {name}", tensor.dtype),
                remedy: VLLM_REMEDY,
            });
        }
        let cause = || format!("{name} has the shape {shape:?}, but the config calls for {:?}", shapes[0]);
        let index =
            shapes.iter().position(|it| it == shape).ok_or_else(|| Error::damaged(&tensor.file.path, cause()))?;
        Ok((Tensor { row_bytes: (elements(index) * tensor.dtype.bitsize() / 8) as u64, ..tensor }, index))
    }

    pub fn tensor(&self, part @ Part { name, shape, format }: &Part) -> Result<Tensor, Error> {
        let (rows, columns, format) = (part.rows(), part.columns(), format.unwrap_or(Format::Bf16));
        let (group, groups) = (format.group(), columns.div_ceil(format.group()));
        let plain = |types| self.checked(name, std::slice::from_ref(shape), types, |_| columns).map(|it| it.0);
        let (tensor, scales, shared_rows) = match format {
            Format::Bf16 | Format::Int16 | Format::SplitInt16 | Format::Int8 => return plain(&FLOATS),
            Format::Fp8 => {
                let (tensor, inverse) = (plain(&[Dtype::F8_E4M3])?, format!("{name}_scale_inv"));
                // The two names mean the same. There is one for each block, for each row, or for all.
                let name = if self.shard_of.contains_key(&inverse) { inverse } else { format!("{name}_scale") };
                let shapes = [vec![rows.div_ceil(group), groups], vec![rows, 1], vec![rows], vec![1], vec![]];
                let (scales, kind) =
                    self.checked(&name, &shapes, &FLOATS, |kind| if kind == 0 { groups } else { 1 })?;
                (tensor, scales, [group, 1, 1, rows, rows][kind])
            }
            Format::Mxfp4 => {
                let shaped = |last: &[usize]| [[&shape[..shape.len() - 1], last].concat()];
                let (tensor, _) = self.checked(name, &shaped(&[groups, group / 2]), &[Dtype::U8], |_| columns / 2)?;
                let name = format!("{}scales", name.trim_end_matches("blocks"));
                (tensor, self.checked(&name, &shaped(&[groups]), &[Dtype::U8], |_| groups)?.0, 1)
            }
        };
        Ok(Tensor { scaling: Some(Box::new(Scaling { scales, shared_rows, groups })), ..tensor })
    }
}
