"""What the Prometheus Operator makes of a ServiceMonitor, for a Prometheus without discovery."""

import re

_POD_LABELS = {
    "namespace": "__meta_kubernetes_namespace",
    "pod": "__meta_kubernetes_pod_name",
    "container": "__meta_kubernetes_pod_container_name",
    "service": "__meta_kubernetes_service_name",
    "job": "__meta_kubernetes_service_name",
}


def scrape_config(monitor, release):
    (endpoint,) = monitor["spec"]["endpoints"]
    stamps = [{"source_labels": [meta], "target_label": name} for name, meta in _POD_LABELS.items()]
    stamps.append({"target_label": "endpoint", "replacement": endpoint["port"]})
    return {
        "job_name": f"serviceMonitor/{monitor['metadata']['name']}",
        "honor_labels": endpoint.get("honorLabels", False),
        "scrape_interval": endpoint["interval"],
        "static_configs": list(_targets(monitor, endpoint["port"], release)),
        # The operator's own come first.
        "relabel_configs": stamps + _in_snake_case(endpoint["relabelings"]),
        "metric_relabel_configs": _in_snake_case(endpoint.get("metricRelabelings", ())),
    }


def _in_snake_case(steps):
    return [
        {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in step.items()}
        for step in steps
    ]


def _targets(monitor, port_name, release):
    """List the targets in the cluster's EndpointSlices, which carry their Service's labels."""
    pods = {pod["metadata"]["name"]: pod for pod in release.pods()}
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    for group in release.get("endpointslices"):
        labels = group["metadata"]["labels"]
        if not wanted <= labels.items():
            continue
        (port,) = (each["port"] for each in group["ports"] if each["name"] == port_name)
        for member in group["endpoints"]:
            pod = pods[member["targetRef"]["name"]]
            yield {
                "targets": [f"{member['addresses'][0]}:{port}"],
                "labels": {
                    "__meta_kubernetes_namespace": pod["metadata"]["namespace"],
                    "__meta_kubernetes_pod_name": pod["metadata"]["name"],
                    "__meta_kubernetes_pod_container_name": pod["spec"]["containers"][0]["name"],
                    "__meta_kubernetes_pod_node_name": pod["spec"]["nodeName"],
                    "__meta_kubernetes_service_name": labels["kubernetes.io/service-name"],
                },
            }
