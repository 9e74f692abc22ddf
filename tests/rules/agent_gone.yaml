rule_files: [../../src/gpuwarden/assets/rules/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: it fires for a day, whether the target is down or has left service discovery
    interval: 1m
    input_series:
      - series: gpuwarden_source_up{job="any", instance="a", node_name="down", source="nvml"}
        values: 1x4 stale
      - series: up{job="any", instance="a"}
        values: 1x4 0x20
      - series: gpuwarden_source_up{job="other", instance="b", node_name="vanished", source="dcgm"}
        values: 1x4 stale
      - series: up{job="other", instance="b"}
        values: 1x4 stale
      - series: up{job="any", instance="not-an-agent"}
        values: "0x20"
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuwardenAgentGone}
      - eval_time: 10m
        alertname: GpuwardenAgentGone
        exp_alerts: &both
          - exp_labels: {severity: critical, node_name: down}
            exp_annotations: &down
              summary: gpuwarden no longer reports on down
              description: &text The health of its GPUs is unknown, and their alerts have ended without a repair. Check the node, the agent and the scrape. If the node was removed on purpose, silence this alert for a day.
          - exp_labels: {severity: critical, node_name: vanished}
            exp_annotations: {summary: gpuwarden no longer reports on vanished, description: *text}
      - {eval_time: 24h, alertname: GpuwardenAgentGone, exp_alerts: *both}
      - {eval_time: 24h6m, alertname: GpuwardenAgentGone}

  - name: an agent that takes another name and then another address has not gone
    interval: 1m
    input_series:
      - series: gpuwarden_source_up{instance="a", node_name="host", source="nvml"}
        values: 1 stale
      - series: gpuwarden_source_up{instance="a", node_name="n", source="nvml"}
        values: _ 1x8 stale
      - series: gpuwarden_source_up{instance="b", node_name="n", source="nvml"}
        values: _x13 1x20
    alert_rule_test:
      - {eval_time: 9m, alertname: GpuwardenAgentGone}
      - {eval_time: 14m, alertname: GpuwardenAgentGone}
      - {eval_time: 30m, alertname: GpuwardenAgentGone}

  - name: a node that was deleted from Kubernetes is left out, while kube-state-metrics can tell
    interval: 1m
    input_series:
      - series: gpuwarden_source_up{instance="a", node_name="down", source="nvml"}
        values: 1 stale
      - series: kube_node_info{node="down"}
        values: 1x10 stale
      - series: gpuwarden_source_up{instance="b", node_name="vanished", source="nvml"}
        values: 1 stale
      - series: kube_node_info{node="vanished"}
        values: 1 1 stale
    alert_rule_test:
      - eval_time: 10m
        alertname: GpuwardenAgentGone
        exp_alerts:
          - {exp_labels: {severity: critical, node_name: down}, exp_annotations: *down}
      - {eval_time: 20m, alertname: GpuwardenAgentGone, exp_alerts: *both}
