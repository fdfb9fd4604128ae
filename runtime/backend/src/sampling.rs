//! How a token is picked from a row of logits.

/// The most alternatives that a row may ask for.
pub const MAX_ALTERNATIVES: usize = 512;
/// Below this a temperature is greedy, since dividing by it would overflow.
const MIN_TEMPERATURE: f32 = 1e-5;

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
    /// A uniform number in `[0, 1)`: all the randomness that the pick uses. The tokens that are left share
    /// that range in order of id.
    pub draw: f64,
    /// If set, report log probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
}

impl SampleSpec<'_> {
    pub const GREEDY: Self = Self {
        adjustments: Vec::new(),
        mask: None,
        temperature: 0.0,
        min_p: 0.0,
        top_k: 0,
        top_p: 1.0,
        draw: 0.0,
        logprobs: None,
    };

    /// `None` if it is greedy.
    pub fn inverse_temperature(&self) -> Option<f32> {
        (self.temperature >= MIN_TEMPERATURE).then(|| self.temperature.recip())
    }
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
