"""deploy/, without a container engine: the real tools read the files, and processes run them."""

import base64
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support import processes, tiny
from tests.support.processes import free_port
from tests.support.tools import find_tool

DEPLOY = Path(__file__).parents[2] / "deploy"


def tool(name, *arguments, **options):
    path = find_tool(name)
    command = [path, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def generate_through(containers, model):
    """Tiny models on the CPU stand in for the configured ones. Returns the metrics of all."""
    processes.need_hosts()
    for container in containers:
        if "SPECSERVE_MODEL" in container["env"]:
            container["env"] |= {"SPECSERVE_MODEL": model(), "SPECSERVE_DEVICE": "cpu"}
    plan = json.dumps({"containers": containers, "api_key": "client-key"})
    result = json.loads(
        tool(*processes.PYTHON_IN_OWN_NETWORK, "-m", "tests.support.deployed", input=plan)
    )
    assert result["reply"]["choices"][0]["token_ids"] == tiny.reference_greedy(
        model(), [5, 6, 7], 16
    )
    assert re.search(r'^specserve_accepted_total{position="1"} [1-9]', result["metrics"], re.M)
    return result["metrics"]


def compose(*overrides, **variables):
    files = [f"--file={DEPLOY}/docker-compose{name}.yml" for name in ("", *overrides)]
    variables |= {"SPECSERVE_API_KEY": "client-key", "SPECSERVE_SERVICE_TOKEN": "token"}
    config = tool("docker-compose", *files, "config", "--format=json", env=os.environ | variables)
    return json.loads(config)["services"]


def containers_of(services, *names):
    return [
        {"name": n, "args": services[n]["command"], "env": services[n]["environment"]}
        for n in names
    ]


@pytest.mark.long
def test_compose_with_two_targets_serves_and_feeds_the_dashboard(model):
    metrics = generate_through(
        containers_of(compose(), "target", "target", "draft", "orchestrator"), model
    )
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > len(panels) > 10
    for query in queries:
        names = re.findall(r"specserve_\w+", query)
        assert names
        for name in names:
            (sample, *_) = re.findall(rf"^{name}\b.*", metrics, re.MULTILINE)
            assert all(f'{label}="' in sample for label in re.findall(r"by \((\w+)\)", query))


@pytest.mark.long
def test_compose_on_two_gpu_machines(model):
    services = compose(".gpu", ".two-machines", TARGET_IP="10.77.0.2")  # the first test host
    assert services["target"]["ports"][0]["host_ip"] == "10.77.0.2"
    assert (
        services["draft"]["build"]["target"]
        == services["draft"]["environment"]["SPECSERVE_DEVICE"]
        == "cuda"
    )
    generate_through(containers_of(services, "target", "draft", "orchestrator"), model)


def render(folder, old="", new=""):
    """The manifests, after a user has replaced a text in the files that they are told to edit."""
    shutil.copytree(DEPLOY / "kubernetes", folder)
    (folder / "secrets.env").write_text("api-key=client-key\nservice-token=token\n")
    for file in (folder / "secrets.env", folder / "kustomization.yaml"):
        file.write_text(file.read_text().replace(old, new))
    return tool("kubectl", "kustomize", folder)


@pytest.fixture
def manifests(tmp_path):
    return render(tmp_path / "kubernetes")


@pytest.mark.parametrize(
    ("old", "new", "restarted"),
    [
        ("=client-key", "=client-key,another", {"orchestrator"}),
        ("=token", "=token,another", {"orchestrator", "draft", "target"}),
        ("SmolLM2-135M", "SmolLM2-360M", {"draft"}),
        ("SmolLM2-1.7B", "SmolLM2-360M", {"target"}),
    ],
)
def test_a_change_restarts_only_the_pods_that_it_is_for(manifests, tmp_path, old, new, restarted):
    def pods(text):
        deployments = [o for o in yaml.safe_load_all(text) if o["kind"] == "Deployment"]
        return {o["metadata"]["name"]: o["spec"]["template"] for o in deployments}

    before, after = pods(manifests), pods(render(tmp_path / "changed", old, new))
    assert {name for name in before if before[name] != after[name]} == restarted


def test_a_targets_pod_asks_for_a_gpu_for_each_rank(tmp_path):
    text = render(tmp_path / "changed", "tensor-parallel-size=1", "tensor-parallel-size=4")
    pods = {o["metadata"]["name"]: o for o in yaml.safe_load_all(text) if o["kind"] == "Deployment"}
    for name, count in (("target", 4), ("draft", 1)):
        (container,) = pods[name]["spec"]["template"]["spec"]["containers"]
        assert int(container["resources"]["limits"]["nvidia.com/gpu"]) == count


@pytest.mark.long
def test_the_manifests_commands_serve(manifests, model):
    objects = {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(manifests)}

    def value(entry):
        if "value" in entry:
            return entry["value"]
        ((kind, source),) = entry["valueFrom"].items()
        if kind == "configMapKeyRef":
            return objects["ConfigMap", source["name"]]["data"][source["key"]]
        secrets = objects["Secret", source["name"]]["data"]
        return "" if source.get("optional") else base64.b64decode(secrets[source["key"]]).decode()

    containers = []
    for name in ("target", "draft", "orchestrator"):
        (spec,) = objects["Deployment", name]["spec"]["template"]["spec"]["containers"]
        environment = {entry["name"]: value(entry) for entry in spec["env"]}
        containers.append(
            {
                "name": name,
                "args": spec["args"],
                "env": environment,
                "probe": spec["readinessProbe"]["grpc"],
            }
        )
        pod = objects["Deployment", name]["spec"]["template"]["spec"]
        drain = float(environment.get("SPECSERVE_DRAIN_SECONDS", 30))
        assert pod["terminationGracePeriodSeconds"] > drain
        assert spec["image"] == f"specserve:{name if name == 'orchestrator' else 'cuda'}"
    assert containers[0]["env"]["SPECSERVE_SERVED_MODEL_NAME"]  # it outlasts a change of model
    metrics = generate_through(containers, model)
    for name in re.findall(r"name: (specserve_\w+)", manifests):  # the autoscalers' signals
        assert f"\n{name.replace('_per_second', '_seconds_total')} " in metrics


def test_a_real_api_server_accepts_the_manifests(manifests, tmp_path):
    find_tool("etcd")
    find_tool("kube-apiserver")
    store, peer, port = (
        f"http://127.0.0.1:{free_port()}",
        f"http://127.0.0.1:{free_port()}",
        free_port(),
    )
    tool("openssl", "genrsa", "-out", tmp_path / "key")
    (tmp_path / "tokens").write_text("token,admin,1,system:masters\n")
    commands = [
        f"etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls={peer}",
        f"kube-apiserver --etcd-servers={store} --cert-dir=certs --bind-address=127.0.0.1 "
        f"--secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens "
        "--service-account-issuer=test --service-account-key-file=key "
        "--service-account-signing-key-file=key",
    ]
    kubectl = [
        "kubectl",
        f"--server=https://127.0.0.1:{port}",
        "--token=token",
        "--insecure-skip-tls-verify",
    ]
    kubectl += ["--kubeconfig=/dev/null", f"--cache-dir={tmp_path}/cache"]
    with processes.Processes() as running:
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=tmp_path, stderr=subprocess.DEVNULL)
            running.enter_context(process)
            running.callback(process.kill)
        processes.wait_for(
            lambda: (
                not subprocess.run(
                    [*kubectl, "get", "--raw=/readyz"], capture_output=True
                ).returncode
            ),
            60,
        )
        tool(*kubectl, "create", "namespace", "specserve", "--save-config")
        tool(
            *kubectl,
            "label",
            "namespace",
            "specserve",
            "pod-security.kubernetes.io/warn=restricted",
        )
        applied = tool(
            *kubectl,
            "apply",
            "--dry-run=server",
            "--warnings-as-errors",
            "--filename=-",
            input=manifests,
        )
    assert applied.count("(server dry run)") == manifests.count("\nkind: ") == 22
