//! `[NAME=]SOURCE` on the command line.

use std::str::FromStr;

use anyhow::Context;
use rouse_api::ModelName;
use rouse_checkpoint::Source;

#[derive(Clone)]
pub struct NamedSource {
    pub name: ModelName,
    pub source: Source,
    pub aliases: Vec<String>,
}

impl FromStr for NamedSource {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        // An `=` after a slash belongs to the source, as in `s3://models/run=7`.
        if let Some((name, source)) = text.split_once('=').filter(|(name, _)| !name.contains('/')) {
            return Ok(Self { name: name.parse()?, source: source.parse()?, aliases: Vec::new() });
        }
        let source: Source = text.parse()?;
        let name =
            ModelName::derive(&source.last_part()).context("no name follows from this source; write NAME=SOURCE")?;
        let typed = text.split_once("://").map_or(text, |(_, rest)| rest);
        let mut aliases = vec![typed.to_owned(), typed.trim_end_matches('/').to_owned()];
        aliases.dedup();
        aliases.retain(|alias| alias != name.as_str());
        Ok(Self { name, source, aliases })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_named_after_its_source_unless_the_user_names_it() {
        for (text, name, aliases) in [
            ("ibm-granite/granite-4.0-350m", "granite-4.0-350m", &["ibm-granite/granite-4.0-350m"][..]),
            ("hf://Org/Model@v2", "model", &["Org/Model@v2"]),
            ("s3://models/run=7/", "run-7", &["models/run=7/", "models/run=7"]),
            ("small=s3://models/run=7", "small", &[]),
        ] {
            let parsed: NamedSource = text.parse().unwrap();
            assert_eq!(parsed.name.as_str(), name);
            assert_eq!(parsed.aliases, aliases);
        }
        assert!("Big_One=org/model".parse::<NamedSource>().is_err());
    }
}
