//! A model's decoder and that of its draft model, if it has one. Both see every token, and keep its KV under the same
//! block number. So the scheduler, the prefix cache and parking know only one KV.

use rouse_backend::{BLOCK_TOKENS, Backend, Batch, Packing, Result, SampleSpec};

use crate::decoder::{Decoder, Sizes};
use crate::load::{Image, Packed, Uploaded};

pub struct Decoders<B: Backend> {
    pub target: Decoder<B>,
    draft: Option<Decoder<B>>,
}

impl<B: Backend> Decoders<B> {
    pub fn new(backend: &B, model: &Packed, uploaded: &Uploaded<B>, sizes: &Sizes) -> Result<Self> {
        let packing = Packing { host: &model.weights, store: &uploaded.store };
        let mut all = model.configs.iter().zip(Image::all(backend, &model.configs)).map(|(config, image)| {
            Decoder::new(backend, &uploaded.addresses, config.clone(), image.weights(backend, &packing)?, sizes.clone())
        });
        Ok(Self { target: all.next().expect("there is a target")?, draft: all.next().transpose()? })
    }

    pub fn has_draft(&self) -> bool {
        self.draft.is_some()
    }

    fn each(&mut self) -> impl Iterator<Item = &mut Decoder<B>> {
        [&mut self.target].into_iter().chain(&mut self.draft)
    }

    pub fn measured_bytes(&self) -> u64 {
        self.target.measured_bytes() + self.draft.as_ref().map_or(0, Decoder::measured_bytes)
    }

    pub fn resize_kv(&mut self, backend: &B, blocks: usize) -> Result<()> {
        self.each().try_for_each(|decoder| backend.resize_kv(decoder.kv_mut(), blocks))
    }

    pub fn warm_kv(&mut self, backend: &B) -> bool {
        self.each().any(|decoder| backend.warm_kv(decoder.kv_mut()))
    }

    pub fn copy_block(&mut self, backend: &B, from: u32, to: u32) -> Result<()> {
        self.each().try_for_each(|decoder| backend.copy_block(decoder.kv_mut(), from, to))
    }

    pub fn read_block(&mut self, backend: &B, block: u32) -> Result<Vec<u8>> {
        let mut content = backend.read_block(self.target.kv_mut(), block)?;
        if let Some(draft) = &mut self.draft {
            content.extend(backend.read_block(draft.kv_mut(), block)?);
        }
        Ok(content)
    }

    pub fn write_block(&mut self, backend: &B, block: u32, content: &[u8]) -> Result<()> {
        let (own, rest) = content.split_at(self.target.config.kv_bytes_per_token() * BLOCK_TOKENS);
        self.each()
            .zip([own, rest])
            .try_for_each(|(decoder, content)| backend.write_block(decoder.kv_mut(), block, content))
    }

    /// Stores the draft model's KV of a step, whose tokens are all known.
    pub fn follow(&mut self, backend: &B, batch: &Batch) -> Result<()> {
        let Some(draft) = &mut self.draft else { return Ok(()) };
        draft.forward(backend, &batch.clone().within(draft.config.vocab_size).without_samples(), &[])
    }

    /// The draft model's picks. It draws as the target will, so the two agree far more often than by chance.
    pub fn propose(&mut self, backend: &B, batch: Batch, mut specs: Vec<SampleSpec<'_>>) -> Result<Vec<Option<u32>>> {
        let draft = self.draft.as_mut().expect("only a model with a draft model asks");
        let vocabulary = draft.config.vocab_size;
        for spec in &mut specs {
            spec.logprobs = None;
            spec.adjustments.retain(|adjustment| (adjustment.token as usize) < vocabulary);
        }
        draft.forward(backend, &batch.within(vocabulary), &[])?;
        draft.sample(backend, &specs)?;
        Ok(draft.picks(backend)?.into_iter().map(|pick| Some(pick?.token)).collect())
    }
}
