"""The chart itself."""

import json
import subprocess

import pytest
from kube import apply, eventually, get, helm, kubectl, run
from release import CHART, NAMESPACE, TEAM, model, names, pods, wait
from support import ROUSE

EVERYTHING = {
    "domain": "models.example.com",
    "tls": {"certManager": {"issuerRef": {"name": "issuer"}}},
    "ingress": {"enabled": True, "className": "nginx"},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "edge"}]},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "alerts": {"enabled": True, "labels": {"release": "prometheus"}},
    "dashboard": {"enabled": True},
    "usage": {"claimName": "usage"},
    "gateway": {"accessLog": False, "env": [{"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4318"}]},
    "secretNamespaces": ["default"],
    "storage": {"serviceAccountAnnotations": {"role": "reader"}, "env": [{"name": "HF_HOME", "value": "/tmp/a"}]},
    "operator": {"replicas": 2, "nodeSelector": {"kind": "small"}, "podAnnotations": {"a": "b"}},
    "pools": {"cpu": None, "h100": {"maxWorkers": 8, "cache": {"hostPath": "/mnt/rouse"}}},
}
NOTHING = {part: {"enabled": False} for part in ["tls", "apiKeys", "networkPolicy", "podDisruptionBudget"]}
FROM_S3 = "s3://models/granite\n  secretRef: {name: s3}"
FOREIGN_KINDS = {"Certificate", "HTTPRoute", "PrometheusRule", "ServiceMonitor"}


def render(values, check=True):
    return helm("template", "1.other", CHART, "-n", "default", "-f", "-", input=json.dumps(values), check=check)


@pytest.mark.parametrize("values", [{}, EVERYTHING, NOTHING], ids=["defaults", "everything", "nothing"])
def test_it_lints_renders_the_same_each_time_and_is_accepted(values):
    helm("lint", "--strict", CHART, "-f", "-", input=json.dumps(values))
    text = render(values)
    assert text == render(values)
    kinds = {
        document: document.split("\nkind: ")[1].split()[0] for document in text.split("\n---") if "\nkind: " in document
    }
    assert (set(kinds.values()) > FOREIGN_KINDS) == (values == EVERYTHING)
    native = "\n---".join(document for document, kind in kinds.items() if kind not in FOREIGN_KINDS)
    kubectl(
        "apply", "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict", "-f", "-", input=native
    )


@pytest.mark.parametrize(
    ("values", "mention"),
    [
        ({"gatway": {}}, "gatway"),
        ({"allowed": {"team": {"sources": ["bucket/prefix"]}}}, "s3://"),
        ({"pools": {"cpu": {"maxWorker": 2}}}, "maxWorker"),
        ({"pools": {"more": {"resource": "none"}}}, "needs deviceMemory"),
        ({"pools": {"cpu": {"minWorkers": 3, "maxWorkers": 1}}}, "raise maxWorkers"),
        ({"pools": {"cpu": {"cache": {"claimName": "a", "hostPath": "/b"}}}}, "not both"),
        ({"ingress": {"enabled": True}}, "set `domain`"),
    ],
)
def test_a_wrong_value_is_named(values, mention):
    assert mention in render(values, check=False).split("Error")[1]


def test_the_committed_crds_are_the_binary_s_and_the_values_schema_has_every_field_of_a_pool(release):
    assert subprocess.check_output([ROUSE, "crds"], text=True) == (CHART / "files" / "crds.yaml").read_text()
    crd = get("crd", "gpupools.rouse.dev")["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    values = json.loads((CHART / "values.schema.json").read_text())["properties"]["pools"]["additionalProperties"]
    assert values["properties"].keys() == crd["properties"].keys()


def test_the_operator_cannot_list_secrets(release):
    """Its refusal has the words that are looked for in the logs of every other test."""
    operator = f"system:serviceaccount:{NAMESPACE}:rouse-operator"
    assert "forbidden: User" in kubectl("get", "secrets", "-n", TEAM, "--as", operator, check=False)


def test_the_chart_s_notes_end_in_a_tool_call(rouse, tmp_path):
    """As they are written, but for the model's source, since the cluster reaches no hub."""
    blocks = [block for block in rouse.notes.split("\n\n") if block.startswith("kubectl")]
    define, forward, call = (block.replace("ibm-granite/granite-4.0-350m", FROM_S3) for block in blocks)
    script = f"""
        set -e; cd {tmp_path}; kubectl() {{ command kubectl -n {TEAM} "$@"; }}
        {define}
        (exec {forward} >forward.log 2>&1) & trap "kill $!" EXIT
        until grep -qs Forwarding forward.log; do kill -0 $!; sleep 0.1; done
        {call}"""
    assert '"name":"get_weather"' in run("bash", ["-c", script], None, True)


def test_uninstalling_leaves_no_pod_and_keeps_the_models_for_the_next_install(rouse):
    apply(model("m"))
    wait("m")
    rouse.answer("m")
    assert pods()
    rouse.uninstall()
    eventually("the chart's pool to go", lambda: not get("gpupools")["items"])
    assert names(get("models", "-n", TEAM)["items"]) == {"m"}
    eventually("the Lease to go", lambda: not get("leases", "-n", NAMESPACE)["items"])
    rouse.install()
    rouse.answer("m")
