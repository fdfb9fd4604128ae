//! Which model a name, an alias or a host stands for. To a key, those that it may not use do not exist.

use hyper::StatusCode;
use rouse_api::ModelName;
use rouse_api::keys::Key;
use rouse_api::rpc::ModelEntry;

use super::{Inner, Lane, Queues};
use crate::error::ApiError;

/// An error lists this many names at most.
const MAX_LISTED: usize = 20;

/// Of several draws, each is the highest with a chance in proportion to its weight. So a change of one
/// weight moves conversations only to or from that model, and all gateways agree.
fn draw(model: &str, weight: u32, conversation: &blake3::Hash) -> f64 {
    let bits = blake3::keyed_hash(conversation.as_bytes(), model.as_bytes()).as_bytes().as_chunks().0[0];
    let uniform = (f64::from(u32::from_le_bytes(bits)) + 0.5) / 2f64.powi(32);
    f64::from(weight) / -uniform.ln()
}

impl Inner {
    fn open_to(&self, key: &Key) -> impl Iterator<Item = &Lane> {
        self.lanes.values().filter(|lane| key.may_use(&lane.entry.name))
    }

    fn named(&self, name: &str, key: &Key) -> Option<&Lane> {
        self.lanes.get(name).filter(|_| key.may_use(name))
    }

    fn not_found(&self, name: &str, key: &Key) -> ApiError {
        let names: Vec<&str> = self.open_to(key).take(MAX_LISTED + 1).map(|lane| lane.entry.name.as_str()).collect();
        let remedy = match names.len() {
            0 if key.models.is_some() => "the key's `models` name none that is defined".to_owned(),
            0 => "none is defined yet".to_owned(),
            1..=MAX_LISTED => format!("use one of: {}", names.join(", ")),
            _ => "use one that /v1/models lists".to_owned(),
        };
        ApiError::new(StatusCode::NOT_FOUND, "model_not_found", format!("there is no model `{name:.253}`; {remedy}"))
            .at("model")
    }
}

impl Queues {
    /// The model with this name or alias. A name wins over another model's alias.
    pub fn find_for(&self, name: &str, key: &Key, conversation: &blake3::Hash) -> Result<ModelEntry, ApiError> {
        let inner = self.lock();
        let by_alias = || {
            let sharing = inner.open_to(key).filter_map(|lane| {
                let weight = lane.entry.aliases.iter().find(|alias| alias.name == name)?.weight();
                Some((draw(&lane.entry.name, weight, conversation), lane))
            });
            sharing.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, lane)| lane)
        };
        inner
            .named(name, key)
            .or_else(by_alias)
            .map(|lane| lane.entry.clone())
            .ok_or_else(|| inner.not_found(name, key))
    }

    /// For a request that is part of no conversation.
    pub fn find(&self, name: &str, key: &Key) -> Result<ModelEntry, ApiError> {
        self.find_for(name, key, &blake3::Hash::from_bytes([0; 32]))
    }

    pub fn all(&self, key: &Key) -> Vec<ModelEntry> {
        self.lock().open_to(key).map(|lane| lane.entry.clone()).collect()
    }

    pub fn name_at_host(&self, label: &str, key: &Key) -> Result<String, ApiError> {
        let inner = self.lock();
        let mut names = inner.named(label, key).into_iter().chain(inner.open_to(key)).map(|lane| &lane.entry.name);
        let found = names.find(|name| ModelName::host_label(name).is_some_and(|own| own == label));
        found.cloned().ok_or_else(|| inner.not_found(label, key))
    }
}
