"""deploy/, through each format's own tool. Its metric names are checked in tests/operations."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.cli.shell import shell  # noqa: F401
from tests.fleet import ROOT
from toolbus.local.programs import KAFKA_VERSION
from toolbus_consumers.settings import SinkSettings
from toolbus_schemas.settings import AuditSettings, ExecutorSettings

CHART = ROOT / "deploy/helm/toolbus"
LEAST = ["image=tools:1", "kafka=kafka:9096", "executor.toolbox=shop:tools", "executor.secret=executor"]
MOST = [
    *LEAST,
    "executor.toolSecret=tools,executor.processes=4,executor.drainSeconds=600",
    "executor.env.TOOLBUS_MAX_CALLS=1000000,env.TOOLBUS_KAFKA_SASL=SCRAM-SHA-512",
    "forwarder.sink=splunk,forwarder.secret=forwarder,forwarder.env.TOOLBUS_SINK_URL=https://splunk:8088",
    "scaling.enabled=true,scaling.prometheus=http://prometheus:9090",
    "podMonitor.enabled=true,podMonitor.labels.release=main",
]


def run(program, *arguments, ok=True):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    ran = subprocess.run([program, *arguments], capture_output=True, text=True, timeout=120)
    assert (ran.returncode == 0) == ok, ran.stdout + ran.stderr
    return ran.stdout if ok else ran.stderr


def helm(command, values, ok=True):
    words = ["lint", "--strict"] if command == "lint" else ["template", "shop", "--namespace=agents"]
    return run("helm", *words, CHART, *(f"--set={value}" for value in values), ok=ok)


def render(values):
    documents = filter(None, yaml.safe_load_all(helm("template", values)))
    return {(found["kind"], found["metadata"]["name"].removeprefix("shop-")): found for found in documents}


def test_the_chart_passes_lint_and_needs_no_operator_by_default():
    helm("lint", LEAST)
    helm("lint", MOST)
    assert {kind for kind, _ in render(LEAST)} == {"Deployment", "PodDisruptionBudget", "NetworkPolicy"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("executor.secret=", "Set executor.secret"),
        ("executor.drainSecond=5", "drainSecond"),
        ("forwarder.sink=stdout,forwarder.secret=executor", "a Secret of its own"),
    ],
)
def test_the_chart_refuses_wrong_values_by_name(value, cause):
    assert cause in helm("template", [*LEAST, value], ok=False)


def test_each_pod_gets_valid_settings_and_only_its_own_secrets(shell, tmp_path, monkeypatch):  # noqa: F811
    rendered = render(MOST)

    def start(workload, **secret):
        """Give this process the pod's environment and mounts, and return the pod."""
        pod = rendered[workload]["spec"]["template"]["spec"]
        [container] = pod["containers"]
        root = tmp_path / workload[1]
        for mount in container["volumeMounts"]:
            (root / mount["mountPath"][1:]).mkdir(parents=True)
        for name, value in ({"kafka_username": "u", "kafka_password": "p"} | secret).items():
            (root / "secrets/settings" / name.replace("_", "-")).write_text(value)
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], re.sub("^/", f"{root}/", variable["value"]))
        assert pod["securityContext"]["runAsNonRoot"]
        return pod, {volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume}

    pod, secrets = start(("Deployment", "executor"), executor_keys="{}", redis="rediss://redis:6380")
    settings = ExecutorSettings.load()
    assert secrets == {"executor", "tools"}
    assert (settings.max_calls, settings.uses_tls, settings.executor_keys.name) == (
        10**6,
        True,
        "executor-keys",
    )
    assert pod["terminationGracePeriodSeconds"] > settings.drain_seconds == 600
    assert pod["containers"][0]["ports"][0]["containerPort"] == settings.http_port
    assert pod["containers"][0]["args"] == ["run", "shop:tools", "--processes=4"]

    pod, secrets = start(("StatefulSet", "forwarder"), auditor_keys="{}", sink_token="t")
    assert secrets == {"forwarder"}
    assert AuditSettings.load().auditor_keys.name == "auditor-keys"
    assert pod["containers"][0]["ports"][0]["containerPort"] == AuditSettings.load().http_port
    assert SinkSettings.load().sink_url == "https://splunk:8088"


def test_only_executors_reach_redis_and_only_scrapers_reach_a_pod():
    rendered = render([*MOST, "networkPolicy.tools[0].ports[0].port=5432"])
    executor, forwarder = (rendered["NetworkPolicy", role]["spec"] for role in ("executor", "forwarder"))

    def ports(policy):
        return {port["port"] for rule in policy["egress"] for port in rule["ports"]}

    assert ports(executor) & ports(forwarder) == {53, 9092}
    assert {6379, 5432} <= ports(executor)
    assert {514, 6514} <= ports(forwarder)
    assert executor["ingress"][0]["from"]
    assert forwarder["ingress"] == executor["ingress"]
    assert (
        "ingress" not in render([*LEAST, "networkPolicy.scrapers=null"])["NetworkPolicy", "executor"]["spec"]
    )


def test_the_scaler_owns_the_replicas_and_reads_this_fleets_lag():
    rendered = render(MOST)
    assert "replicas" not in rendered["Deployment", "executor"]["spec"]
    [trigger] = rendered["ScaledObject", "executor"]["spec"]["triggers"]
    assert trigger["metadata"]["query"] == 'sum(toolbus_lag{job="agents/shop-executor"})'
    assert rendered["PodMonitor", "executor"]["metadata"]["labels"]["release"] == "main"


def test_the_compose_stack_keeps_each_role_to_its_own_keys():
    config = run("docker-compose", "-f", ROOT / "deploy/compose.yaml", "--profile=shell", "config")
    services = yaml.safe_load(config)["services"]
    keys = {
        name: [volume["source"] for volume in services[name]["volumes"] if volume["source"].endswith("keys")]
        for name in ("executor", "forwarder", "shell")
    }
    assert keys == {"executor": ["executor-keys"], "forwarder": ["auditor-keys"], "shell": ["issuer-keys"]}
    assert {name for name, service in services.items() if "ledger" in service["networks"]} == {
        "executor",
        "redis",
    }
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert services["kafka"]["image"].endswith(KAFKA_VERSION)


def test_alerts_fire_on_trouble_and_not_otherwise():
    run("promtool", "test", "rules", ROOT / "tests/deploy/alerts_test.yml")


def test_the_dashboards_queries_are_valid(tmp_path):
    panels = json.loads((ROOT / "deploy/grafana/toolbus.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", target["expr"]) for panel in panels for target in panel["targets"]]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run("promtool", "check", "rules", tmp_path / "rules.yml")
