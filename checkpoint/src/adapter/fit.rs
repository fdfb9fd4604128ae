//! Where an adapter's matrices go in a base, whose projections are fused.

use rouse_api::Device;

use super::{Adapter, PLAIN_REMEDY};
use crate::{Config, DecoderLayout, Error, Layout, Part};

/// Ranks are filled up with zeros to a multiple of the first, and rows to one of the second.
const RANK_STEP: usize = 8;
const PANEL_ROWS: usize = 16;
/// A GPU maps an adapter and its table in pages of 2 MiB, with a margin after them.
const CUDA_ROUNDING_BYTES: u64 = 3 << 20;

/// Of one module: `outputs += scale * up * down * input`.
pub struct Change {
    pub down: Part,
    pub up: Part,
    pub scale: f32,
    /// Of the module, among those of the fused projection.
    first_output: usize,
}

/// The changes of one fused projection.
pub struct Site {
    pub columns: usize,
    pub changes: Vec<Change>,
}

/// For each matrix of the base's layout.
pub struct Sites(pub Vec<Option<Site>>);

impl Change {
    pub fn padded_rank(&self) -> usize {
        self.down.rows().next_multiple_of(RANK_STEP)
    }

    /// The output at which the panel of its first begins, and so how many rows of zeros precede `up`.
    pub fn start_and_lead(&self) -> (usize, usize) {
        let lead = self.first_output % PANEL_ROWS;
        (self.first_output - lead, lead)
    }

    pub fn padded_outputs(&self) -> usize {
        (self.start_and_lead().1 + self.up.rows()).next_multiple_of(PANEL_ROWS)
    }
}

impl Site {
    /// Its changes' `down` matrices are stacked into one.
    pub fn ranks(&self) -> usize {
        self.changes.iter().map(Change::padded_rank).sum()
    }
}

impl Sites {
    pub fn device_bytes(&self, device: Device) -> u64 {
        let values = |site: &Site| {
            let ups = site.changes.iter().map(|it| it.padded_outputs() * it.padded_rank());
            site.ranks().next_multiple_of(PANEL_ROWS) * site.columns + ups.sum::<usize>()
        };
        let rounding = if device == Device::Cuda { CUDA_ROUNDING_BYTES } else { 0 };
        2 * self.0.iter().flatten().map(values).sum::<usize>() as u64 + rounding
    }
}

impl Adapter {
    pub fn fit(&self, base: &Config) -> Result<Sites, Error> {
        let Some(decoder) = DecoderLayout::of(base) else {
            return Err(Error::Unsupported {
                what: "an adapter of an embedding model".into(),
                remedy: "merge it into its base",
            });
        };
        let (layout, mut left) = (Layout::of(base), self.0.clone());
        let mut sites: Vec<Option<Site>> = layout.matrices.iter().map(|_| None).collect();
        for matrix in decoder.layers.iter().flat_map(|layer| layer.adaptable()).map(|it| it.matrix.0) {
            let (mut changes, mut first_output) = (Vec::new(), 0);
            for part in &layout.matrices[matrix].parts {
                if let Some((name, module)) = part.name.strip_suffix(".weight").and_then(|name| left.remove_entry(name))
                {
                    let [down, up] = module.tensors(&name);
                    let wanted = [[module.rank, part.columns()], [part.rows(), module.rank]];
                    if let Some((own, wanted)) = [&down, &up].into_iter().zip(wanted).find(|(own, it)| own.shape != it)
                    {
                        let cause = format!("has the shape {:?}, but the base calls for {wanted:?}", own.shape);
                        return Err(Error::Misfit { tensor: own.name.clone(), cause });
                    }
                    changes.push(Change { down, up, scale: module.scale, first_output });
                }
                first_output += part.rows();
            }
            sites[matrix] = (!changes.is_empty()).then(|| Site { columns: layout.matrices[matrix].columns(), changes });
        }
        let Some((name, module)) = left.pop_first() else { return Ok(Sites(sites)) };
        let ([Part { name: tensor, .. }, _], weight) = (module.tensors(&name), format!("{name}.weight"));
        Err(if name == "lm_head" || layout.parts().any(|part| part.name == weight) {
            Error::Unsupported { what: format!("the tensor {tensor} in an adapter"), remedy: PLAIN_REMEDY }
        } else {
            Error::Misfit { tensor, cause: "is for a module that the base lacks".into() }
        })
    }
}
