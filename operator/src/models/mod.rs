//! From `Model`s to the definitions that the pool serves.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::core::DeserializeGuard;
use kube::{Resource, ResourceExt};
use rouse_api::rpc::Access;
use rouse_api::{ModelName, ModelSpec, Vllm, settle_aliases};
use rouse_checkpoint::Source;
use rouse_pool::{Definition, Pinned};

use crate::allowed::Allowed;
use crate::crd::{Model, ModelStatus};
use crate::credentials::Reference;
use crate::kind::{Kind, pool_of};
use crate::pools::Offer;

/// One that cannot be read must not hide the others.
pub type Seen = Arc<DeserializeGuard<Model>>;

/// What was made of one object.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub object: ObjectReference,
    pub generation: Option<i64>,
    /// That of its definition.
    pub stamp: String,
    pub status: Option<ModelStatus>,
    /// A condition's reason, and the cause.
    pub problem: Option<(&'static str, String)>,
    /// `None` if it asks for no alias.
    pub alias_refusals: Option<Vec<String>>,
}

pub const ALIASES_ACCEPTED: &str = "AliasesAccepted";
pub const NAME_TAKEN: &str = "NameTaken";

pub fn secret_of(model: &Seen) -> Option<Reference> {
    Some((model.namespace()?, model.0.as_ref().ok()?.spec.0.secret_ref.as_ref()?.name.clone()))
}

/// The pools that it may use, in order.
fn groups(spec: &ModelSpec, namespace: &str, named: &[String], offers: &[Offer]) -> Result<Vec<String>, String> {
    let mut open: Vec<&Offer> = offers.iter().filter(|offer| offer.admits(namespace)).collect();
    open.sort_by(|a, b| {
        a.price.unwrap_or(f64::MAX).total_cmp(&b.price.unwrap_or(f64::MAX)).then(a.device_bytes.cmp(&b.device_bytes))
    });
    let is_elsewhere = |name: &String| open.iter().any(|it| it.name == *name && !spec.may_be_in(it.region.as_deref()));
    let open: Vec<String> = open.iter().map(|offer| offer.name.clone()).collect();
    let chosen: Vec<String> = if named.is_empty() {
        open.clone()
    } else {
        named.iter().filter(|name| open.contains(name)).cloned().collect()
    };
    if open.is_empty() {
        Err(format!(
            "no GpuPool is open to the namespace `{namespace}`; create one, or add that to the `namespaces` of one"
        ))
    } else if chosen.is_empty() {
        Err(format!(
            "`pools` names no GpuPool that is open to the namespace `{namespace}`; use any of: {}",
            open.join(", ")
        ))
    } else if chosen.iter().all(is_elsewhere) {
        Err(format!(
            "none of the GpuPools that it may use ({}) has a `region` among its `regions`; add such a pool",
            chosen.join(", ")
        ))
    } else {
        Ok(chosen.into_iter().filter(|name| !is_elsewhere(name)).collect())
    }
}

