//! The file of API keys. It holds only their hashes. A key is 192 random bits, so a fast hash is enough.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU32;
use std::sync::Arc;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};
use serde_saphyr::Spanned;
use sha2::{Digest, Sha256};

use crate::{ModelName, yaml};

const VERSION: u32 = 1;
const PREFIX: &str = "rouse_";

#[derive(Debug, thiserror::Error)]
pub enum KeysError {
    #[error("{0}; make keys with `rouse keys create`")]
    Malformed(String),
    #[error("its version is {0}, and this Rouse reads only {VERSION}; upgrade Rouse")]
    Version(u32),
    #[error("`{0}` is not a name for a key or a tenant; use lower-case letters, digits, `-` and `.`")]
    BadName(String),
    #[error("the name `{0}` is taken by another key; choose another name, or delete that key")]
    Taken(String),
    #[error("`{0}` and `{1}` have the same `sha256`; delete one")]
    Twice(String, String),
    #[error("`{0}` is not a model's name, nor the start of one followed by `*`; correct it")]
    BadModel(String),
    #[error("a second document begins at line {0}; put all keys in one list")]
    Second(u64),
    #[error("at line {0}, {1}")]
    At(u64, Box<Self>),
}

impl KeysError {
    fn at(self, line: u64) -> Self {
        let cause = self.to_string();
        if cause.contains(PREFIX) { without_keys(cause, Some(line)) } else { Self::At(line, self.into()) }
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File<K> {
    version: u32,
    keys: Option<Vec<K>>,
}

/// A key, and what it may do. The default is that of everybody, where no key is asked for.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Key {
    pub name: String,
    pub sha256: String,
    /// Keys that name the same one share their caches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// Left out, all.
    #[serde(default, deserialize_with = "none_if_null", skip_serializing_if = "Option::is_none")]
    pub models: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_concurrency: Option<NonZeroU32>,
}

/// Deleting the last item of a list leaves a null, which must not open every model.
fn none_if_null<'de, D: Deserializer<'de>>(list: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(list)?.unwrap_or_default()))
}

impl Key {
    /// Whose caches it uses. Only where no key is asked for is it empty.
    pub fn scope(&self) -> String {
        match &self.tenant {
            Some(tenant) => format!("tenant {tenant}"),
            None => self.name.clone(),
        }
    }

    pub fn may_use(&self, model: &str) -> bool {
        let matches = |it: &String| it.strip_suffix('*').map_or(it == model, |start| model.starts_with(start));
        self.models.as_ref().is_none_or(|patterns| patterns.iter().any(matches))
    }

    fn check(&self) -> Result<(), KeysError> {
        let is_bad = |name: &str| name.parse::<ModelName>().is_err();
        if let Some(name) = self.tenant.iter().chain([&self.name]).find(|name| is_bad(name)) {
            return Err(KeysError::BadName(name.clone()));
        }
        let example = |pattern: &String| pattern.strip_suffix('*').map_or(pattern.clone(), |start| format!("{start}a"));
        let bad = self.models.iter().flatten().find(|pattern| is_bad(&example(pattern)));
        bad.map_or(Ok(()), |pattern| Err(KeysError::BadModel(pattern.clone())))
    }
}

/// By their hashes.
#[derive(Debug, PartialEq)]
pub struct Keys(HashMap<[u8; 32], Arc<Key>>);

/// Somebody may have put plain keys in the file, and a complaint would quote them.
fn without_keys(cause: String, line: Option<u64>) -> KeysError {
    let place = line.map(|line| format!(" at line {line}")).unwrap_or_default();
    KeysError::Malformed(if cause.contains(PREFIX) {
        format!("it holds a key itself{place}, not its hash")
    } else {
        cause
    })
}

/// The file's one document.
fn parse<T: DeserializeOwned>(content: &[u8]) -> Result<T, KeysError> {
    let documents = yaml::documents::<Spanned<T>>(content).map_err(|flaw| without_keys(flaw.cause, flaw.line))?;
    let mut documents = documents.into_iter();
    match (documents.next(), documents.next()) {
        (Some(only), None) => Ok(only.value),
        (_, Some(second)) => Err(KeysError::Second(second.referenced.line())),
        (None, _) => Err(KeysError::Malformed("it is empty".into())),
    }
}

