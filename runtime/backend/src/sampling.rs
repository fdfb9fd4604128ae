//! How a token is picked from a row of logits.

/// The steps apply in the order of the fields. Masks come before the cuts: otherwise every token
/// that survives a cut may be one that the grammar forbids.
#[derive(Clone, Debug)]
pub struct SampleSpec<'a> {
    /// At most one for each token.
    pub adjustments: Vec<Adjustment>,
    /// Token `t` is allowed if bit `t % 32` of word `t / 32` is set.
    pub mask: Option<&'a [u32]>,
    /// 0 picks the likeliest token, and the lowest id among equals.
    pub temperature: f32,
    pub min_p: f32,
    /// 0 is no limit.
    pub top_k: usize,
    pub top_p: f32,
    /// A uniform number in `[0, 1)`: all the randomness that the pick uses.
    pub draw: f64,
    /// If set, report log probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
}

/// Changes one logit: a positive one is divided by `penalty` and a negative one multiplied, and then
/// `bias` is added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: u32,
    pub penalty: f32,
    pub bias: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// Of the model's own distribution, before any adjustment, mask or temperature.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens, best first.
    pub top: Vec<(u32, f32)>,
}
