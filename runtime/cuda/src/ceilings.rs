//! The most that a GPU does at each of the three things that bound a model.

use std::time::Instant;

use rouse_backend::{Bytes, Ceilings, Precision, Result};

use crate::Cuda;
use crate::blas::Product;
use crate::driver::{Lent, Pinned, Region};

const ROUNDS: u32 = 10;

/// BF16 values of either sign below 1. A GPU multiplies zeros faster, since they draw less power.
fn fill_with_noise(bytes: &mut [u8]) {
    blake3::Hasher::new().finalize_xof().fill(bytes);
    bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high = *high & 0x81 | 0x3e);
}

impl Cuda {
    /// Copies as many bytes as eight square matrices of this side have, and multiplies two of them.
    pub fn ceilings(&self, side: usize) -> Result<Ceilings> {
        let (context, matrix_bytes) = (&self.context, side * side * 2);
        let bytes = 8 * matrix_bytes;
        let (from, to) = (Region::whole(context, bytes)?, Region::whole(context, bytes)?);
        let noise = Bytes::from_owner(Pinned::new(context, bytes, fill_with_noise)?);
        let noise = Lent::of(context, &noise).expect("it has just been pinned");
        let rate = |amount: f64, queue: &dyn Fn() -> Result<()>| {
            let run = |rounds| {
                (0..rounds).try_for_each(|_| queue())?;
                context.finish_uploads().and_then(|()| context.finish_steps())
            };
            run(2)?;
            let started = Instant::now();
            run(ROUNDS).map(|()| amount * f64::from(ROUNDS) / started.elapsed().as_secs_f64())
        };
        let product = Product { rows: side, columns: side, outputs: side, precision: Precision::Half };
        let multiply = || self.blas.multiply(product, from.start(), from.start() + matrix_bytes as u64, to.start());
        Ok(Ceilings {
            upload: Some(rate(bytes as f64, &|| noise.upload(|offset, _| Ok(from.start() + offset as u64)))?),
            memory: rate(2.0 * bytes as f64, &|| context.copy(to.start(), from.start(), bytes))?,
            products: rate(2.0 * (side as f64).powi(3), &multiply)?,
        })
    }
}
