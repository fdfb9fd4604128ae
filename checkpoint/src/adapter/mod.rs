//! A LoRA adapter as PEFT saves it: for some of a base's projections, two thin matrices whose product is added to them.

mod fit;
mod settings;

use std::collections::BTreeMap;

use rouse_api::rpc::Revision;
use serde::{Deserialize, Serialize};

use crate::{Checkpoint, Error, Part, TensorIndex};
pub use fit::{Change, Site, Sites};
use rouse_api::Format;
use settings::Scales;

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const MAX_RANK: usize = 256;

/// Two for each projection of the deepest model.
const MAX_TENSORS: usize = 2 * 7 * 1024;
const MAX_NAME_BYTES: usize = 200;
const PREFIX: &str = "base_model.model.";
const ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const PLAIN_REMEDY: &str = "train a plain LoRA of the attention and MLP projections, or merge this one into its base";

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Module {
    rank: usize,
    inputs: usize,
    outputs: usize,
    scale: f32,
}

/// By the names of the base's modules. The cache keeps it as JSON, so a change needs a new version of that format.
#[derive(Debug, Deserialize, Serialize)]
pub struct Adapter(BTreeMap<String, Module>);

impl Module {
    fn tensors(&self, name: &str) -> [Part; 2] {
        let part = |ending, shape: [usize; 2]| Part {
            name: format!("{PREFIX}{name}{ending}"),
            shape: shape.into(),
            format: Some(Format::Bf16),
        };
        [part(ENDINGS[0], [self.rank, self.inputs]), part(ENDINGS[1], [self.outputs, self.rank])]
    }
}

impl Adapter {
    /// From its config and its tensors' header.
    pub async fn read(checkpoint: &Checkpoint) -> Result<(Self, TensorIndex), Error> {
        let (json, index) = tokio::try_join!(checkpoint.read_whole(ADAPTER_CONFIG), TensorIndex::read(checkpoint))?;
        let parse = move || Ok((Self::parse(&json, &index)?, index));
        tokio::task::spawn_blocking(parse).await.expect("parsing does not panic")
    }

    fn parse(json: &[u8], index: &TensorIndex) -> Result<Self, Error> {
        let (scales, names, mut modules) = (Scales::parse(json)?, index.names(), BTreeMap::new());
        if !(1..=MAX_TENSORS).contains(&names.len()) {
            return Err(Error::damaged(ADAPTER_WEIGHTS, format!("it has {} tensors", names.len())));
        }
        for tensor in names {
            let rest = tensor.strip_prefix(PREFIX).filter(|_| tensor.len() <= MAX_NAME_BYTES);
            let Some(name) = ENDINGS.iter().find_map(|ending| rest?.strip_suffix(ending)) else {
                let what = format!("the tensor {tensor:.MAX_NAME_BYTES$} in an adapter");
                return Err(Error::Unsupported { what, remedy: PLAIN_REMEDY });
            };
            let [Some(&[rank @ (1..), inputs @ (1..)]), Some(&[outputs, _])] =
                ENDINGS.map(|ending| index.shape(&format!("{PREFIX}{name}{ending}")))
            else {
                return Err(Error::damaged(ADAPTER_WEIGHTS, format!("{tensor} is not one of a pair of matrices")));
            };
            if rank > MAX_RANK {
                let what = format!("the rank {rank} of {tensor}, which is above {MAX_RANK},");
                return Err(Error::Unsupported { what, remedy: "merge the adapter into its base" });
            }
            let module = Module { rank, inputs, outputs, scale: scales.of(name, rank) };
            module.tensors(name).iter().try_for_each(|part| index.tensor(part).map(drop))?;
            modules.insert(name.to_owned(), module);
        }
        Ok(Self(modules))
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it is plain data")
    }

    pub fn from_json(json: &[u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    /// Names its packed weights in the cache. Their order follows the base's.
    pub fn cache_id(own: &Revision, base: &Revision) -> String {
        format!("{}-on-{}", own.id, base.id)
    }
}
