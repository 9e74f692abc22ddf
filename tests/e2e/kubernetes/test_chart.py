"""What helm makes of the chart. These need no cluster."""

import json
import re
import shutil

import pytest
import yaml

import gpuwarden
import image
from chart import (
    CHART,
    EVERY_FEATURE,
    NAME,
    ROOT,
    helm,
    one,
    pod_spec,
    render,
    run,
    switches,
    variables,
)
from gpuwarden.agent.options import all_options

ASSETS = ROOT / "src/gpuwarden/assets"
PAGE = (ROOT / "docs/helm.md").read_text()
ROWS = re.findall(r"^\| `(\S+=\S+)` \| (?:`(\S+)` )?\|.*\| (.*) \|$", PAGE, re.MULTILINE)
EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
# What a privileged container overrides anyway.
CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
OF_DRA = ("resourceslices", "resourceclaims", "devicetaintrules")
GROUPS = dict.fromkeys(OF_DRA, "resource.k8s.io")
GROUPS |= {"leases": "coordination.k8s.io", "daemonsets": "apps", "gpurepairs": "gpuwarden.io"}
SCRIPT = '#!/bin/sh\necho "a: {{ b }}" \n\n'


def rights(*assignments):
    """Return the rights that the chart grants, in the words of the docs' table."""
    objects = render(*(f"--set={each}" for each in assignments if each))
    spec = pod_spec(objects)
    found = set(api_rights(objects))
    assert spec["automountServiceAccountToken"] == bool(found)
    assert spec["securityContext"] == {"seccompProfile": {"type": "RuntimeDefault"}}
    found |= {key for key, value in spec.items() if key.startswith("host") and value}
    found |= {name for name in variables(objects) if name.startswith("NVIDIA_MIG")}
    found |= {variables(objects)["NVIDIA_VISIBLE_DEVICES"]} - {"all", "void"}
    folders = {each["name"]: each["hostPath"] for each in spec["volumes"] if "hostPath" in each}
    for container in spec.get("initContainers", []) + spec["containers"]:
        context = container["securityContext"]
        found |= set(context.get("capabilities", {}).pop("add", ()))
        found |= {"privileged"} & context.keys()
        rest = {"privileged": True} if "privileged" in context else CONFINED
        assert context == {"runAsUser": 0, "readOnlyRootFilesystem": True} | rest
        for mount in container["volumeMounts"]:
            if folder := folders.get(mount["name"]):
                found.add(f"{'read' if mount.get('readOnly') else 'write'} {folder['path']}")
    return found


def api_rights(objects):
    bound = {each["roleRef"]["name"] for each in objects if "roleRef" in each}
    for role in (each for each in objects if "rules" in each and each["metadata"]["name"] in bound):
        where = f" in {role['metadata']['namespace']}" if role["kind"] == "Role" else ""
        for rule in role["rules"]:
            for resource in rule["resources"]:
                assert rule["apiGroups"] == [GROUPS.get(resource.partition("/")[0], "")]
                what = "/".join([resource, *rule.get("resourceNames", ())])
                yield from (f"{verb} {what}{where}" for verb in rule["verbs"])


def listed(cell):
    return set(re.findall("`(.*?)`", cell))


@pytest.fixture(scope="module")
def default_rights():
    return rights()


def test_the_defaults_have_the_documented_rights(default_rights):
    assert default_rights == listed(re.search(r"^\| The defaults .*\| (.*) \|$", PAGE, re.M)[1])


@pytest.mark.parametrize(("value", "besides", "added"), ROWS, ids=[row[0] for row in ROWS])
def test_each_value_adds_exactly_its_documented_rights(default_rights, value, besides, added):
    before = rights(besides) if besides else default_rights
    assert rights(besides, value) == before | listed(added)
    assert not before & listed(added)


def test_a_switch_that_is_not_in_the_table_adds_no_right():
    documented = {each for row in ROWS for each in row[0].split(",")}
    defaults = switches(yaml.safe_load((CHART / "values.yaml").read_text()))
    others = {f"{path}=true" for path, is_on in defaults if not is_on} - documented
    assert "serviceMonitor.enabled=true" in others
    assert rights("driver.source=operator", *others) == rights("driver.source=operator")