impl Keys {
    pub fn read(content: &[u8]) -> Result<Self, KeysError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: Spanned<u32>,
        }
        let version = parse::<Versioned>(content)?.version;
        if version.value != VERSION {
            return Err(KeysError::Version(version.value).at(version.referenced.line()));
        }
        let (mut keys, mut names) = (Self(HashMap::new()), HashSet::new());
        for key in parse::<File<Spanned<Key>>>(content)?.keys.unwrap_or_default() {
            keys.add(key.value, &mut names).map_err(|error| error.at(key.referenced.line()))?;
        }
        Ok(keys)
    }

    fn add(&mut self, key: Key, names: &mut HashSet<String>) -> Result<(), KeysError> {
        let (name, mut hash) = (key.name.clone(), [0; 32]);
        key.check()?;
        hex::decode_to_slice(&key.sha256, &mut hash)
            .map_err(|_| KeysError::Malformed(format!("the `sha256` of `{name}` is not 64 hex digits")))?;
        if !names.insert(name.clone()) {
            return Err(KeysError::Taken(name));
        }
        self.0.insert(hash, Arc::new(key)).map_or(Ok(()), |other| Err(KeysError::Twice(other.name.clone(), name)))
    }

    pub fn find(&self, secret: &str) -> Option<&Arc<Key>> {
        self.0.get(&<[u8; 32]>::from(Sha256::digest(secret)))
    }
}

pub fn new_key() -> String {
    format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 24]>()))
}

