//! The file of API keys. It holds only their hashes. A key is 192 random bits, so a fast hash is enough.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::ModelName;

const VERSION: u32 = 1;
const PREFIX: &str = "rouse_";

#[derive(Debug, thiserror::Error)]
pub enum KeysError {
    #[error("{0}; make keys with `rouse keys create`")]
    Malformed(String),
    #[error("its version is {0}, and this Rouse reads only {VERSION}; upgrade Rouse")]
    Version(u32),
    #[error("`{0}` is not a name for a key; use lower-case letters, digits, `-` and `.`")]
    BadName(String),
    #[error("the name `{0}` is taken by another key; choose another name, or delete that key")]
    Taken(String),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: u32,
    keys: Option<Vec<Entry>>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: String,
    sha256: String,
}

/// The names of keys, by their hashes.
#[derive(Debug, PartialEq)]
pub struct Keys(HashMap<[u8; 32], String>);

fn parse<T: serde::de::DeserializeOwned>(content: &[u8]) -> Result<T, KeysError> {
    let text = str::from_utf8(content).map_err(|_| KeysError::Malformed("it is not UTF-8".into()))?;
    let mut options = serde_saphyr::Options::default();
    options.with_snippet = false;
    // Somebody may have put plain keys in it, and the parser would quote them.
    serde_saphyr::from_str_with_options(text, options).map_err(|error| {
        let cause = error.to_string();
        KeysError::Malformed(if cause.contains(PREFIX) { "it holds a key itself, not its hash".into() } else { cause })
    })
}

impl Keys {
    pub fn read(content: &[u8]) -> Result<Self, KeysError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match parse::<Versioned>(content)?.version {
            VERSION => {}
            other => return Err(KeysError::Version(other)),
        }
        let (mut keys, mut names) = (HashMap::new(), HashSet::new());
        for Entry { name, sha256 } in parse::<File>(content)?.keys.unwrap_or_default() {
            let mut hash = [0; 32];
            hex::decode_to_slice(&sha256, &mut hash)
                .map_err(|_| KeysError::Malformed(format!("the `sha256` of `{name}` is not 64 hex digits")))?;
            if !names.insert(name.clone()) {
                return Err(KeysError::Taken(name));
            }
            keys.insert(hash, name);
        }
        Ok(Self(keys))
    }

    pub fn name_of(&self, key: &str) -> Option<&str> {
        self.0.get(&<[u8; 32]>::from(Sha256::digest(key))).map(String::as_str)
    }
}

pub fn new_key() -> String {
    format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 24]>()))
}

/// The file's content with one more key. It may be empty. Its comments stay, unless its list is written
/// in a way that cannot be added to.
pub fn with_key(content: &[u8], name: &str, key: &str) -> Result<String, KeysError> {
    name.parse::<ModelName>().map_err(|_| KeysError::BadName(name.to_owned()))?;
    let first = format!("version: {VERSION}\nkeys:\n");
    let content = if content.trim_ascii().is_empty() { first.as_bytes() } else { content };
    let mut wanted = Keys::read(content)?;
    if wanted.0.values().any(|other| other == name) {
        return Err(KeysError::Taken(name.to_owned()));
    }
    let hash = Sha256::digest(key);
    wanted.0.insert(hash.into(), name.to_owned());

    let (text, sha256) = (String::from_utf8_lossy(content), hex::encode(hash));
    let is_item = |line: &&str| line.trim_start().starts_with("- ");
    let indent = text.lines().rfind(is_item).map_or("", |line| &line[..line.len() - line.trim_start().len()]);
    let appended = format!("{}\n{indent}- {{name: \"{name}\", sha256: \"{sha256}\"}}\n", text.trim_end());
    if Keys::read(appended.as_bytes()).is_ok_and(|keys| keys == wanted) {
        return Ok(appended);
    }
    let mut file: File = parse(content)?;
    file.keys.get_or_insert_default().push(Entry { name: name.to_owned(), sha256 });
    serde_saphyr::to_string(&file).map_err(|error| KeysError::Malformed(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of `abc`.
    const HASH: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn a_key_is_added_to_a_file_however_it_was_written() {
        let block = format!("# mine\nversion: 1\nkeys:\n  - name: old\n    sha256: {HASH}");
        let json = format!(r#"{{"version": 1, "keys": [{{"name": "old", "sha256": "{HASH}"}}]}}"#);
        for before in [block.clone(), format!("\u{feff}{}\r\n", block.replace('\n', "\r\n")), json] {
            let key = new_key();
            let after = with_key(before.as_bytes(), "123", &key).unwrap();
            let keys = Keys::read(after.as_bytes()).unwrap();
            assert_eq!(["abc", &key, HASH].map(|key| keys.name_of(key)), [Some("old"), Some("123"), None]);
            assert_eq!((after.contains("# mine"), after.contains(&key)), (before.contains("# mine"), false));
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is_quoted() {
        let one = with_key(b"", "a", "abc").unwrap();
        for (content, name, mention) in [
            (one.clone(), "a", "is taken"),
            (one.clone(), "A b", "not a name"),
            (one.replace("version: 1", "version: 2\nmore: 1"), "b", "upgrade Rouse"),
            (one.replace("ba78", ""), "b", "64 hex digits"),
            (one.replace("name", "nmae"), "b", "`nmae`"),
            (new_key(), "b", "rouse keys create"),
        ] {
            let error = with_key(content.as_bytes(), name, "other").unwrap_err().to_string();
            assert!(error.contains(mention) && !error.contains(PREFIX), "{error}");
        }
    }
}
