use k8s_openapi::DeepMerge;
use serde_json::{Value, from_value, json};

use super::*;

/// `mib` is what a worker leaves to its models.
fn node(name: &str, gpus: u32, mib: u32, spec: Value) -> Arc<Node> {
    let metadata = json!({"name": name, "labels": {MEMORY_LABEL: (mib + 1792).to_string(), "kind": "gpu"}});
    Arc::new(from_value(json!({"metadata": metadata, "spec": spec, "status": {"allocatable": {"nvidia.com/gpu": gpus.to_string()}}})).unwrap())
}

fn sight(spec: Value, nodes: &[Arc<Node>], pods: &[Pod], second: i64) -> Sight {
    Sight {
        pools: vec![GpuPool::new("p", from_value(spec).unwrap())],
        kinds: BTreeSet::new(),
        clearing: None,
        nodes: nodes.to_vec(),
        pods: pods.iter().cloned().map(Arc::new).collect(),
        refusals: BTreeMap::new(),
        crashes: BTreeMap::new(),
        now: Timestamp::from_second(second).unwrap(),
        epoch: 0,
    }
}

fn check(spec: Value, nodes: &[Arc<Node>], pods: &[Pod], second: i64) -> Plan {
    plan(&Settings::default(), &sight(spec, nodes, pods, second)).remove(0)
}

/// Worker 1, created at second 0.
fn pod(spec: Value, nodes: &[Arc<Node>], more: Value) -> Pod {
    let Plan { template, .. } = check(spec, nodes, &[], 0);
    let key = ("p".to_owned(), 1);
    let mut pod = template.unwrap().pod(&Settings::default(), &Default::default(), &key, &[], None);
    pod.metadata.creation_timestamp = from_value(json!("1970-01-01T00:00:00Z")).unwrap();
    pod.merge_from(from_value(more).unwrap());
    pod
}

fn state(state: Value) -> Value {
    json!({"spec": {"nodeName": "a"}, "status": {"containerStatuses": [{"name": "worker", "state": state}]}})
}

#[test]
fn memory_and_the_limit_come_from_the_nodes_unless_the_spec_has_them() {
    let nodes = [
        node("a", 2, 2000, json!({})),
        node("b", 1, 1000, json!({})),
        node("c", 4, 3000, json!({"unschedulable": true})),
    ];
    for (spec, max_workers, mib, complaint) in [
        (json!({}), 3, 1000, ""),
        (json!({"deviceMemory": "3.5Gi", "maxWorkers": 9}), 9, 1792, ""),
        (json!({"deviceMemory": "1Gi", "device": "cpu"}), 3, 1024, ""),
        (json!({"deviceMemory": "1Gi"}), 0, 0, "raise its `deviceMemory`"),
        (json!({"resource": "none", "deviceMemory": "1GiB"}), 2, 1024, ""),
        (json!({"region": "moon", "deviceMemory": "2816Mi"}), 0, 1024, "no node"),
        (json!({"nodeSelector": {"kind": "other"}, "maxWorkers": 1}), 0, 0, "set its `deviceMemory`"),
        (json!({"template": {"spec": {"tolerations": [{"kye": "a"}]}}}), 0, 1000, "`template.spec.tolerations[0].kye`"),
        (json!({"template": {"spec": {"containers": [{"name": "main"}]}}}), 0, 1000, "name it `worker`"),
    ] {
        let Group { fleet, stall, is_hopeless, .. } = check(spec, &nodes, &[], 0).group;
        assert_eq!(
            (fleet.max_workers, fleet.device_bytes >> 20, is_hopeless),
            (max_workers, mib, !complaint.is_empty())
        );
        assert!(stall.clone().unwrap_or_default().contains(complaint), "{stall:?}");
    }
}

