# gpuwarden's alerts. docs/health.md lists them.
groups:
  - name: gpuwarden-alerts
    rules:
      # A slice repeats its GPU's issues. Those are left out, so that one fault pages once.
      - alert: GpuUnhealthy
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID, reason, action) (
            gpuwarden_health_issue{GPU_I_ID="", action!="none"}
            or on (node_name, gpu, UUID, reason) gpuwarden_health_issue{action!="none"}
          )
        # One slow reading counts as a hang, and should not page.
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node_name }} is unhealthy: {{ $labels.reason }}"
          description: >-
            {{ if eq $labels.action "reset" -}}
            The GPU needs a reset. Run 'gpuwarden reset {{ $labels.gpu }}' on the node.
            If you reset it with another tool, run 'gpuwarden health clear {{ $labels.gpu }}' afterwards.
            {{- else if eq $labels.action "reboot" -}}
            The node needs a reboot. Drain the node and reboot it.
            {{- else -}}
            The GPU needs to be replaced or repaired. If the same GPU returns to service,
            run 'gpuwarden health clear {{ $labels.gpu }}' on the node.
            {{- end }}

      # This uses the timestamp, because the counter starts at 1 and increase() would miss that XID.
      - alert: GpuXid
        expr: |
          time() - max by (cluster, node_name, gpu, UUID, GPU_I_ID, xid) (
            gpuwarden_xid_last_timestamp_seconds
          ) < 600
        labels:
          severity: info
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node_name }} reported XID {{ $labels.xid }}"
          description: "If the GPU is at fault, GpuUnhealthy fires too. If it does not, check the application that was using the GPU."

      - alert: GpuwardenCannotReadGpus
        expr: max by (cluster, node_name) (gpuwarden_source_up{source="nvml"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "gpuwarden cannot read the GPUs on {{ $labels.node_name }}"
          description: "The health of these GPUs is unknown. Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy."

      - alert: GpuwardenSourceDown
        expr: max by (cluster, node_name, source) (gpuwarden_source_up{source!="nvml"}) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "gpuwarden's source {{ $labels.source }} is failing on {{ $labels.node_name }}"
          description: "Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy."

      - alert: GpuwardenOwnersUnknown
        expr: |
          sum by (cluster, node_name, source, reason) (gpuwarden_unresolved_claims{reason!="unconfirmed"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "gpuwarden cannot tell who holds some GPUs on {{ $labels.node_name }}: {{ $labels.reason }}"
          description: "Reports leave out the use of these GPUs. Run 'gpuwarden doctor' on the node, or read the agent's log, for the cause and the remedy."

      - alert: GpuRepairNeedsHelp
        expr: |
          group by (cluster, node_name, gpu, UUID) (
            gpuwarden_auto_reset_given_up
            or (gpuwarden_device_fenced unless on (UUID) gpuwarden_repair_step)
          )
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.node_name }} could not be repaired"
          description: "A reset failed, or the GPU has reached its limit of automatic resets. The agent's log says what to do next."
