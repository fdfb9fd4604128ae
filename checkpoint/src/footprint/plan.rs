//! How many devices a model needs in vLLM, and how long a context they leave it.

use bytesize::ByteSize;
use rouse_api::Device;
use rouse_api::rpc::Allowance;

use super::{Footprint, attention};
use crate::plan::KV_FLOOR_TOKENS;
use crate::{BLOCK_TOKENS, Error, reserved_bytes};

/// Of a GPU's memory, what vLLM is told to use. The rest is for its context, its graphs and a neighbour that sleeps.
pub const GPU_SHARE: f64 = 0.9;
/// Unless a context is asked for, a model gets the GPUs that this many tokens take.
const WANTED_TOKENS: u32 = 32_768;
/// The tokens in vLLM's largest default step on a GPU, and about how many copies of each one's state it holds.
const STEP_TOKENS: f64 = 8192.0;
const STATE_COPIES: f64 = 16.0;
/// It holds a block back, and rounds a context up to whole ones, which have up to 256 tokens.
const SPARE_TOKENS: f64 = 512.0;
/// Python and PyTorch, in host memory, for each device.
const PROCESS_BYTES: u64 = 2 << 30;
/// On a GPU, what PyTorch does not count: the libraries, and the buffers between GPUs.
const LIBRARY_BYTES: u64 = 1 << 30;
/// On the CPU, vLLM takes all of its KV at once, so it gets no more than this many contexts.
const CPU_CONTEXTS: u64 = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct VllmPlan {
    pub footprint: Footprint,
    /// As the user has asked.
    pub gpus: Option<u32>,
    pub max_context: Option<u32>,
    pub max_batch: u32,
}

/// What each of a replica's devices holds.
#[derive(Clone, Copy, Debug)]
pub struct Shards {
    pub gpus: u32,
    pub weights_bytes: u64,
    pub workspace_bytes: u64,
    pub kv_bytes_per_token: u64,
    pub state_bytes_per_request: u64,
    pub floor_tokens: u64,
    /// Of the workspace, what vLLM counts as KV.
    spare_kv_bytes: u64,
    device: Device,
}

impl Shards {
    /// The least that it can be served in.
    pub fn total_bytes(&self) -> u64 {
        self.fixed_bytes().saturating_add(self.floor_tokens.saturating_mul(self.kv_bytes_per_token))
    }

    fn fixed_bytes(&self) -> u64 {
        self.weights_bytes.saturating_add(self.workspace_bytes).saturating_add(self.state_bytes_per_request)
    }

    /// Of a device of which a native worker leaves that much to its models.
    fn usable_bytes(&self, device_bytes: u64) -> u64 {
        match self.device {
            Device::Cpu => device_bytes,
            Device::Cuda => ((device_bytes + reserved_bytes(Device::Cuda)) as f64 * GPU_SHARE) as u64,
        }
    }

    /// The KV that such devices have room for.
    pub fn room_tokens(&self, device_bytes: u64) -> u64 {
        let spare = self.usable_bytes(device_bytes).saturating_sub(self.fixed_bytes());
        let room = spare / self.kv_bytes_per_token.max(1);
        room - room % BLOCK_TOKENS as u64
    }

    pub fn fits(&self, device_bytes: u64) -> bool {
        self.room_tokens(device_bytes) >= self.floor_tokens
    }
}

impl VllmPlan {
    /// The context that was asked for, as far as the checkpoint has it.
    pub fn context(&self) -> u32 {
        self.max_context.unwrap_or(u32::MAX).min(self.footprint.max_context)
    }

    pub fn shards(&self, device: Device, gpus: u32) -> Shards {
        let (shape, kept) = (&self.footprint.shape, attention::kept(&self.footprint.shape, gpus));
        // A step's activations, and the logits with the copies that sampling makes.
        let step = STEP_TOKENS * shape.hidden_size * 2.0 * STATE_COPIES;
        let logits = f64::from(self.max_batch) * shape.vocab_size * 4.0 * 4.0;
        let own = if device == Device::Cpu { PROCESS_BYTES } else { LIBRARY_BYTES };
        let in_flight = (2.0 * STEP_TOKENS).min(self.context().into());
        let spare_kv = kept.per_token * SPARE_TOKENS + kept.in_flight * (in_flight + SPARE_TOKENS);
        Shards {
            gpus,
            spare_kv_bytes: spare_kv as u64,
            weights_bytes: self.footprint.weights_bytes(gpus),
            workspace_bytes: own.saturating_add((step + logits + spare_kv) as u64),
            kv_bytes_per_token: kept.per_token.ceil() as u64,
            state_bytes_per_request: kept.per_request as u64,
            floor_tokens: KV_FLOOR_TOKENS.min(self.context().into()).next_multiple_of(BLOCK_TOKENS as u64),
            device,
        }
    }

