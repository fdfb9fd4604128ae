//! Who gets an alias that several models ask for.

use std::collections::{HashMap, HashSet};

use crate::rpc::Alias;
use crate::{ModelName, ModelSpec};

/// Takes from `specs` the aliases that they cannot have, and says why for each. A name comes before an
/// alias. An alias stays with a model that has it in `current`, or else goes to the first that asks.
/// Models of one namespace share it if each gives it a weight.
pub fn settle_aliases(specs: &mut [ModelSpec], current: &[ModelSpec]) -> Vec<(ModelName, String)> {
    let held: HashSet<_> =
        current.iter().flat_map(|spec| spec.aliases.iter().map(|alias| (&spec.name, &alias.name))).collect();
    let claims = || specs.iter().flat_map(|spec| spec.aliases.iter().map(move |alias| (spec, alias)));
    let names = specs.iter().map(|spec| (spec.name.as_str(), spec, false));
    let kept = claims().filter(|(spec, alias)| held.contains(&(&spec.name, &alias.name)));
    let aliases = kept.chain(claims()).map(|(spec, alias)| (alias.name.as_str(), spec, alias.weight.is_some()));
    let mut owners = HashMap::new();
    for (name, spec, is_open) in names.chain(aliases) {
        owners.entry(name.to_owned()).or_insert_with(|| (spec.name.clone(), spec.namespace.clone(), is_open));
    }

    let mut refusals = Vec::new();
    for ModelSpec { name, namespace, aliases, .. } in specs {
        aliases.retain(|Alias { name: alias, weight }| {
            let (owner, its_namespace, is_open) = &owners[alias];
            let remedy = match (its_namespace == namespace, owner.as_str() == alias) {
                _ if owner == name => return true,
                (true, false) if *is_open && weight.is_some() => return true,
                (true, false) => "to share it, give it a `weight` in both",
                _ => "choose another",
            };
            let cause = format!("the alias `{alias}` is ignored, since it stands for `{owner}`; {remedy}");
            refusals.push((name.clone(), cause));
            false
        });
    }
    refusals
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(name: &str, namespace: &str, alias: &str, weight: Option<u32>) -> ModelSpec {
        let (name, aliases) = (name.parse().unwrap(), vec![Alias { name: alias.into(), weight }]);
        ModelSpec { name, namespace: Some(namespace.into()), aliases, ..ModelSpec::default() }
    }

    #[test]
    fn an_alias_is_shared_only_by_weight_and_within_a_namespace() {
        for (first, second, remedy) in [
            (Some(9), spec("b", "one", "x", Some(1)), None),
            (None, spec("b", "one", "x", Some(1)), Some("`weight`")),
            (Some(9), spec("b", "one", "x", None), Some("`weight`")),
            (Some(9), spec("b", "two", "x", Some(1)), Some("choose another")),
            (Some(9), spec("b", "one", "a", Some(1)), Some("choose another")),
        ] {
            let mut specs = [spec("a", "one", "x", first), second];
            let refusals = settle_aliases(&mut specs, &[]);
            assert_eq!(specs.map(|spec| spec.aliases.len()), [1, usize::from(remedy.is_none())]);
            assert_eq!(refusals.first().map(|(_, cause)| cause.contains(remedy.unwrap())), remedy.map(|_| true));
        }
    }
}
