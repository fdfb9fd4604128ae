//! One loaded model on the engine's thread: a decoder and the scheduler that feeds it.

use rouse_api::rpc::Usage;
use rouse_backend::{BLOCK_TOKENS, Backend};
use rouse_checkpoint::MemoryPlan;
use tonic::Status;

use crate::decoder::Decoder;
use crate::scheduler::Scheduler;

pub struct Replica<B: Backend> {
    pub decoder: Decoder<B>,
    pub scheduler: Scheduler,
    pub plan: MemoryPlan,
    pub end_tokens: Vec<u32>,
    /// A mask of zeros.
    pub nothing_allowed: Vec<u32>,
}

impl<B: Backend> Replica<B> {
    pub fn step(&mut self, backend: &B) {
        let batch = self.scheduler.plan(backend.budget());
        if batch.tokens().is_empty() {
            return;
        }
        let samples = self.decoder.forward(backend, &batch).and_then(|()| {
            // On a device that queues its work, masks are filled while it computes.
            let specs: Vec<_> =
                self.scheduler.sampling().map(|sequence| sequence.sample_spec(&self.nothing_allowed)).collect();
            self.decoder.sample(backend, &specs)
        });
        match samples {
            Ok(samples) => self.scheduler.complete(samples, &self.end_tokens),
            Err(error) => self.scheduler.fail_running(&Status::internal(format!("the device failed: {error}"))),
        }
    }

    pub fn usage(&self) -> Usage {
        let tokens = |blocks: usize| (blocks * BLOCK_TOKENS) as u64;
        let kv = self.scheduler.kv();
        let kv_bytes = tokens(kv.touched_blocks()) * self.plan.kv_bytes_per_token;
        Usage {
            memory_bytes: self.plan.weights_bytes + self.plan.workspace_bytes + kv_bytes,
            kv_tokens_in_use: tokens(kv.held_blocks()),
            preemptions: self.scheduler.preemptions(),
        }
    }
}