/// A model whose spec is wrong, or not allowed, stays as it was in `before`. If it is new, it only tells callers the cause.
fn define(
    seen: &Seen,
    name: ModelName,
    before: Option<&Definition>,
    offers: &[Offer],
    allowed: &Allowed,
    access: Result<Access, String>,
) -> (Definition, Option<(&'static str, String)>) {
    let (namespace, defaults) = (seen.namespace(), ModelSpec::default());
    let read = seen.0.as_ref().map_err(|invalid| invalid.error.clone()).and_then(|model| {
        let mut spec = model.spec.0.to_spec(name.clone(), namespace.clone(), &defaults)?;
        Source::normalise(&mut spec).map_err(|error| error.to_string())?;
        Ok((spec, model))
    });
    let (home, given) = (namespace.clone().unwrap_or_default(), access.clone().unwrap_or_default());
    let check = |source, draft: &Option<String>| allowed.check(&home, [&source].into_iter().chain(draft), &given);
    let checked = read.map_err(|cause| ("Invalid", cause)).and_then(|(spec, model)| {
        let outcome =
            check(spec.source.clone(), &spec.draft_source).and(allowed.check_vllm(&home, spec.vllm.as_deref()));
        outcome.map(|()| (spec, model)).map_err(|cause| ("NotAllowed", cause))
    });
    let (spec, model) = match checked {
        Ok(read) => read,
        Err(problem) => {
            let new = || Definition {
                spec: ModelSpec { name, namespace: namespace.clone(), ..defaults },
                ..Definition::default()
            };
            let kept = before.filter(|it| it.spec.namespace == namespace).cloned().unwrap_or_else(new);
            return (kept, Some(problem));
        }
    };
    let groups = groups(&spec, &home, model.spec.0.pools.as_deref().unwrap_or_default(), offers);
    let problem = groups.as_ref().err().map(|cause| ("NoPool", cause.clone()));
    let problem = problem.or_else(|| access.as_ref().err().map(|cause| ("NoSecret", cause.clone())));
    // It may date from before a limit, or have been written by somebody else.
    let is_allowed = |it: &Pinned| {
        let full = |source: &String| source.parse::<Source>().map(|it| it.to_string()).unwrap_or_default();
        // Other workers for vLLM may be another namespace's.
        let is_of =
            |vllm: &Vllm| Kind::all_for(vllm, &home, pool_of(&it.group)).iter().any(|kind| kind.group() == it.group);
        let is_open = offers.iter().any(|offer| offer.name == pool_of(&it.group) && offer.admits(&home));
        check(full(&it.exact_source), &it.exact_draft_source.as_ref().map(full)).is_ok()
            && allowed.check_vllm(&home, it.vllm.as_deref()).is_ok()
            && it.vllm.as_deref().map_or(pool_of(&it.group) == it.group, |vllm| is_open && is_of(vllm))
    };
    let pinned = model.status.as_ref().and_then(ModelStatus::to_pinned).filter(is_allowed);
    let (access, mut groups) = (access.unwrap_or_default(), groups.unwrap_or_default());
    if let Some(vllm) = &spec.vllm {
        groups = groups.iter().flat_map(|pool| Kind::all_for(vllm, &home, pool)).map(|kind| kind.group()).collect();
    }
    (Definition { spec, access, groups, pinned, ..Definition::default() }, problem)
}

/// The workers for vLLM that they name.
pub fn kinds(definitions: &[Definition]) -> BTreeSet<Kind> {
    let of_one = |Definition { spec, groups, .. }: &Definition| {
        let (vllm, namespace) = (spec.vllm.as_ref()?, spec.namespace.as_deref().unwrap_or_default());
        Some(groups.iter().flat_map(|group| Kind::all_for(vllm, namespace, pool_of(group))).collect::<Vec<_>>())
    };
    definitions.iter().filter_map(of_one).flatten().collect()
}

/// Of two claims to a name or a host, the older wins. So does another namespace's alias, if it was there first.
pub fn judge(
    mut models: Vec<Seen>,
    offers: &[Offer],
    allowed: &Allowed,
    access: impl Fn(&Reference) -> Result<Access, String>,
    before: &[Definition],
) -> (Vec<Definition>, Vec<Verdict>) {
    let known: HashMap<&str, &Definition> = before.iter().map(|it| (it.spec.name.as_str(), it)).collect();
    models.retain(|model| model.meta().deletion_timestamp.is_none());
    let has_name = |model: &Seen| {
        known.get(model.name_any().as_str()).is_some_and(|it| it.spec.namespace == model.namespace())
            || model.0.as_ref().is_ok_and(|it| it.status.as_ref().is_some_and(|status| status.url.is_some()))
    };
    // Times have whole seconds, and within one the model that has its name keeps it.
    models.sort_by_cached_key(|model| {
        (model.creation_timestamp().map(|time| time.0), !has_name(model), model.namespace(), model.name_any())
    });
    let (mut hosts, mut aliases) = (HashMap::new(), HashMap::new());
    let (mut definitions, mut verdicts, mut places) = (Vec::new(), Vec::new(), HashMap::new());
    for model in &models {
        let (name, namespace) = (model.name_any(), model.namespace().unwrap_or_default());
        let mut verdict = Verdict {
            object: ObjectReference { resource_version: None, ..model.object_ref(&()) },
            generation: model.meta().generation,
            stamp: format!("{} {}", model.uid().unwrap_or_default(), model.meta().generation.unwrap_or_default()),
            status: model.0.as_ref().ok().and_then(|model| model.status.clone()),
            problem: None,
            alias_refusals: None,
        };
        let host = ModelName::host_label(&name).unwrap_or_else(|| name.clone());
        let rival =
            hosts.get(&host).or(aliases.get(&name).filter(|(other, _)| *other != namespace && !has_name(model)));
        match (rival, name.parse::<ModelName>()) {
            (Some((namespace, name)), _) => {
                let cause = format!(
                    "the older Model `{name}` in the namespace `{namespace}` has this name, its host or this alias; rename one"
                );
                verdict.problem = Some((NAME_TAKEN, cause));
            }
            (None, Err(error)) => verdict.problem = Some((NAME_TAKEN, error.to_string())),
            (None, Ok(valid)) => {
                let access = secret_of(model).map_or_else(|| Ok(Access::default()), |reference| access(&reference));
                let (definition, problem) =
                    define(model, valid.clone(), known.get(name.as_str()).copied(), offers, allowed, access);
                for alias in &definition.spec.aliases {
                    aliases.entry(alias.name.clone()).or_insert_with(|| (namespace.clone(), name.clone()));
                }
                hosts.insert(host, (namespace, name));
                places.insert(valid, verdicts.len());
                verdict.alias_refusals = (!definition.spec.aliases.is_empty()).then(Vec::new);
                let cause = problem.as_ref().map(|(_, cause)| cause.clone());
                definitions.push(Definition { problem: cause, stamp: verdict.stamp.clone(), ..definition });
                verdict.problem = problem;
            }
        }
        verdicts.push(verdict);
    }

    let specs = |definitions: &[Definition]| definitions.iter().map(|it| it.spec.clone()).collect::<Vec<_>>();
    let mut settled = specs(&definitions);
    // A new operator learns from the status who has had an alias.
    let has_aliases = |spec: &&ModelSpec| {
        let Verdict { status, generation, .. } = &verdicts[places[&spec.name]];
        let mut conditions = status.iter().flat_map(|status| &status.conditions);
        conditions
            .any(|it| it.type_ == ALIASES_ACCEPTED && it.status == "True" && it.observed_generation == *generation)
    };
    let holders: Vec<ModelSpec> = settled.iter().filter(has_aliases).cloned().chain(specs(before)).collect();
    for (name, refusal) in settle_aliases(&mut settled, &holders) {
        verdicts[places[&name]].alias_refusals.get_or_insert_default().push(refusal);
    }
    definitions.iter_mut().zip(settled).for_each(|(definition, spec)| definition.spec = spec);
    (definitions, verdicts)
}

#[cfg(test)]
mod tests;
