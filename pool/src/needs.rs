//! What a model needs of a worker, in either engine.

use rouse_api::rpc::Allowance;
use rouse_checkpoint::{Error, Plans, Recipe, Source, VllmPlan};

use crate::Group;

#[derive(Clone, Debug)]
pub enum Needs {
    Native(Plans),
    Vllm(VllmPlan),
}

impl Needs {
    /// Of all the devices that it would take there.
    pub fn bytes(&self, group: &Group) -> u64 {
        match self {
            Self::Native(plans) => plans.on(group.device).total_bytes(),
            Self::Vllm(plan) => {
                let shards = plan.choose(group.device, group.bytes_per_device());
                shards.total_bytes().saturating_mul(shards.gpus.into())
            }
        }
    }

    pub fn context(&self, group: &Group) -> u32 {
        match self {
            Self::Native(plans) => plans.on(group.device).context(),
            Self::Vllm(plan) => plan.context(),
        }
    }

    pub fn is_vllm(&self) -> bool {
        matches!(self, Self::Vllm(_))
    }

    pub fn is_too_large(&self, group: &Group) -> bool {
        match self {
            Self::Native(_) => self.bytes(group) > group.fleet.device_bytes,
            Self::Vllm(_) => !self.fits(group),
        }
    }

    /// Of a pool's groups for vLLM, a model fits only the one with just the GPUs that it needs.
    pub fn fits(&self, group: &Group) -> bool {
        match (self, group.vllm_gpus) {
            (Self::Native(plans), None) => plans.on(group.device).check().is_ok() && !self.is_too_large(group),
            (Self::Vllm(plan), Some(gpus)) => plan.fit("", group.device, gpus, group.bytes_per_device()).is_ok(),
            _ => false,
        }
    }

    /// It completes the recipe with what depends on the group.
    pub fn grant(&self, group: &Group, recipe: &mut Recipe) -> Result<Allowance, Error> {
        let id = recipe.id();
        match (self, group.vllm_gpus, &mut recipe.vllm) {
            (Self::Native(plans), None, _) => plans.on(group.device).fit(&id, group.fleet.device_bytes),
            (Self::Vllm(plan), Some(gpus), Some(order)) => {
                let id = serde_json::json!([id, order.arguments, order.environment]).to_string();
                let allowance;
                (allowance, order.kv_bytes) = plan.fit(&id, group.device, gpus, group.bytes_per_device())?;
                let (files, is_folder) =
                    (&recipe.revision.files, matches!(recipe.revision.source.parse(), Ok(Source::Folder(_))));
                match files.iter().map(|file| file.size).sum::<u64>() {
                    needed if needed > group.cache_bytes && !is_folder => {
                        Err(Error::CacheTooSmall { needed, size: group.cache_bytes })
                    }
                    _ => Ok(allowance),
                }
            }
            _ => Err(Error::NoRoom("no pool has workers for its `engine`".into())),
        }
    }
}