def test_the_page_on_security_says_what_each_right_is_for(default_rights):
    page = (ROOT / "docs/security.md").read_text()
    explained = listed("".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert default_rights.union(*(listed(row[2]) for row in ROWS)) - explained == set()


@pytest.mark.parametrize(("version", "status"), [("1.29.9", 1), ("v1.30.0-eks-1", 0)])
def test_the_admission_policy_is_refused_on_a_cluster_that_is_too_old(version, status):
    flags = (f"--kube-version={version}", "--set=admissionPolicy.enabled=true")
    done = helm("template", NAME, CHART, *flags, check=False)
    assert (done.returncode, "needs Kubernetes 1.30" in done.stderr) == (status, bool(status))


DNS = {"ports": [{"port": 53, "protocol": "UDP"}, {"port": 53}]}


@pytest.mark.parametrize(
    ("assignments", "ports"),
    [
        ("kernelLog.enabled=true", []),
        ("podMetadata.enabled=true", [443, 6443]),
        ("nodeEvents.enabled=true,nodeEvents.pods=false", [443, 6443]),
        ("dcgm.enabled=true,dcgm.engine=tcp://dcgm:7", [7]),
        ("dcgm.enabled=true,dcgm.engine=[::1]", [5555]),
        ("dcgm.enabled=true,dcgm.engine=unix:///run/dcgm", []),
    ],
)
def test_the_network_policy_lets_the_agent_reach_only_what_it_uses(assignments, ports):
    objects = render(f"--set={assignments}", networkPolicy={"enabled": True}, port=9500)
    egress = {"egress": [{"ports": [{"port": each} for each in ports]}, DNS]} if ports else {}
    assert one(objects, "NetworkPolicy")["spec"] == egress | {
        "podSelector": one(objects, "DaemonSet")["spec"]["selector"],
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"ports": [{"port": 9500}]}],
    }


def test_the_docs_values_narrow_the_network_policy():
    example = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)
    more = {"ports": [{"port": 8080}]}
    given = yaml.safe_load(example[1])["networkPolicy"] | {"extraEgress": [more]}
    spec = one(render(networkPolicy=given, dra={"enabled": True}), "NetworkPolicy")["spec"]
    assert spec["ingress"] == [{"ports": [{"port": 9400}], "from": given["from"]}]
    assert spec["egress"] == [{"ports": [{"port": 6443}], "to": given["apiServer"]}, more, DNS]


def test_it_passes_lint_and_has_the_packages_version():
    helm("lint", "--strict", CHART, values=EVERY_FEATURE)
    described = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert described["appVersion"] == described["version"] == gpuwarden.__version__
    assert f"gpuwarden:{gpuwarden.__version__} " in PAGE


@pytest.mark.parametrize(
    ("assignment", "complaint"),
    [
        ("image.repository=", "build an image from the Dockerfile"),
        ("image.repository=r/g:1.0", "move the tag to image.tag"),
        ("driver.root=/", "driver.root needs driver.source=root"),
        ("driver.source=gke,driver.managementDevice=true", "managementDevice needs driver.source"),
        ("dcgm.enabled=true,dcgm.engine=http://x", "dcgm/engine"),
        ("devicePlugin.enabled=true,devicePlugin.mps=true,settings.replicas=49", "over 48"),
        ("placement.enabled=true", "placement"),
        ("repair.enabled=yes", "boolean"),
        ("driver.source=eks", "must be one of"),
        ("port=70000", "port"),
        ("stateDir=state", "stateDir"),
        ("settings.intervall=1s", "intervall"),
        ("settings.auto-reset=true", "auto-reset"),
        ("serviceMonitor.interval=5m", "interval"),
        ("serviceMonitor.endpoint.honorLabels=false", "honorLabels"),
        ("repair.auto=true", "repair.auto needs repair.enabled"),
        ("repair.enabled=true,repair.hooks.dcgm=stop", "hooks/dcgm"),
        ("quarantine.enabled=true,quarantine.limit=0", "quarantine/limit"),
        ("quarantine.enabled=true,quarantine.limit=0.0%", "quarantine/limit"),
        ("quarantine.enabled=true,quarantine.limit=101%", "quarantine/limit"),
        ("quarantine.enabled=true,quarantine.autoReboot=true", "and quarantine.rebootScript"),
        ("repair.enabled=true,repair.verifyScript=dcgmi", "repair/verifyScript"),
        ("serviceAccount.create=false", "needs serviceAccount.name"),
    ],
)
def test_a_bad_value_is_refused(assignment, complaint):
    done = helm("template", NAME, CHART, f"--set={assignment}", check=False)
    assert done.returncode == 1
    assert complaint in done.stderr.partition("Error:")[2]


