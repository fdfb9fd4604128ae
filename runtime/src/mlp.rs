//! The second half of a decoder's layer: one gated MLP, or a mixture of them.

use rouse_backend::{Allocation, Backend, ExpertInput, Mixture, Precision, Result};
use rouse_checkpoint::{Config, Experts, MlpLayout, Projection};

use crate::weights::Adapted;

/// What lies between an MLP's two projections.
struct Inner<B: Backend> {
    gate_up: B::Buffer,
    gated: B::Buffer,
}

impl<B: Backend> Inner<B> {
    fn new(backend: &B, addresses: &B::Addresses, rows: usize, width: usize) -> Result<Self> {
        let buffer = |width| backend.buffer(addresses, [rows, width], Precision::Half);
        Ok(Self { gate_up: buffer(2 * width)?, gated: buffer(width)? })
    }

    fn measured_bytes(&self) -> u64 {
        self.gate_up.measured_bytes() + self.gated.measured_bytes()
    }
}

struct Mixed<B: Backend> {
    limit: Option<f32>,
    scores: B::Buffer,
    routes: B::Routes,
    /// These two have a row for each token and expert that it meets.
    inner: Inner<B>,
    outputs: B::Buffer,
}

/// Room for each kind that some layer has.
pub struct Mlps<B: Backend> {
    dense: Option<Inner<B>>,
    mixed: Option<Mixed<B>>,
}

impl<B: Backend> Mlps<B> {
    pub fn new(backend: &B, addresses: &B::Addresses, config: &Config, rows: usize) -> Result<Self> {
        let mixed = |&Experts { count, active, intermediate, normalises, limit, .. }: &Experts| {
            Ok(Mixed {
                limit,
                scores: backend.buffer(addresses, [rows, count], Precision::Full)?,
                routes: backend.routes(addresses, Mixture { experts: count, active, normalises }, rows)?,
                inner: Inner::new(backend, addresses, rows * active, intermediate)?,
                outputs: backend.buffer(addresses, [rows * active, config.hidden], Precision::Half)?,
            })
        };
        Ok(Self {
            dense: config.dense_width().map(|width| Inner::new(backend, addresses, rows, width)).transpose()?,
            mixed: config.experts.as_ref().map(mixed).transpose()?,
        })
    }

    pub fn measured_bytes(&self) -> u64 {
        let mixed = |Mixed { scores, routes, inner, outputs, .. }: &Mixed<B>| {
            scores.measured_bytes() + routes.measured_bytes() + inner.measured_bytes() + outputs.measured_bytes()
        };
        self.dense.as_ref().map_or(0, Inner::measured_bytes) + self.mixed.as_ref().map_or(0, mixed)
    }

    pub fn run(
        &mut self,
        backend: &B,
        step: &mut B::Step,
        adapted @ &Adapted { weights, .. }: &Adapted<'_, B>,
        layout: &MlpLayout,
        input: &B::Buffer,
        out: &mut B::Buffer,
    ) -> Result<()> {
        let Some(router) = layout.router else {
            let Inner { gate_up, gated } = self.dense.as_mut().expect("the layout is of the same config");
            if layout.gate_up.bias.is_some() || adapted.has_adapter() {
                adapted.project(backend, step, input, layout.gate_up, gate_up)?;
                backend.gate(gate_up, gated)?;
            } else {
                backend.project_gated(step, input, &weights[layout.gate_up.matrix], gate_up, gated)?;
            }
            return adapted.project(backend, step, gated, layout.down, out);
        };
        let Mixed { limit, scores, routes, inner: Inner { gate_up, gated }, outputs } =
            self.mixed.as_mut().expect("the layout is of the same config");
        weights.project(backend, step, input, router, scores)?;
        backend.route(scores, routes)?;
        let mut project = |input: ExpertInput<'_, B>, Projection { matrix, bias }, out: &mut B::Buffer| {
            backend.project_experts(step, routes, input, &weights[matrix], bias.map(|id| &weights[id]), out)
        };
        project(ExpertInput::Tokens(input), layout.gate_up, gate_up)?;
        match *limit {
            Some(limit) => backend.gate_limited(gate_up, limit, gated)?,
            None => backend.gate(gate_up, gated)?,
        }
        project(ExpertInput::Grouped(gated), layout.down, outputs)?;
        backend.mix(routes, outputs, out)
    }
}
