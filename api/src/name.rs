//! Model names, which are the names that Kubernetes accepts for an object.

use std::fmt;
use std::str::FromStr;

const MAX_LENGTH: usize = 253;
const MAX_LABEL_LENGTH: usize = 63;

/// A lower-case DNS subdomain name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelName(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "`{0}` is not a valid model name; use at most {MAX_LENGTH} lower-case letters, digits, `-` and `.`, \
     with a letter or digit at each end and beside each dot"
)]
pub struct InvalidName(String);

impl ModelName {
    /// The nearest valid name to `text`: lower case, with `-` for what a name may not hold.
    pub fn derive(text: &str) -> Result<Self, InvalidName> {
        let lower = text.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        let labels: Vec<&str> =
            lower.split('.').map(|label| label.trim_matches('-')).filter(|label| !label.is_empty()).collect();
        labels.join(".").parse().map_err(|_| InvalidName(text.to_owned()))
    }

    /// What stands before the domain in the model's host name, if the name is short enough for one.
    pub fn host_label(name: &str) -> Option<String> {
        (name.len() <= MAX_LABEL_LENGTH).then(|| name.replace('.', "-"))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for ModelName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let valid_label = |label: &str| {
            !label.is_empty()
                && label.trim_matches('-') == label
                && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
        };
        if text.len() <= MAX_LENGTH && text.split('.').all(valid_label) {
            Ok(Self(text.to_owned()))
        } else {
            Err(InvalidName(text.to_owned()))
        }
    }
}

impl std::borrow::Borrow<str> for ModelName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_kubernetes_accepts_parse() {
        for name in ["a", "granite-4.0-350m", &"a".repeat(253)] {
            assert!(name.parse::<ModelName>().is_ok(), "{name}");
        }
        for name in ["", "Granite", "a_b", "-a", "a-.b", "a..b", "a/b", &"a".repeat(254)] {
            assert!(name.parse::<ModelName>().is_err(), "{name}");
        }
    }

    #[test]
    fn a_name_is_derived_from_any_text_with_a_letter_or_digit() {
        for (text, want) in [("SmolLM2-135M-Instruct", "smollm2-135m-instruct"), ("my_model (v2).", "my-model--v2")] {
            assert_eq!(ModelName::derive(text).unwrap().as_str(), want);
        }
        assert!(ModelName::derive("_._").is_err());
    }
}