def test_every_option_of_the_agent_has_one_place():
    schema = json.loads((CHART / "values.schema.json").read_text())
    free = set(schema["properties"]["settings"]["properties"])
    more = {"devicePlugin": {"enabled": True, "mps": True}, "driver": {"source": "gke"}}
    more |= {"dcgm": {"enabled": True, "engine": "dcgm:5555"}, "webConfig": {"secretName": "web"}}
    more |= {"repair": EVERY_FEATURE["repair"].copy()}
    more["repair"] |= {"verifyScript": SCRIPT, "requests": True, "restoreLayout": True}
    more["quarantine"] = {"enabled": True, "limit": 1, "cordon": True}
    more["quarantine"] |= {"autoReboot": True, "rebootScript": SCRIPT}
    given = variables(render(**EVERY_FEATURE | more, counters="x"))
    given |= variables(render(repair={"enabled": True}, driver={"source": "operator"}))
    known = {option.variable: option for option in all_options().values()}
    managed = {known[name].name for name in given if name.startswith("GPUWARDEN_")}
    unfit = {"demo", "kubeconfig", "web-systemd-socket", "node-name", "dcgm-only"}
    unfit |= {"device-plugin-dir"}
    assert sorted([*free, *managed, *unfit]) == sorted(
        option.name for option in all_options().values()
    ), "add a new option to settings in values.schema.json"


def test_text_stays_text():
    text = '{{ fail "x" }} $(NODE_NAME) "a": b #c\\\n  ü'
    objects = render(
        counters=text,
        podAnnotations={"note": text, "number": "1e3"},
        podLabels={"app.kubernetes.io/name": "other", "team": "no"},
        nodeSelector={"gpu": "true"},
        devicePlugin={"enabled": True},
        settings={"gres-conf": text, "slurm": False, "replicas": 4, "host-labels": ["a", "b"]},
    )
    assert one(objects, "ConfigMap")["data"] == {"counters.csv": text}
    pod = one(objects, "DaemonSet")["spec"]["template"]
    assert pod["metadata"]["annotations"] == {"note": text, "number": "1e3"}
    assert {"app.kubernetes.io/name": NAME, "team": "no"}.items() < pod["metadata"][
        "labels"
    ].items()
    assert pod["spec"]["nodeSelector"] == {"gpu": "true"}
    names = ("GRES_CONF", "SLURM", "REPLICAS", "HOST_LABELS")
    found = [variables(objects)[f"GPUWARDEN_{name}"] for name in names]
    assert found == [text.replace("$", "$$"), "off", "4", "a,b"]


def test_scripts_arrive_as_they_are():
    quarantine = {"enabled": True, "autoReboot": True, "rebootScript": SCRIPT + "#"}
    objects = render(repair={"enabled": True, "verifyScript": SCRIPT}, quarantine=quarantine)
    assert one(objects, "ConfigMap")["data"] == {"verify": SCRIPT, "reboot": SCRIPT + "#"}


@pytest.mark.parametrize("given", [None, [], [{"operator": "Exists", "effect": "NoExecute"}]])
def test_the_agent_tolerates_its_own_taint(given):
    own = {"key": "gpuwarden/fenced", "operator": "Exists", "effect": "NoSchedule"}
    assert pod_spec(render(tolerations=given))["tolerations"] == [*(given or ()), own]


def test_a_registrys_port_is_no_tag():
    (container,) = pod_spec(render("--set=image.repository=localhost:5000/g"))["containers"]
    assert container["image"] == f"localhost:5000/g:{image.TAG}"


def test_it_keeps_to_gpu_nodes_until_it_is_told_otherwise():
    narrowed = {"nodeSelector": {"kubernetes.io/os": "linux"}, "driver": {"pauseLabel": "a/b"}}
    spec = pod_spec(render(**narrowed))
    assert spec["nodeSelector"] == {"kubernetes.io/os": "linux", "a/b": "true"}
    assert "nvidia.com/gpu.present" in json.dumps(spec.pop("affinity"))
    assert pod_spec(render(**narrowed, gpuNodesOnly=False)) == spec
    own = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    assert pod_spec(render(affinity=own))["affinity"] == own


@pytest.mark.parametrize(
    ("assignments", "label"),
    [
        ("driver.source=operator", "nvidia.com/gpu.deploy.dcgm-exporter"),
        (
            re.search(r"driver.source=root,driver.pauseLabel=[\w./-]+", PAGE)[0],
            "nvidia.com/gpu.deploy.dcgm-exporter-dra",
        ),
    ],
)
def test_the_notes_name_the_label_that_a_node_needs(assignments, label):
    shown = helm("install", NAME, CHART, "--dry-run=client", f"--set={assignments}").stdout
    assert f"A node needs the label {label}=true." in shown.partition("NOTES:")[2]


@pytest.mark.parametrize(
    ("source", "given", "wanted"),
    [("operator", "", "envvar"), ("root", "", "cdi"), ("root", "envvar", "envvar")],
)
def test_the_plugin_counts_on_nvidias_runtime_only_where_the_driver_does(source, given, wanted):
    objects = render(driver={"source": source}, devicePlugin={"enabled": True, "allocateBy": given})
    assert variables(objects)["GPUWARDEN_ALLOCATE_BY"] == wanted


