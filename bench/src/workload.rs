//! What is sent. A seed fixes an order of distinct requests, so two servers can be given the same
//! ones, and a later run others.

use std::num::NonZeroUsize;
use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::agent::Conversation;
use crate::score::Expected;
use crate::{Category, Error};

pub enum Workload {
    /// Chat requests with tools, from the Berkeley Function Calling Leaderboard. Each conversation has `turns` of them.
    Bfcl { categories: Vec<Category>, tool_choice: String, turns: NonZeroUsize },
    /// Completions of random token ids, whose length is exact under any tokenizer.
    Random { input_tokens: usize, token_ids: Range<u32> },
}

impl Workload {
    pub(crate) fn path(&self) -> &'static str {
        match self {
            Self::Bfcl { .. } => "chat/completions",
            Self::Random { .. } => "completions",
        }
    }

    /// Each with its right answer, if it has one.
    pub(crate) fn conversations(
        &self,
        wanted: Range<usize>,
        seed: u64,
    ) -> Result<Vec<(Conversation, Option<Expected>)>, Error> {
        let bodies = self.bodies(wanted, seed)?.into_iter();
        Ok(match self {
            Self::Bfcl { turns, .. } if turns.get() > 1 => {
                let bodies: Vec<Value> = bodies.map(|(body, _)| body).collect();
                bodies.chunks(turns.get()).map(|bodies| (Conversation::joining(bodies), None)).collect()
            }
            _ => bodies.map(|(body, expected)| (Conversation::single(body), expected)).collect(),
        })
    }

    fn bodies(&self, wanted: Range<usize>, seed: u64) -> Result<Vec<(Value, Option<Expected>)>, Error> {
        let mut rng = StdRng::seed_from_u64(seed);
        match self {
            Self::Bfcl { categories, tool_choice, .. } => {
                let mut cases: Vec<_> = categories.iter().flat_map(|category| category.cases(tool_choice)).collect();
                cases.shuffle(&mut rng);
                let cases = cases.get(wanted).ok_or(Error::TooFewCases(cases.len()))?;
                Ok(cases.iter().cloned().map(|(body, expected)| (body, Some(expected))).collect())
            }
            Self::Random { input_tokens, token_ids } => {
                let mut prompt = || (0..*input_tokens).map(|_| rng.random_range(token_ids.clone())).collect::<Value>();
                Ok((0..wanted.end)
                    .map(|_| (json!({"prompt": prompt(), "ignore_eos": true}), None))
                    .skip(wanted.start)
                    .collect())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bfcl_tool_becomes_a_valid_json_schema_and_every_case_has_its_answer() {
        let workload = Workload::Bfcl {
            categories: crate::bfcl::CATEGORIES.into(),
            tool_choice: "auto".into(),
            turns: NonZeroUsize::MIN,
        };
        let bodies = workload.bodies(0..1498, 1).unwrap();
        for tool in bodies.iter().flat_map(|(body, _)| body["tools"].as_array().unwrap()) {
            assert!(jsonschema::meta::is_valid(&tool["function"]["parameters"]), "{tool}");
        }
        for expected in bodies.iter().map(|(_, expected)| expected.as_ref().unwrap()) {
            assert_eq!(expected.calls.is_empty(), expected.category == "irrelevance", "{}", expected.id);
        }
        assert_eq!(workload.bodies(5..9, 1).unwrap(), bodies[5..9]);
        assert!(matches!(workload.bodies(0..1499, 1), Err(Error::TooFewCases(1498))));
    }
}