/// The file's content with one more key. It may be empty. Its comments and line ends stay, unless its list is written
/// in a way that cannot be added to.
pub fn with_key(content: &[u8], key: &Key, secret: &str) -> Result<String, KeysError> {
    key.check()?;
    let mut text = String::from_utf8_lossy(content).into_owned();
    let end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let is_new = yaml::documents::<IgnoredAny>(content).is_ok_and(|documents| documents.is_empty());
    if is_new {
        text = format!("{}{end}version: {VERSION}{end}keys:", text.trim_end()).trim_start().to_owned();
    }
    let content = if is_new { text.as_bytes() } else { content };
    let mut wanted = Keys::read(content)?;
    if wanted.0.values().any(|other| other.name == key.name) {
        return Err(KeysError::Taken(key.name.clone()));
    }
    let hash = Sha256::digest(secret);
    let key = Key { sha256: hex::encode(hash), ..key.clone() };
    wanted.0.insert(hash.into(), Arc::new(key.clone()));

    let fields = serde_json::json!(key);
    let fields = fields.as_object().into_iter().flatten().map(|(name, value)| format!("{name}: {value}"));
    let is_item = |line: &&str| line.trim_start().starts_with("- ");
    let indent = text.lines().find(is_item).map_or("", |line| &line[..line.len() - line.trim_start().len()]);
    let appended = format!("{}{end}{indent}- {{{}}}{end}", text.trim_end(), fields.collect::<Vec<_>>().join(", "));
    if Keys::read(appended.as_bytes()).is_ok_and(|keys| keys == wanted) {
        return Ok(appended);
    }
    let mut file: File<Key> = parse(content)?;
    file.keys.get_or_insert_default().push(key);
    serde_saphyr::to_string(&file).map_err(|error| KeysError::Malformed(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of `abc`.
    const HASH: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    fn named(name: &str) -> Key {
        Key { name: name.into(), ..Key::default() }
    }

    #[test]
    fn a_key_may_use_the_models_that_it_lists_and_shares_caches_only_by_naming_a_tenant() {
        let read = |more: &str| {
            let file = format!("version: 1\nkeys:\n- name: a\n  sha256: {HASH}\n  {more}");
            Keys::read(file.as_bytes()).unwrap().find("abc").unwrap().clone()
        };
        for (models, want) in [
            ("", [true; 3]),
            ("models: [m]", [true, false, false]),
            ("models: [m-*, n]", [false, true, true]),
            ("models: ['*']", [true; 3]),
            ("models: []", [false; 3]),
            ("models:", [false; 3]),
        ] {
            assert_eq!(["m", "m-2", "n"].map(|model| read(models).may_use(model)), want, "{models}");
        }
        let colleague = Key { tenant: Some("a".into()), ..named("b") };
        assert!(read("tenant: a").scope() == colleague.scope() && read("").scope() != colleague.scope());
    }

    #[test]
    fn a_key_is_added_to_a_file_however_it_was_written() {
        let block = format!("# mine\nversion: 1\nkeys:\n  - name: old\n    sha256: {HASH}");
        let json = format!(r#"{{"version": 1, "keys": [{{"name": "old", "sha256": "{HASH}"}}]}}"#);
        for before in [block.clone(), format!("\u{feff}{}\r\n", block.replace('\n', "\r\n")), json] {
            let key = new_key();
            let new = Key { models: Some(vec!["*".into()]), priority: Some(-1), ..named("123") };
            let after = with_key(before.as_bytes(), &new, &key).unwrap();
            let keys = Keys::read(after.as_bytes()).unwrap();
            let found = ["abc", &key, HASH].map(|key| keys.find(key).map(|it| (it.name.as_str(), it.priority)));
            assert_eq!(found, [Some(("old", None)), Some(("123", Some(-1))), None]);
            assert_eq!((after.contains("# mine"), after.contains(&key)), (before.contains("# mine"), false));
        }
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let clean = format!("version: 1\nkeys:\n- name: a\n  sha256: {HASH}\n  models: [m]\n");
        for text in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            clean.replace('\n', " # Why.\n\n"),
            format!("# Keys.\n---\n---\n{clean}---\n# None.\n"),
            clean.trim_end().replace(HASH, &HASH.to_uppercase()).replace("m]", "'m',]"),
        ] {
            let keys = Keys::read(text.as_bytes()).unwrap_or_else(|error| panic!("{text:?}: {error}"));
            assert!(keys.find("abc").is_some_and(|key| key.name == "a" && key.may_use("m") && !key.may_use("n")));
        }
        for (before, after) in
            [("", "version: 1\nkeys:\n- {"), ("# Mine.\r\n", "# Mine.\r\nversion: 1\r\nkeys:\r\n- {")]
        {
            assert!(with_key(before.as_bytes(), &named("a"), "abc").unwrap().starts_with(after), "{before:?}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_no_key_is_quoted() {
        let one = with_key(b"", &named("a"), "abc").unwrap();
        for (content, line, mention) in [
            (one.replace("version: 1", "version: 2\nmore: 1"), 1, "upgrade Rouse"),
            (one.replace("ba78", ""), 3, "64 hex digits"),
            (one.replace("name", "nmae"), 3, "`nmae`"),
            (one.replace("\"a\"", "A b"), 3, "not a name"),
            (one.replace("{", "{maxConcurency: 1, "), 3, "`maxConcurency`"),
            (one.replace("{", "{models: [a*b], "), 3, "`a*b`"),
            (one.replace("{", &format!("{{tenant: {}, ", new_key())), 3, "a key itself"),
            (one.replace("{", &format!("{{{}: 1, ", new_key())), 3, "a key itself"),
            (format!("{one}- {{name: c, sha256: {HASH}}}"), 4, "the same `sha256`"),
            (format!("{one}\n- name: a\n  sha256: {}", "f".repeat(64)), 5, "is taken"),
            (format!("{one}---\n{one}"), 5, "one list"),
            (new_key(), 1, "rouse keys create"),
        ] {
            let error = Keys::read(content.as_bytes()).unwrap_err().to_string();
            assert!(
                error.contains(mention) && error.contains(&format!("line {line}")) && !error.contains(PREFIX),
                "{error}"
            );
        }
        for (name, mention) in [("a", "is taken"), ("A b", "not a name")] {
            assert!(with_key(one.as_bytes(), &named(name), "other").unwrap_err().to_string().contains(mention));
        }
    }
}
