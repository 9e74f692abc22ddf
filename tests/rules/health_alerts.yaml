rule_files: [../../src/gpuwarden/assets/rules/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a GPU's alert names the owners that it hit, and stays one alert while they come and go
    interval: 30s
    input_series:
      - series: gpuwarden_health_issue{instance="i", node_name="n", gpu="0", UUID="a", reason="xid_48", action="reset"}
        values: _x10 1x10
      - series: gpuwarden_health_issue_info{instance="i", node_name="n", gpu="0", UUID="a", reason="xid_48", message="It broke; reset it."}
        values: _x10 1x10
      # Job 1 ended long before the fault, and job 2 died of it.
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="1", source="slurm", job_id="1", user="ann"}
        values: 1 1 stale
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="1", source="slurm", job_id="2", user="bob"}
        values: _x4 1x5 stale
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="2", source="kubelet", namespace="ml", pod="web", container="a"}
        values: _x11 1x9
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="2", source="kubelet", namespace="ml", pod="web", container="b"}
        values: _x11 1x9
      # Neither a process of the host nor another GPU's job is named.
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="3", source="process"}
        values: 1x20
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="1", UUID="b", source="slurm", job_id="3"}
        values: 1x20
    alert_rule_test:
      - {eval_time: 5m30s, alertname: GpuUnhealthy}
      - eval_time: 6m
        alertname: GpuUnhealthy
        exp_alerts: &hit
          - exp_labels: {severity: critical, node_name: "n", gpu: "0", UUID: a, reason: xid_48, action: reset}
            exp_annotations:
              summary: "GPU 0 on n is unhealthy: xid_48"
              description: It broke; reset it.
              owners: job 2 of bob, pod ml/web
      - {eval_time: 10m, alertname: GpuUnhealthy, exp_alerts: *hit}
      - {eval_time: 10m, alertname: GpuNeedsInspection}

  - name: inspect warns and does not page, and a slice's alert leaves out the other slices' owners
    interval: 1m
    input_series:
      - series: gpuwarden_health_issue{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="1", reason="xid_159", action="inspect"}
        values: 1x3
      - series: gpuwarden_health_issue_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="1", reason="xid_159", message="Look at it."}
        values: 1x3
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="1", source="job_files", job_id="1"}
        values: 1x3
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", GPU_I_ID="11", source="job_files", job_id="2"}
        values: 1x3
    alert_rule_test:
      - {eval_time: 2m, alertname: GpuUnhealthy}
      - eval_time: 2m
        alertname: GpuNeedsInspection
        exp_alerts:
          - exp_labels: {severity: warning, node_name: "n", gpu: "0", UUID: a, GPU_I_ID: "1", reason: xid_159, action: inspect}
            exp_annotations: {summary: "GPU 0 on n needs inspection: xid_159", description: Look at it., owners: job 1}

  - name: each missing GPU has its own alert and sentence
    interval: 1m
    input_series:
      - series: gpuwarden_health_issue{instance="i", node_name="n", pci_bus_id="A", reason="missing", action="reboot"}
        values: 1x3
      - series: gpuwarden_health_issue_info{instance="i", node_name="n", pci_bus_id="A", reason="missing", message="A is gone."}
        values: 1x3
      - series: gpuwarden_health_issue{instance="i", node_name="n", pci_bus_id="B", reason="missing", action="reboot"}
        values: 1x3
      - series: gpuwarden_health_issue_info{instance="i", node_name="n", pci_bus_id="B", reason="missing", message="B is gone."}
        values: 1x3
      - series: gpuwarden_xid_last_timestamp_seconds{instance="i", node_name="n", pci_bus_id="B", xid="79"}
        values: 10x3
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", source="slurm", job_id="1"}
        values: 1x3
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node_name: "n", pci_bus_id: A, reason: missing, action: reboot}
            exp_annotations: {summary: "GPU A on n is unhealthy: missing", description: A is gone., owners: none known}
          - exp_labels: {severity: critical, node_name: "n", pci_bus_id: B, reason: missing, action: reboot}
            exp_annotations: {summary: "GPU B on n is unhealthy: missing", description: B is gone., owners: none known}
      - eval_time: 2m
        alertname: GpuXid
        exp_alerts:
          - exp_labels: {severity: info, node_name: "n", pci_bus_id: B, xid: "79"}
            exp_annotations:
              summary: GPU B on n reported XID 79
              description: &xid If the GPU is at fault, GpuUnhealthy fires too. If it does not, check the application that was using the GPU.
              owners: none known

  - name: an XID names who held the device at that moment
    interval: 1m
    input_series:
      - series: gpuwarden_xid_last_timestamp_seconds{instance="i", node_name="n", gpu="0", UUID="a", xid="31"}
        values: _x2 90x5
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", source="slurm", job_id="1"}
        values: 1 1 stale
      - series: gpuwarden_owner_info{instance="i", node_name="n", gpu="0", UUID="a", source="slurm", job_id="2"}
        values: _x2 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuXid
        exp_alerts:
          - exp_labels: {severity: info, node_name: "n", gpu: "0", UUID: a, xid: "31"}
            exp_annotations: {summary: GPU 0 on n reported XID 31, description: *xid, owners: job 1}

  - name: a node's alerts name all its owners and no other cluster's, and odd names stay text
    interval: 1m
    input_series:
      - series: gpuwarden_node_issue{cluster="c", instance="i", node_name="n\"} or x{", reason="nvswitch_error", action="reboot"}
        values: 1x3
      - series: gpuwarden_node_issue_info{cluster="c", instance="i", node_name="n\"} or x{", reason="nvswitch_error", message="A switch {{ broke }}."}
        values: 1x3
      - series: gpuwarden_node_issue{cluster="d", instance="i", node_name="m", reason="fewer_gpus_than_before", action="inspect"}
        values: 1x3
      - series: gpuwarden_node_issue{cluster="d", instance="i", node_name="m", reason="too_few_gpus", action="none"}
        values: 1x3
      - series: gpuwarden_owner_info{cluster="c", instance="i", node_name="worker-0", gpu="0", UUID="a", source="job_files", job_id="{{ 1 }} %s $1 \"\\"}
        values: 1x3
      - series: gpuwarden_owner_info{cluster="c", instance="i", node_name="worker-0", gpu="1", UUID="b", source="kubelet", namespace="ml", pod="web"}
        values: 1x3
      # Without honor_labels, namespace and pod are the agent's own.
      - series: gpuwarden_owner_info{cluster="d", instance="i", node_name="m", gpu="0", UUID="c", source="kubelet", namespace="mon", pod="agent", exported_namespace="ml", exported_pod="db"}
        values: 1x3
      - series: gpuwarden_owner_info{cluster="d", instance="i", node_name="m", gpu="1", UUID="d", source="process", namespace="mon", pod="agent"}
        values: 1x3
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuNodeUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, cluster: c, node_name: 'n"} or x{', reason: nvswitch_error, action: reboot}
            exp_annotations:
              summary: 'The GPU node n"} or x{ is unhealthy: nvswitch_error'
              description: A switch {{ broke }}.
              owners: 'job {{ 1 }} %s $1 "\, pod ml/web'
      - eval_time: 2m
        alertname: GpuNodeNeedsInspection
        exp_alerts:
          - exp_labels: {severity: warning, cluster: d, node_name: m, reason: fewer_gpus_than_before, action: inspect}
            exp_annotations:
              summary: "The GPU node m needs inspection: fewer_gpus_than_before"
              description: Run 'gpuwarden status' on the node for the cause and the remedy.
              owners: pod ml/db
