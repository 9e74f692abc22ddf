rule_files: [../../src/gpuwarden/assets/rules/alerts.yaml]
evaluation_interval: 30s
tests:
  - name: a first XID fires, though its series starts with it, and a later one fires again
    interval: 30s
    input_series:
      - series: gpuwarden_xid_last_timestamp_seconds{node_name="n", gpu="0", UUID="a", xid="31"}
        values: _x4 110x36 1200x4
    alert_rule_test:
      - {eval_time: 90s, alertname: GpuXid}
      - eval_time: 2m
        alertname: GpuXid
        exp_alerts: &xid
          - exp_labels: {severity: info, node_name: "n", gpu: "0", UUID: a, xid: "31"}
            exp_annotations:
              summary: GPU 0 on n reported XID 31
              owners: none known
              description: If the GPU is at fault, GpuUnhealthy fires too. If it does not, check the application that was using the GPU.
      - {eval_time: 13m, alertname: GpuXid}
      - {eval_time: 21m, alertname: GpuXid, exp_alerts: *xid}

  - name: a GPU's fault pages once, a slice's own too, and a passing one not at all
    interval: 30s
    input_series:
      - series: gpuwarden_health_issue{node_name="n", gpu="0", UUID="a", reason="xid_48", action="reset"}
        values: 1x6 stale
      - series: gpuwarden_health_issue{node_name="n", gpu="0", UUID="a", GPU_I_ID="1", reason="xid_48", action="reset"}
        values: 1x6 stale
      - series: gpuwarden_health_issue{node_name="n", gpu="1", UUID="b", GPU_I_ID="2", reason="xid_95", action="reset"}
        values: 1x6 stale
      - series: gpuwarden_health_issue{node_name="n", gpu="2", UUID="c", reason="recovery_action", action="none"}
        values: 1x6
      - series: gpuwarden_health_issue{node_name="n", gpu="3", UUID="d", reason="hung", action="reset"}
        values: _x4 1 stale
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node_name: "n", gpu: "0", UUID: a, reason: xid_48, action: reset}
            exp_annotations:
              summary: "GPU 0 on n is unhealthy: xid_48"
              owners: none known
              description: The GPU needs a reset. Run 'gpuwarden reset 0' on the node. If you reset it with another tool, run 'gpuwarden health clear 0' afterwards.
          - exp_labels: {severity: critical, node_name: "n", gpu: "1", UUID: b, GPU_I_ID: "2", reason: xid_95, action: reset}
            exp_annotations:
              summary: "GPU 1 on n is unhealthy: xid_95"
              owners: none known
              description: The GPU needs a reset. Run 'gpuwarden reset 1' on the node. If you reset it with another tool, run 'gpuwarden health clear 1' afterwards.
      - {eval_time: 4m, alertname: GpuUnhealthy}

  - name: without a sentence, as from an earlier release, the description gives the action's remedy
    interval: 1m
    input_series:
      - series: gpuwarden_health_issue{node_name="n", gpu="0", UUID="a", reason="xid_79", action="reboot"}
        values: 1x3
      - series: gpuwarden_health_issue{node_name="n", gpu="1", UUID="b", reason="xid_64", action="replace"}
        values: 1x3
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuUnhealthy
        exp_alerts:
          - exp_labels: {severity: critical, node_name: "n", gpu: "0", UUID: a, reason: xid_79, action: reboot}
            exp_annotations:
              summary: "GPU 0 on n is unhealthy: xid_79"
              owners: none known
              description: The node needs a reboot. Drain the node and reboot it.
          - exp_labels: {severity: critical, node_name: "n", gpu: "1", UUID: b, reason: xid_64, action: replace}
            exp_annotations:
              summary: "GPU 1 on n is unhealthy: xid_64"
              owners: none known
              description: The GPU needs to be replaced or repaired. If the same GPU returns to service, run 'gpuwarden health clear 1' on the node.

  - name: the agent's own failures
    interval: 1m
    input_series:
      - series: gpuwarden_source_up{node_name="n", source="nvml"}
        values: 0x20
      - series: gpuwarden_source_up{node_name="n", source="kubelet"}
        values: 1x20
      - series: gpuwarden_source_up{node_name="n", source="slurm"}
        values: 0x20
      - series: gpuwarden_unresolved_claims{node_name="n", source="slurm", reason="no_map"}
        values: 2x20
      - series: gpuwarden_unresolved_claims{node_name="n", source="slurm", reason="unconfirmed"}
        values: 1x20
      - series: gpuwarden_unresolved_claims{node_name="n", source="slurm", reason="conflict"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 4m, alertname: GpuwardenCannotReadGpus}
      - eval_time: 5m
        alertname: GpuwardenCannotReadGpus
        exp_alerts:
          - exp_labels: {severity: critical, node_name: "n"}
            exp_annotations:
              summary: gpuwarden cannot read the GPUs on n
              description: The health of these GPUs is unknown. Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy.
      - eval_time: 10m
        alertname: GpuwardenSourceDown
        exp_alerts:
          - exp_labels: {severity: warning, node_name: "n", source: slurm}
            exp_annotations:
              summary: gpuwarden's source slurm is failing on n
              description: Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy.
      - eval_time: 15m
        alertname: GpuwardenOwnersUnknown
        exp_alerts:
          - exp_labels: {severity: warning, node_name: "n", source: slurm, reason: no_map}
            exp_annotations:
              summary: "gpuwarden cannot tell who holds some GPUs on n: no_map"
              description: Reports leave out the use of these GPUs. Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy.

  - name: DCGM pages only where it is the one source of the GPUs' values
    interval: 1m
    input_series:
      - series: gpuwarden_source_up{node_name="only", source="dcgm"}
        values: 0x6
      - series: gpuwarden_source_up{node_name="beside", source="dcgm"}
        values: 0x6
      - series: gpuwarden_source_up{node_name="beside", source="nvml"}
        values: 1x6
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuwardenCannotReadGpus
        exp_alerts:
          - exp_labels: {severity: critical, node_name: only}
            exp_annotations:
              summary: gpuwarden cannot read the GPUs on only
              description: The health of these GPUs is unknown. Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy.

  - name: a GPU that stays fenced pages, and one that is being repaired does not
    interval: 1m
    input_series:
      - series: gpuwarden_device_fenced{node_name="n", gpu="0", UUID="a"}
        values: 1x5
      - series: gpuwarden_device_fenced{node_name="n", gpu="0", UUID="a", GPU_I_ID="1"}
        values: 1x5
      - series: gpuwarden_device_fenced{node_name="n", gpu="1", UUID="b"}
        values: 1x5
      - series: gpuwarden_repair_step{node_name="n", gpu="1", UUID="b", step="wait"}
        values: 1x5
      - series: gpuwarden_auto_reset_given_up{node_name="n", gpu="2", UUID="c"}
        values: 1x5
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuRepairNeedsHelp
        exp_alerts:
          - exp_labels: {severity: critical, node_name: "n", gpu: "0", UUID: a}
            exp_annotations:
              summary: GPU 0 on n could not be repaired
              description: &help A reset failed, or the GPU has reached its limit of automatic resets. The agent's log says what to do next.
          - exp_labels: {severity: critical, node_name: "n", gpu: "2", UUID: c}
            exp_annotations: {summary: GPU 2 on n could not be repaired, description: *help}

  - name: the fleet's limit and a failing fence page, and a pause only warns, once and late
    interval: 1m
    input_series:
      - series: gpuwarden_automation_held_back{node_name="a", reason="limit"}
        values: 1x70
      - series: gpuwarden_automation_held_back{node_name="b", reason="paused"}
        values: 1x70
      - series: gpuwarden_automation_paused{node_name="b"}
        values: 1x70
      - series: gpuwarden_automation_paused{node_name="c"}
        values: 1x70
      - series: gpuwarden_source_up{node_name="c", source="fence"}
        values: 0x70
    alert_rule_test:
      - eval_time: 2m
        alertname: GpuQuarantineHeldBack
        exp_alerts:
          - exp_labels: {severity: critical, node_name: a, reason: limit}
            exp_annotations:
              summary: "Something unhealthy on a is neither fenced nor repaired: limit"
              description: "New work can still land on it. With the reason limit, too many nodes are fenced already: check that their faults are real before you raise --quarantine-limit. 'gpuwarden status' on the node gives the cause."
      - eval_time: 2m
        alertname: GpuFenceFailing
        exp_alerts:
          - exp_labels: {severity: critical, node_name: c}
            exp_annotations:
              summary: gpuwarden cannot set or lift its fence on c
              description: New work may land on an unhealthy GPU, or stay off a repaired one. 'gpuwarden status' on the node gives the cause.
      - {eval_time: 50m, alertname: GpuAutomationPaused}
      - eval_time: 65m
        alertname: GpuAutomationPaused
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: gpuwarden's automatic fences and repairs have been paused for an hour
              description: Meanwhile new work can land on unhealthy GPUs. Resume the automation once the reason for the pause has gone.