#[test]
fn a_pod_has_the_device_the_memory_and_the_pool_s_template() {
    let container =
        json!({"name": "worker", "resources": {"limits": {"cpu": 2}}, "env": [{"name": "A", "value": "b"}]});
    let template = json!({"metadata": {"labels": {"team": "x"}}, "spec": {"containers": [container], "tolerations": [{"key": "spot"}]}});
    let pod =
        json!(pod(json!({"hostMemory": "1Gi", "template": template}), &[node("a", 1, 1000, json!({}))], json!({})));
    let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
    let resources =
        json!({"limits": {"cpu": "2", "nvidia.com/gpu": "1"}, "requests": {"memory": "2560Mi", "nvidia.com/gpu": "1"}});
    assert_eq!((&container["resources"], &container["env"][2]["name"]), (&resources, &json!("A")));
    assert_eq!([&spec["tolerations"][0]["key"], &spec["tolerations"][1]["key"]], ["spot", "nvidia.com/gpu"]);
    assert!(container["args"].as_array().unwrap().contains(&json!("--device=cuda")));
    assert_eq!(pod["metadata"]["labels"]["team"], "x");
    assert!(!container.to_string().contains("Probe"), "a slow load must not end the pod");
}

#[test]
fn a_worker_retires_as_gently_as_the_cause_allows() {
    let usual = [node("a", 1, 1000, json!({}))];
    let running = [pod(json!({}), &usual, state(json!({"running": {}})))];
    let tainted = json!({"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]});
    for (spec, node, retirement) in [
        (json!({"maxWorkers": 5, "spareWorkers": 1, "pricePerHour": 2}), usual[0].clone(), None),
        (json!({}), node("a", 0, 1000, json!({})), None),
        (json!({}), node("a", 1, 2000, json!({})), None),
        (json!({"template": {"spec": {"nodeSelectr": {}}}}), usual[0].clone(), None),
        (json!({"hostMemory": "1Gi"}), usual[0].clone(), Some(Retirement::InTurn)),
        (json!({}), node("a", 1, 1000, tainted), Some(Retirement::OnceReplaced)),
        (json!({"deviceMemory": "4Gi"}), usual[0].clone(), Some(Retirement::AtOnce)),
    ] {
        let group = check(spec, &[node], &running, 0).group;
        let is_on_leaving_node = retirement == Some(Retirement::OnceReplaced);
        assert_eq!(group.conditions[&1], Condition { retirement, stall: None, is_on_leaving_node });
        assert_eq!(group.fleet.max_workers == 0, is_on_leaving_node);
    }
}

#[test]
fn a_pod_that_does_not_start_is_waited_for_only_as_long_as_that_may_help() {
    let nodes = [node("a", 1, 1000, json!({}))];
    let unplaced =
        json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "message": "0/1 nodes. More."}]}});
    let waiting = |reason: &str| state(json!({"waiting": {"reason": reason}}));
    let mut late = waiting("ContainerCreating");
    late["status"]["conditions"] =
        json!([{"type": "PodScheduled", "status": "True", "lastTransitionTime": "1970-01-01T00:04:00Z"}]);
    for (more, second, stall, is_hopeless, mention) in [
        (late.clone(), 539, None, false, ""),
        (late, 540, Some(Stall::Broken), true, "kubectl describe"),
        (unplaced.clone(), 299, Some(Stall::NoRoom), false, "(0/1 nodes)"),
        (unplaced, 300, Some(Stall::NoRoom), true, "add a node"),
        (waiting("ContainerCreating"), 299, None, false, ""),
        (waiting("ContainerCreating"), 300, Some(Stall::Broken), true, "kubectl describe"),
        (waiting("ImagePullBackOff"), 0, Some(Stall::Broken), true, "cannot be pulled"),
        (waiting("CreateContainerConfigError"), 0, Some(Stall::Broken), true, "CreateContainerConfigError"),
    ] {
        let group = check(json!({}), &nodes, &[pod(json!({}), &nodes, more)], second).group;
        assert_eq!((group.conditions[&1].stall, group.is_hopeless), (stall, is_hopeless), "{mention}");
        assert!(group.stall.unwrap_or_default().contains(mention), "{mention}");
    }
}

