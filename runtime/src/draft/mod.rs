//! Guesses at a sequence's next tokens, which a step then verifies beside the token that it would compute anyway.
//!
//! A guess comes from the sequence's own text, from its tenant's recent outputs, from what its grammar leaves, or from a
//! draft model. It can change only how many steps a reply takes: every token is still picked from the model's own logits.

mod lookup;
mod pace;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

use crate::load::Notes;
use crate::meter::Ratio;
use lookup::{Found, MAX_MATCH, Support};
pub use pace::Pace;

pub const MAX_DRAFT: usize = 16;
/// Of a sequence's own text and of a tenant's outputs, the last tokens that are searched.
const OWN_TOKENS: usize = 8192;
const HISTORY_TOKENS: usize = 4096;
const MAX_TENANTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A mask that allows no more tokens than this is inside a name, a key or a marker.
const NARROW: u32 = 128;
/// The outcomes that a first estimate of a chance counts for.
const PRIOR_WEIGHT: f32 = 3.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Own,
    History,
    Grammar,
    Model,
}

/// Proposals of one kind are taken to be equally likely.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Kind {
    source: Source,
    /// The match's length, in powers of two.
    doublings: u32,
    support: Support,
    is_narrow: bool,
    /// Whether another source proposes the same.
    is_seconded: bool,
}

impl Kind {
    /// What a draft model's proposal is like, before it is known.
    const OF_MODEL: Self =
        Self { source: Source::Model, doublings: 2, support: Support::Alone, is_narrow: false, is_seconded: false };

    fn prior(self) -> f32 {
        let miss = [0.85, 0.65, 0.4, 0.2][self.doublings as usize];
        1.0 - miss * if self.is_narrow { 0.5 } else { 1.0 } * if self.is_seconded { 0.5 } else { 1.0 }
    }
}

pub struct Guess {
    pub token: u32,
    pub chance: f32,
    proposals: [Option<(u32, Kind)>; 4],
}

/// What has been learnt from one tenant, and is used for no other.
#[derive(Default)]
struct Tenant {
    history: Vec<u32>,
    hits: HashMap<Kind, Ratio>,
    model_hits: Ratio,
}

/// One model's. It outlasts parking.
pub struct Drafter {
    notes: Arc<Notes>,
    tenants: LruCache<String, Tenant>,
    pub pace: Pace,
}

fn last(tokens: &[u32], count: usize) -> &[u32] {
    &tokens[tokens.len().saturating_sub(count)..]
}

fn allowed(mask: &[u32]) -> impl Iterator<Item = u32> {
    let words = (0..).step_by(32).zip(mask).filter(|(_, word)| **word != 0);
    words.flat_map(|(first, word)| (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit))
}

impl Drafter {
    pub fn new(notes: Arc<Notes>) -> Self {
        Self { notes, tenants: LruCache::new(MAX_TENANTS), pace: Pace::default() }
    }

    /// The token that comes after `tokens` and `draft`, where `mask` holds.
    pub fn guess(
        &self,
        tenant: &str,
        [tokens, draft]: [&[u32]; 2],
        mask: Option<&[u32]>,
        proposed: Option<u32>,
    ) -> Option<Guess> {
        let known = self.tenants.peek(tenant);
        let tail = [last(tokens, MAX_MATCH), draft].concat();
        let is_allowed = |token: u32| mask.is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1);
        let narrow = mask.filter(|mask| allowed(mask).nth(NARROW as usize).is_none());
        let is_narrow = narrow.is_some();
        // Fixed text is most often written in the longest tokens that fit it.
        let longest = narrow.and_then(|mask| allowed(mask).max_by_key(|it| self.notes.token_lengths.get(*it as usize)));
        let found = [
            // Keys most often come in the order in which the prompt lists them.
            (Source::Own, lookup::find(last(tokens, OWN_TOKENS), &tail, is_allowed, is_narrow)),
            (Source::History, known.and_then(|it| lookup::find(&it.history, &tail, is_allowed, false))),
            (Source::Grammar, longest.map(|token| Found { token, length: 1, support: Support::Alone })),
            (
                Source::Model,
                proposed.map(|token| Found { token, length: 1 << Kind::OF_MODEL.doublings, support: Support::Alone }),
            ),
        ];
        let proposals = found.map(|(source, own)| {
            let Found { token, length, support } = own?;
            let is_seconded =
                found.iter().any(|(other, it)| *other != source && it.is_some_and(|it| it.token == token));
            Some((token, Kind { source, doublings: length.ilog2(), support, is_narrow, is_seconded }))
        });
        let hits = |kind: &Kind| known.and_then(|it| it.hits.get(kind)).copied().unwrap_or_default();
        let chances =
            proposals.iter().flatten().map(|(token, kind)| (*token, hits(kind).beside(kind.prior(), PRIOR_WEIGHT)));
        let (token, chance) = chances.max_by(|one, other| one.1.total_cmp(&other.1))?;
        // Nothing follows an end, so it needs no row.
        Some(Guess { token, chance: if self.notes.end_tokens.contains(&token) { 0.0 } else { chance }, proposals })
    }

    /// That the draft model will be right, whatever others propose.
    pub fn model_chance(&self, tenant: &str) -> f32 {
        let hits = self.tenants.peek(tenant).map(|it| it.model_hits).unwrap_or_default();
        hits.beside(Kind::OF_MODEL.prior(), PRIOR_WEIGHT)
    }

    pub fn learn(&mut self, tenant: &str, guess: &Guess, picked: u32) {
        let Tenant { hits, model_hits, .. } = self.tenants.get_or_insert_mut_ref(tenant, Tenant::default);
        for (token, kind) in guess.proposals.into_iter().flatten() {
            hits.entry(kind).or_default().add(f32::from(token == picked), 1.0);
            if kind.source == Source::Model {
                model_hits.add(f32::from(token == picked), 1.0);
            }
        }
    }

    /// `tokens` are a finished sequence's. The end of its prompt is kept too, as what its output follows.
    pub fn remember(&mut self, tenant: &str, tokens: &[u32], prompt_length: usize) {
        let history = &mut self.tenants.get_or_insert_mut_ref(tenant, Tenant::default).history;
        history.extend(last(&tokens[prompt_length.saturating_sub(MAX_MATCH)..], HISTORY_TOKENS));
        history.drain(..history.len().saturating_sub(HISTORY_TOKENS));
    }
}
