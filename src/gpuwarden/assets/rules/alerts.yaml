# gpuwarden's alerts. docs/health.md lists them.
groups:
  - name: gpuwarden-alerts
    rules:
      # A slice repeats its GPU's issues, and should not page for them again.
      - alert: GpuUnhealthy
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID, reason, action) (
            gpuwarden_health_issue{GPU_I_ID="", action!="none"}
            or on (node_name, gpu, UUID, reason) gpuwarden_health_issue{action!="none"}
          )
        # Outlasts one slow reading, which counts as a hang.
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node_name }} is unhealthy: {{ $labels.reason }}"
          description: "The remedy is {{ $labels.action }}. 'gpuwarden reset {{ $labels.gpu }}' does a reset; after any other but a reboot, run 'gpuwarden health clear {{ $labels.gpu }}'."

      # By the timestamp, since increase() misses the first XID: its counter is born at 1.
      - alert: GpuXid
        expr: |
          time() - max by (cluster, node_name, gpu, UUID, GPU_I_ID, xid) (
            gpuwarden_xid_last_timestamp_seconds
          ) < 600
        labels:
          severity: info
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node_name }} had XID {{ $labels.xid }}"
          description: "If the GPU is at fault, GpuUnhealthy fires too. Otherwise look at the application."

      - alert: GpuwardenCannotReadGpus
        expr: max by (cluster, node_name) (gpuwarden_source_up{source="nvml"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The GPUs of {{ $labels.node_name }} cannot be read"
          description: "Their health is unknown. The agent's log has the cause and the remedy."

      - alert: GpuwardenSourceDown
        expr: max by (cluster, node_name, source) (gpuwarden_source_up{source!="nvml"}) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.source }} is failing for gpuwarden on {{ $labels.node_name }}"
          description: "The agent's log has the cause and the remedy."

      - alert: GpuwardenOwnersUnknown
        expr: |
          sum by (cluster, node_name, source, reason) (gpuwarden_unresolved_claims{reason!="unconfirmed"}) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Some GPUs of {{ $labels.node_name }} have no known owner: {{ $labels.reason }}"
          description: "Their use is not accounted. The agent's log has the cause and the remedy."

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
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node_name }} could not be repaired"
          description: "A reset failed, or it has had too many. The agent's log says what to do next."