def test_null_stands_for_an_empty_map_or_list():
    keys = ("nodeSelector", "affinity", "podLabels", "podAnnotations", "settings", "extraEnv")
    keys += ("podMetadata.labels", "repair.hooks", "serviceMonitor.labels")
    monitor = {"enabled": True}
    nulls = (f"--set={key}=null" for key in keys)
    assert render(*nulls, serviceMonitor=monitor) == render(serviceMonitor=monitor)


@pytest.mark.parametrize(
    ("web", "scheme"), [({}, {}), ({"secretName": "web", "probes": "HTTPS"}, {"scheme": "HTTPS"})]
)
def test_only_readiness_depends_on_the_driver(web, scheme):
    (container,) = pod_spec(render(webConfig=web))["containers"]
    found = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    paths = ("/health", "/health", "/ready")
    assert found == [{"path": path, "port": "metrics"} | scheme for path in paths]


@pytest.mark.parametrize("source", ["gke", "root"])
@pytest.mark.parametrize(
    ("path", "left"),
    [
        ("/run/nvidia-persistenced", ["nvidia-fabricmanager"]),
        ("/var/run/nvidia-fabricmanager/socket", ["nvidia-persistenced"]),
        ("/run", []),
        ("/run/other", ["nvidia-fabricmanager", "nvidia-persistenced"]),
    ],
)
def test_a_daemons_socket_that_the_user_mounts_is_left_alone(source, path, left):
    name = "nvidia-persistenced"
    own = {
        "extraVolumes": [{"name": name, "hostPath": {"path": path}}],
        "extraVolumeMounts": [{"name": name, "mountPath": path}],
    }
    spec = pod_spec(render(driver={"source": source}, **own))
    *ours, _ = spec["containers"][0]["volumeMounts"]
    assert all(each["name"] != name and each["mountPath"] != path for each in ours)
    provided = json.dumps([ours, spec.get("initContainers")])
    assert sorted(set(re.findall(r"run/(nvidia-\w+)", provided))) == left


def test_on_gke_the_driver_is_looked_for_where_it_is_mounted():
    objects = render(driver={"source": "gke"}, devicePlugin={"enabled": True})
    spec, given = pod_spec(objects), variables(objects)
    lists = (spec["volumes"], spec["containers"][0]["volumeMounts"])
    volume, mount = (next(each for each in found if each["name"] == "driver") for found in lists)
    assert given["LD_LIBRARY_PATH"] == f"{mount['mountPath']}/lib64"
    assert given["PATH"].endswith(f":{mount['mountPath']}/bin")
    assert given["GPUWARDEN_DRIVER_DIR"] == volume["hostPath"]["path"]
    assert given["GPUWARDEN_ALLOCATE_BY"] == "nodes"


def test_the_docs_values_for_the_operators_clients_select_the_toolkit_too():
    (example,) = (each for each in EXAMPLES if "serviceMonitor" not in each)
    assert pod_spec(render(**yaml.safe_load(example)))["nodeSelector"] == {
        f"nvidia.com/gpu.deploy.{each}": "true" for each in ("client", "container-toolkit")
    }


@pytest.mark.parametrize("example", [each for each in EXAMPLES if "serviceMonitor" in each])
def test_the_docs_values_reach_the_service_monitor(example):
    values = yaml.safe_load(example)
    monitor, wanted = one(render(**values), "ServiceMonitor"), values["serviceMonitor"]
    assert wanted.get("labels", {}).items() <= monitor["metadata"]["labels"].items()
    assert wanted.get("endpoint", {}).items() <= monitor["spec"]["endpoints"][0].items()


def test_a_packaged_chart_has_the_packages_own_rules_and_dashboards(tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    objects = render(chart=next(tmp_path.glob("*.tgz")), **EVERY_FEATURE)
    files = [
        ASSETS / "rules" / name for name in ("recording.yaml", "alerts.yaml", "job-alerts.yaml")
    ]
    groups = [group for file in files for group in yaml.safe_load(file.read_text())["groups"]]
    assert one(objects, "PrometheusRule")["spec"]["groups"] == groups
    shown = [each for each in objects if "grafana_dashboard" in each["metadata"]["labels"]]
    assert [each["data"] for each in shown] == [
        {f"gpuwarden-{file.name}": file.read_text()}
        for file in sorted(ASSETS.glob("dashboards/*.json"))
    ]


@pytest.mark.parametrize("feature", ["prometheusRule", "dashboards"])
def test_a_copy_without_those_files_says_so(tmp_path, feature):
    copy = shutil.copytree(CHART, tmp_path / "chart", ignore=shutil.ignore_patterns("files"))
    done = helm("template", NAME, copy, f"--set={feature}.enabled=true", check=False)
    assert (done.returncode, "helm package" in done.stderr) == (1, True)