#[test]
fn a_pod_from_before_its_pool_had_this_region_goes_at_once_whatever_the_template_selects() {
    let nodes = [node("a", 2, 2000, json!({}))];
    let template = json!({"spec": {"nodeSelector": {"topology.kubernetes.io/region": "us"}}});
    let spec = json!({"region": "eu", "deviceMemory": "4Gi", "maxWorkers": 1, "template": template});
    for (made_for, want) in [(json!("eu"), None), (json!("us"), Some(Retirement::AtOnce))] {
        let mut earlier = spec.clone();
        earlier["region"] = made_for;
        let pods = [pod(earlier, &nodes, state(json!({"running": {}})))];
        assert_eq!(check(spec.clone(), &nodes, &pods, 0).group.conditions[&1].retirement, want);
    }
}

#[test]
fn a_worker_for_vllm_takes_its_gpus_from_one_node_and_runs_in_that_image() {
    let nodes = [node("a", 6, 1000, json!({})), node("b", 3, 1000, json!({}))];
    let template = json!({"spec": {"containers": [{"name": "worker", "image": "rouse"}]}});
    let kinds = BTreeSet::from_iter(Kind::all_for(&Default::default(), "", "p"));
    let settings = Settings { name: "r".into(), vllm_image: "vllm".into(), ..Settings::default() };
    let plans =
        plan(&settings, &Sight { kinds, ..sight(json!({"template": template, "pricePerHour": 2}), &nodes, &[], 0) });
    let sizes =
        plans.iter().map(|Plan { group, .. }| (&*group.name, group.fleet.max_workers, group.fleet.device_bytes >> 20));
    let want = [("p", 9, 1000), ("p.vllm1", 9, 1000), ("p.vllm2", 4, 2000), ("p.vllm4", 1, 4000), ("p.vllm8", 0, 8000)];
    assert_eq!((sizes.collect::<Vec<_>>(), plans[3].group.price_per_hour), (want.into(), 8.0));
    assert!(plans[4].group.stall.as_ref().unwrap().contains("no node has 8 GPUs"));

    let key = ("p.vllm4".to_owned(), 1);
    let made = plans[3].template.as_ref().unwrap().pod(&settings, &Default::default(), &key, &[], None);
    let spec = json!(made.spec);
    let (worker, copier) = (&spec["containers"][0], &spec["initContainers"][0]);
    assert_eq!(
        [&worker["image"], &copier["image"], &worker["resources"]["limits"]["nvidia.com/gpu"]],
        ["vllm", "rouse", "4"]
    );
    // A new operator knows the group from the pod alone.
    let found = plan(&settings, &sight(json!({"template": template}), &nodes, &[made], 0));
    assert_eq!((&found[1].group.name, found[1].group.conditions[&1].retirement), (&key.0, None));
}

#[test]
fn while_a_node_is_cleared_other_pods_keep_off_it_and_only_then() {
    let nodes = [node("a", 4, 1000, json!({}))];
    let clearing = Clearing { pool: "p".into(), node: "a".into(), group: "p.vllm4".into(), number: 1 };
    let terms = ["x", "y"].map(|key| json!({"matchExpressions": [{"key": key, "operator": "Exists"}]}));
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let spec = json!({"template": {"spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}}});
    let (template, key) = (check(spec.clone(), &nodes, &[], 0).template.unwrap(), ("p".to_owned(), 1));
    for (avoids, is_clearing) in [None, Some("a")].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let pod = template.pod(&Settings::default(), &Default::default(), &key, &[], avoids);
        assert_eq!(json!(pod).to_string().matches("NotIn").count(), 2 * usize::from(avoids.is_some()));
        let sight = Sight { clearing: is_clearing.then(|| clearing.clone()), ..sight(spec.clone(), &nodes, &[pod], 0) };
        let retirement = plan(&Settings::default(), &sight)[0].group.conditions[&1].retirement;
        assert_eq!(retirement.is_none(), avoids.is_some() == is_clearing);
    }
    assert_eq!(["p.vllm4", "other"].map(|group| avoided(Some(&clearing), group)), [None, None]);
}
