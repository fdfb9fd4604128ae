//! Guesses at a sequence's next tokens, which a step then verifies beside the token that it would compute anyway.
//!
//! A guess comes from the sequence's own text, from its tenant's recent outputs, from what its grammar leaves, or from a
//! draft model. It can change only how many steps a reply takes: every token is still picked from the model's own logits.

mod habits;
mod kind;
mod lookup;
mod pace;

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

use crate::load::Notes;
use crate::meter::Ratio;
use habits::{Habits, Place};
use kind::{Class, Hits, Kind, Source};
use lookup::{Found, MAX_MATCH, Support};
pub use pace::Pace;

pub const MAX_DRAFT: usize = 16;
/// Of a sequence's own text and of a tenant's outputs, the last tokens that are searched.
const OWN_TOKENS: usize = 8192;
const HISTORY_TOKENS: usize = 4096;
const MAX_TENANTS: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// A mask that allows no more tokens than this is inside a name, a key or a marker.
const NARROW: u32 = 128;
/// Of a prompt's last turn, and of the output, the last tokens that are searched for numbers.
const NUMBER_TOKENS: usize = 256;
/// The first estimate of a draft model's chance, and the outcomes that it counts for.
const MODEL_PRIOR: (f32, f32) = (0.6, 3.0);

/// A sequence so far.
pub struct Text<'a> {
    pub tenant: &'a str,
    pub tokens: &'a [u32],
    pub prompt_length: usize,
    pub draft: &'a [u32],
}

pub struct Guess {
    pub token: u32,
    pub chance: f32,
    proposals: Vec<(u32, Kind)>,
    place: Option<Place>,
}

/// What has been learnt from one tenant, and is used for no other.
#[derive(Default)]
struct Tenant {
    history: Vec<u32>,
    habits: Habits,
    hits: Hits,
    model_hits: Ratio,
}

/// One model's. It outlasts parking.
pub struct Drafter {
    notes: Arc<Notes>,
    classes: Vec<Class>,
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
        let mut rest = &notes.token_bytes[..];
        let texts = notes.token_lengths.iter().map(|length| rest.split_off(..*length as usize).unwrap_or_default());
        Self {
            classes: texts.map(Class::of).collect(),
            notes,
            tenants: LruCache::new(MAX_TENANTS),
            pace: Pace::default(),
        }
    }

    fn class(&self, token: u32) -> Class {
        self.classes.get(token as usize).copied().unwrap_or(Class::Other)
    }

    fn unused_number(&self, text: &Text<'_>) -> Option<Found> {
        let (prompt, output) = text.tokens.split_at(text.prompt_length);
        // After the last end comes only the start of the reply.
        let question = last(prompt, NUMBER_TOKENS).rsplit(|token| self.notes.end_tokens.contains(token)).nth(1)?;
        let output = [last(output, NUMBER_TOKENS), text.draft].concat();
        lookup::unused_number(question, &output, |token| self.class(token) == Class::Digits)
    }

    /// The token that comes after the draft, where `mask` holds. A draft model may have `proposed` one.
    pub fn guess(&self, text: &Text<'_>, mask: Option<&[u32]>, proposed: Option<u32>) -> Option<Guess> {
        let (new, tail) = (Tenant::default(), [last(text.tokens, MAX_MATCH), text.draft].concat());
        let (known, before) = (self.tenants.peek(text.tenant).unwrap_or(&new), self.class(*tail.last()?));
        let is_allowed = |token: u32| mask.is_none_or(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 1);
        let narrow = mask.filter(|mask| allowed(mask).nth(NARROW as usize).is_none());
        let (is_narrow, place) = (narrow.is_some(), mask.map(|mask| Place::of(mask, before)));
        let alone = |length| move |token| Found { token, length, support: Support::Alone };
        // Fixed text is most often written in the longest tokens that fit it.
        let longest = narrow.and_then(|mask| allowed(mask).max_by_key(|it| self.notes.token_lengths.get(*it as usize)));
        let found = [
            // Keys most often come in the order in which the prompt lists them.
            (Source::Own, lookup::find(last(text.tokens, OWN_TOKENS), &tail, is_allowed, is_narrow)),
            (Source::History, lookup::find(&known.history, &tail, is_allowed, false)),
            (Source::Grammar, longest.map(alone(1))),
            (Source::Habit, place.and_then(|place| known.habits.find(&place))),
            (Source::Number, mask.filter(|_| before != Class::Digits).and_then(|_| self.unused_number(text))),
            (Source::Model, proposed.map(alone(MAX_MATCH / 2))),
        ];
        let proposal = |&(source, own): &(Source, Option<Found>)| {
            let Found { token, length, support } = own.filter(|it| is_allowed(it.token))?;
            let is_seconded =
                found.iter().any(|(other, it)| *other != source && it.is_some_and(|it| it.token == token));
            let classes = Some([before, self.class(token)]);
            Some((token, Kind { source, doublings: length.ilog2(), support, is_narrow, is_seconded, classes }))
        };
        let proposals: Vec<_> = found.iter().filter_map(proposal).collect();
        let chances = proposals.iter().map(|(token, kind)| (*token, known.hits.chance(*kind)));
        // Without a proposal there is still a habit to learn. Nothing follows an end, so that needs no row.
        let (token, chance) = chances.max_by(|one, other| one.1.total_cmp(&other.1)).unwrap_or_default();
        Some(Guess {
            token,
            chance: if self.notes.end_tokens.contains(&token) { 0.0 } else { chance },
            proposals,
            place,
        })
    }

    /// That the draft model will be right, whatever others propose.
    pub fn model_chance(&self, tenant: &str) -> f32 {
        self.tenants.peek(tenant).map(|it| it.model_hits).unwrap_or_default().beside(MODEL_PRIOR.0, MODEL_PRIOR.1)
    }

    pub fn learn(&mut self, tenant: &str, guess: &Guess, picked: u32) {
        let known = self.tenants.get_or_insert_mut_ref(tenant, Tenant::default);
        guess.place.into_iter().for_each(|place| known.habits.add(place, picked));
        for &(token, kind) in &guess.proposals {
            known.hits.add(kind, token == picked);
            if kind.source == Source::Model {
                known.model_hits.add(f32::from(token == picked), 1.0);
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
