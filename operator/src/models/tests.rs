use serde_json::{Value, json};

use super::*;

fn model(namespace: &str, name: &str, minute: u32, mut spec: Value) -> Seen {
    spec.as_object_mut().unwrap().entry("source").or_insert("org/m".into());
    let metadata =
        json!({"namespace": namespace, "name": name, "creationTimestamp": format!("2030-01-01T00:{minute:02}:00Z")});
    let object = json!({"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": metadata, "spec": spec});
    Arc::new(serde_json::from_value(object).unwrap())
}

fn check(models: Vec<Seen>, before: &[Definition]) -> (Vec<Definition>, Vec<Option<&'static str>>) {
    let offer = |name: &str, price, namespaces: Option<&str>| Offer {
        name: name.into(),
        namespaces: namespaces.map(|it| vec![it.into()]),
        region: (name == "dear").then(|| "eu".into()),
        price,
        device_bytes: 1,
    };
    let offers = [offer("dear", Some(4.0), None), offer("cheap", Some(1.0), None), offer("private", None, Some("one"))];
    let access = |(namespace, name): &Reference| match namespace.as_str() {
        "one" => Ok(Access { settings: [("HF_ENDPOINT".into(), format!("https://{name}/"))].into() }),
        _ => Err("absent".into()),
    };
    let allowed = json!({"*": {"sources": ["hf://"]}, "one": {"sources": ["s3://one"], "endpoints": ["https://s"], "vllmSettings": true}});
    let (definitions, verdicts) = judge(models, &offers, &serde_json::from_value(allowed).unwrap(), access, before);
    (definitions, verdicts.iter().map(|verdict| verdict.problem.as_ref().map(|(reason, _)| *reason)).collect())
}

#[test]
fn a_model_gets_the_pools_and_secrets_that_its_namespace_may_use() {
    for (namespace, spec, groups, reason) in [
        ("one", json!({"secretRef": {"name": "s"}}), "cheap dear private", None),
        ("two", json!({"secretRef": {"name": "s"}}), "cheap dear", Some("NoSecret")),
        ("two", json!({"pools": ["private", "dear", "typo", "cheap"]}), "dear cheap", None),
        ("two", json!({"pools": ["private"]}), "", Some("NoPool")),
        ("two", json!({"regions": ["us", "eu"]}), "dear", None),
        ("two", json!({"regions": ["eu"], "pools": ["cheap"]}), "", Some("NoPool")),
    ] {
        let (definitions, reasons) = check(vec![model(namespace, "m", 0, spec)], &[]);
        assert_eq!((definitions[0].groups.join(" ").as_str(), reasons[0]), (groups, reason));
        assert_eq!(definitions[0].problem.is_some(), reason.is_some());
    }
}

#[test]
fn a_model_for_vllm_gets_workers_of_each_size_and_its_own_only_where_that_is_allowed() {
    let groups = |namespace, more: Value| {
        let mut spec = json!({"engine": "vllm", "pools": ["dear"]});
        spec.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let (definitions, reasons) = check(vec![model(namespace, "m", 0, spec)], &[]);
        assert_eq!(kinds(&definitions).iter().map(Kind::group).collect::<Vec<_>>(), definitions[0].groups);
        (definitions[0].groups.join(" "), reasons[0])
    };
    assert_eq!(groups("two", json!({})), ("dear.vllm1 dear.vllm2 dear.vllm4 dear.vllm8".into(), None));
    assert_eq!(groups("two", json!({"gpus": 3, "vllm": {"args": []}})), ("dear.vllm3".into(), None));
    let custom = [json!({"image": "a"}), json!({"image": "b"}), json!({"args": ["-q"]}), json!({"env": {"A": "b"}})];
    let custom = custom.map(|vllm| json!({"gpus": 1, "vllm": vllm}));
    assert!(custom.iter().all(|spec| groups("two", spec.clone()) == (String::new(), Some("NotAllowed"))));
    let [a, b, arguments, variables] = custom.map(|spec| groups("one", spec).0);
    assert!(a != b && a != arguments && arguments == variables && arguments.starts_with("dear.vllm1-"));
}

