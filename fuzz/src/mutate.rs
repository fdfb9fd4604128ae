//! Small changes of an input. JSON mostly stays JSON, so that they get past its syntax.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// The value itself, or one anywhere in it.
fn any_part<'a>(value: &'a mut Value, rng: &mut StdRng) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0);
    if count == 0 || rng.random_ratio(1, 6) {
        return value;
    }
    let index = rng.random_range(0..count);
    match value {
        Value::Array(items) => any_part(&mut items[index], rng),
        Value::Object(fields) => any_part(fields.values_mut().nth(index).expect("it has that many"), rng),
        _ => value,
    }
}

fn change_json(value: &mut Value, donor: &mut Value, rng: &mut StdRng) {
    let (part, gift) = (any_part(value, rng), any_part(donor, rng).take());
    match (rng.random_range(0..5), part, gift) {
        (0, Value::Object(fields), _) => fields.retain(|_, _| rng.random_ratio(3, 4)),
        (1 | 2, Value::Object(fields), Value::Object(more)) => fields.extend(more.into_iter().filter(|_| rng.random())),
        (0, Value::Array(items), _) => items.retain(|_| rng.random()),
        (1, Value::Array(items), _) => items.extend(items.choose(rng).cloned()),
        (2, Value::Array(items), gift) => items.insert(rng.random_range(0..=items.len()), gift),
        (0 | 1, Value::String(text), gift) => {
            let changed = change_bytes(text.clone().into(), gift.to_string().as_bytes(), rng);
            *text = String::from_utf8_lossy(&changed).into();
        }
        (0 | 1, number @ Value::Number(_), _) => *number = (rng.random::<u64>() >> rng.random_range(0..64)).into(),
        (3, part, gift) => *part = gift,
        (_, part, _) => {
            let odd =
                json!([null, true, 0, 1, -1, 0.5, 1e308, i64::MIN, u64::MAX, 1 << 20, "", "\u{fdd0}<|end|>", [], {}]);
            *part = odd.as_array().and_then(|all| all.choose(rng)).cloned().unwrap_or_default();
        }
    }
}

fn change_bytes(mut bytes: Vec<u8>, donor: &[u8], rng: &mut StdRng) -> Vec<u8> {
    let mut span = |length: usize| {
        let start = rng.random_range(0..=length);
        start..length.min(start + rng.random_range(0..12))
    };
    let (place, gift) = (span(bytes.len()), &donor[span(donor.len())]);
    match rng.random_range(0..3) {
        0 => bytes.iter_mut().skip(place.start).take(1).for_each(|byte| *byte ^= 1 << rng.random_range(0..8)),
        1 => drop(bytes.drain(place)),
        _ => drop(bytes.splice(place, gift.iter().copied())),
    }
    bytes
}

/// Now and then it is one of `seeds` instead, so that a fuzzer needs no corpus to start from.
pub fn mutate(input: &[u8], seeds: &[Vec<u8>], seed: u64) -> Vec<u8> {
    let rng = &mut StdRng::seed_from_u64(seed);
    let donor = seeds.choose(rng).expect("every target has seeds");
    match (rng.random_range(0..20), serde_json::from_slice(input)) {
        (0, _) => donor.clone(),
        (3.., Ok(mut value)) => {
            change_json(&mut value, &mut serde_json::from_slice(donor).unwrap_or_default(), rng);
            value.to_string().into()
        }
        _ => change_bytes(input.into(), donor, rng),
    }
}
