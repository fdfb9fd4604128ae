//! The tensors of a layer's experts. However they are stored, they are loaded as two matrices, expert after expert.

use super::decoder::MlpLayout;
use super::{Layout, Projection};
use crate::Config;
use crate::experts::{Experts, Storage};

impl Layout {
    pub(super) fn experts(&mut self, layer: &str, config: &Config, experts: &Experts) -> MlpLayout {
        let (&Experts { count, intermediate, .. }, hidden) = (experts, config.hidden);
        match experts.storage {
            Storage::Stacked => {
                let prefix = &format!("{layer}block_sparse_moe.");
                MlpLayout {
                    router: Some(self.projection(prefix, &[("router.layer", count)], hidden, false)),
                    gate_up: self.stacked(prefix, "input_linear", [count, 2 * intermediate, hidden]),
                    down: self.stacked(prefix, "output_linear", [count, hidden, intermediate]),
                }
            }
            Storage::Blocks => self.gpt_oss_experts(layer, [count, intermediate, hidden]),
            Storage::Apart => {
                let prefix = &format!("{layer}mlp.");
                MlpLayout {
                    router: Some(self.projection(prefix, &[("gate", count)], hidden, false)),
                    gate_up: self.apart(config, prefix, &["gate_proj", "up_proj"], [count, intermediate, hidden]),
                    down: self.apart(config, prefix, &["down_proj"], [count, hidden, intermediate]),
                }
            }
        }
    }

    fn stacked(&mut self, prefix: &str, module: &str, [count, rows, columns]: [usize; 3]) -> Projection {
        let projection = self.projection(prefix, &[(module, count * rows)], columns, false);
        self.matrices[projection.matrix.0].parts[0].shape = vec![count, rows, columns];
        projection
    }

    fn apart(
        &mut self,
        config: &Config,
        prefix: &str,
        modules: &[&str],
        [count, rows, columns]: [usize; 3],
    ) -> Projection {
        let names =
            (0..count).flat_map(|expert| modules.iter().map(move |module| format!("experts.{expert}.{module}")));
        let names: Vec<String> = names.collect();
        let parts: Vec<_> = names.iter().map(|name| (name.as_str(), rows)).collect();
        self.inner_projection(config, prefix, &parts, columns, false)
    }
}