#[test]
fn a_pin_keeps_the_arguments_that_served_if_they_and_its_workers_are_the_namespaces_own() {
    let spec = json!({"engine": "vllm", "gpus": 1, "pools": ["dear"], "vllm": {"args": ["--good"]}});
    let own = check(vec![model("one", "m", 0, spec)], &[]).0.remove(0);
    for (namespace, workers, is_kept) in
        [("one", &*own.groups[0], true), ("one", "dear.vllm1", false), ("two", &own.groups[0], false)]
    {
        let mut object = json!(model(namespace, "m", 0, json!({"engine": "vllm"})).0.as_ref().unwrap());
        let vllm = json!({"workers": workers, "gpus": 1, "settings": {"args": ["--good"]}});
        object["status"] =
            json!({"pinned": {"source": "org/m", "exactSource": "hf://org/m@a", "maxBatch": 1, "vllm": vllm}});
        let pinned = check(vec![Arc::new(serde_json::from_value(object).unwrap())], &[]).0.remove(0).pinned;
        assert_eq!(pinned.and_then(|it| it.vllm), own.spec.vllm.clone().filter(|_| is_kept), "{namespace} {workers}");
    }
}

#[test]
fn the_older_model_keeps_a_name_a_host_or_an_alias() {
    for (namespace, name, reason) in [
        ("two", "a.b", Some(NAME_TAKEN)),
        ("one", "a-b", Some(NAME_TAKEN)),
        ("two", "x", Some(NAME_TAKEN)),
        ("two", "y", None),
    ] {
        let older = model("one", "a.b", 0, json!({"aliases": [{"name": "x"}]}));
        let (definitions, reasons) = check(vec![model(namespace, name, 1, json!({})), older], &[]);
        assert_eq!((reasons, definitions[0].spec.aliases.len()), (vec![None, reason], 1), "{name}");
        assert_eq!(definitions.len(), 1 + usize::from(reason.is_none()));
    }
}

#[test]
fn a_spec_that_cannot_be_read_leaves_the_model_as_it_was() {
    let (before, _) = check(vec![model("one", "m", 0, json!({"priority": 7}))], &[]);
    let bad_draft = json!({"speculation": {"draftSource": "gs://b/m"}});
    for spec in [json!({"fromTheFuture": 1}), json!({"source": "gs://b/m"}), bad_draft] {
        let (definitions, reasons) = check(vec![model("one", "m", 0, spec)], &before);
        assert_eq!((&definitions[0].spec, reasons[0]), (&before[0].spec, Some("Invalid")));
    }
}

#[test]
fn an_alias_that_an_older_model_adds_later_takes_no_name() {
    let theirs = model("two", "chat", 1, json!({}));
    let (before, _) = check(vec![model("one", "old", 0, json!({})), theirs.clone()], &[]);
    let (definitions, reasons) =
        check(vec![model("one", "old", 0, json!({"aliases": [{"name": "chat"}]})), theirs], &before);
    assert_eq!((reasons, definitions[0].spec.aliases.len()), (vec![None, None], 0));
}

#[test]
fn a_source_or_an_endpoint_that_its_namespace_is_not_allowed_never_reaches_the_pool() {
    for (namespace, spec, is_allowed) in [
        ("one", json!({"source": "s3://one/m"}), true),
        ("two", json!({"source": "s3://one/m"}), false),
        ("one", json!({"source": "/etc"}), false),
        ("two", json!({"speculation": {"draftSource": "s3://one/m"}}), false),
        ("one", json!({"secretRef": {"name": "s.example"}}), false),
    ] {
        let (definitions, reasons) = check(vec![model(namespace, "m", 0, spec.clone())], &[]);
        assert_eq!(reasons[0], (!is_allowed).then_some("NotAllowed"), "{spec}");
        assert_eq!(definitions[0].spec.source.is_empty() && definitions[0].access.settings.is_empty(), !is_allowed);
    }
    for (namespace, is_taken) in [("one", true), ("two", false)] {
        let mut object = json!(model(namespace, "m", 0, json!({})).0.as_ref().unwrap());
        object["status"] = json!({"pinned": {"source": "org/m", "exactSource": "s3://one/m/", "maxBatch": 1}});
        let (definitions, _) = check(vec![Arc::new(serde_json::from_value(object).unwrap())], &[]);
        assert_eq!(definitions[0].pinned.is_some(), is_taken);
    }
}
