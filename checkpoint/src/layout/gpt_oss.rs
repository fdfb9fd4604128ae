//! The experts of gpt-oss. They stay in MXFP4, and their gate and up rows alternate.

use rouse_api::Format;

use super::decoder::MlpLayout;
use super::{Layout, MatrixId, Part, Projection, Weight};

impl Layout {
    pub(super) fn gpt_oss_experts(&mut self, layer: &str, [count, intermediate, hidden]: [usize; 3]) -> MlpLayout {
        let prefix = &format!("{layer}mlp.");
        let router = Some(self.projection(prefix, &[("router", count)], hidden, true));
        let mut blocks = |module: &str, rows, columns| {
            let part =
                |kind, shape, format| vec![Part { name: format!("{prefix}experts.{module}_{kind}"), shape, format }];
            self.matrices.push(Weight { parts: part("blocks", vec![count, rows, columns], Some(Format::Mxfp4)) });
            let bias = Some(self.fused_vector(part("bias", vec![count, rows], None)));
            Projection { matrix: MatrixId(self.matrices.len() - 1), bias }
        };
        MlpLayout {
            router,
            gate_up: blocks("gate_up_proj", 2 * intermediate, hidden),
            down: blocks("down_proj", hidden, intermediate),
        }
    }
}