    /// On the GPUs that the user has asked for, or else on the fewest that have room for the context that is wanted. If
    /// no node could have that many, a shorter one must do.
    pub fn choose(&self, device: Device, device_bytes: u64) -> Shards {
        if self.gpus.is_some() || device == Device::Cpu {
            return self.shards(device, self.gpus.unwrap_or(1));
        }
        let wanted = self.context().min(self.max_context.unwrap_or(WANTED_TOKENS));
        let on = |counts: &'static [u32]| {
            counts.iter().filter(|gpus| self.footprint.splits_over(**gpus)).map(move |gpus| self.shards(device, *gpus))
        };
        let all = || on(&[1, 2, 4, 8, 16, 32, 64, 128]);
        let ample = on(&Self::COUNTS).find(|it| it.fits(device_bytes) && it.room_tokens(device_bytes) >= wanted.into());
        let tight = || on(&Self::COUNTS).next_back().into_iter().chain(all()).find(|it| it.fits(device_bytes));
        ample.or_else(tight).or_else(|| all().next_back()).expect("one GPU takes any heads")
    }

    /// The numbers of GPUs that a model may be given unasked.
    pub const COUNTS: [u32; 4] = [1, 2, 4, 8];

    /// The host memory that it takes while it sleeps.
    pub fn parked_bytes(&self, Shards { gpus, weights_bytes, .. }: Shards) -> u64 {
        weights_bytes.saturating_mul(gpus.into())
    }

    /// For a worker with that many devices of that size, all of which it takes. It also gives the bytes of KV on each.
    pub fn fit(&self, id: &str, device: Device, gpus: u32, device_bytes: u64) -> Result<(Allowance, u64), Error> {
        let shards = self.choose(device, device_bytes);
        let (room, [needed, has]) =
            (shards.room_tokens(device_bytes), [shards.total_bytes(), shards.usable_bytes(device_bytes)].map(ByteSize));
        let (count, no_room) = (shards.gpus, |cause| Err(Error::NoRoom(cause)));
        if !self.footprint.splits_over(count) {
            let (heads, kv_heads) = (self.footprint.shape.num_attention_heads, self.footprint.shape.kv_heads());
            return no_room(format!(
                "its {heads} heads and {kv_heads} KV heads cannot be dealt out to {count} GPUs; change `gpus`"
            ));
        } else if !shards.fits(device_bytes) {
            return no_room(format!(
                "with `gpus: {count}`, vLLM needs about {needed} of each device but has {has}; raise `gpus` or \
                 --memory (`deviceMemory` in a GpuPool), or lower `maxContext`"
            ));
        } else if count != gpus {
            return no_room(format!(
                "it needs {count} GPUs of this size, but a worker can have {gpus}; use larger GPUs or a quantised \
                 checkpoint, or lower `maxContext`"
            ));
        }
        let (max_context, max_batch) = (room.min(self.context().into()) as u32, self.max_batch);
        let kv_tokens = room.min(CPU_CONTEXTS * KV_FLOOR_TOKENS.max(max_context.into()));
        let hash = blake3::hash(format!("{id} {max_context} {max_batch} {gpus}").as_bytes());
        let allowance = Allowance {
            version: u64::from_le_bytes(hash.as_bytes().as_chunks().0[0]),
            max_context,
            max_batch,
            device_bytes: device_bytes * u64::from(gpus),
            host_bytes: self.parked_bytes(shards),
            weights_bytes: shards.weights_bytes * u64::from(gpus),
        };
        Ok((allowance, kv_tokens * shards.kv_bytes_per_token + shards.state_bytes_per_request + shards.spare_kv_bytes))
    }
}
