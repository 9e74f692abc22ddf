# gpuwarden's alerts. docs/health-alerts.md lists them.
#
# The annotations look up an issue's sentence and its owners. As labels, those would make a new
# alert of each change. Every value enters a query through %q, so that it stays text.
groups:
  - name: gpuwarden-alerts
    rules:
      # A slice repeats its GPU's issues. Those are left out, so that one fault pages once.
      # A missing GPU has pci_bus_id instead of gpu.
      - alert: GpuUnhealthy
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID, pci_bus_id, reason, action) (
            gpuwarden_health_issue{GPU_I_ID="", action=~"reset|reboot|replace"}
            or on (cluster, UUID, reason) gpuwarden_health_issue{action=~"reset|reboot|replace"}
          )
        # One slow reading counts as a hang, and should not page.
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ or $labels.gpu $labels.pci_bus_id }} on {{ $labels.node_name }} is unhealthy: {{ $labels.reason }}"
          # An agent of an earlier release serves no sentence.
          description: &sentence_of_device >-
            {{ $issue := printf "cluster=%q, node_name=%q, gpu=%q, UUID=%q, GPU_I_ID=%q, pci_bus_id=%q, reason=%q"
            $labels.cluster $labels.node_name $labels.gpu $labels.UUID $labels.GPU_I_ID $labels.pci_bus_id $labels.reason -}}
            {{ with printf "topk(1, timestamp(gpuwarden_health_issue_info{%s}))" $issue | query -}}
            {{ . | first | label "message" }}
            {{- else -}}
            {{ if eq $labels.action "reset" -}}
            The GPU needs a reset. Run 'gpuwarden reset {{ $labels.gpu }}' on the node.
            If you reset it with another tool, run 'gpuwarden health clear {{ $labels.gpu }}' afterwards.
            {{- else if eq $labels.action "reboot" -}}
            The node needs a reboot. Drain the node and reboot it.
            {{- else if eq $labels.action "replace" -}}
            The GPU needs to be replaced or repaired. If the same GPU returns to service,
            run 'gpuwarden health clear {{ or $labels.gpu $labels.pci_bus_id }}' on the node.
            {{- else -}}
            Run 'gpuwarden status' on the node for the cause and the remedy.
            {{- end }}
            {{- end }}
          # A fault often ends its job before the alert fires, so this looks back. The agent is
          # found by its target, since a device in a pod can have another node_name.
          owners: &owners >-
            {{ $issue := printf "gpuwarden_node_issue{cluster=%q, node_name=%q, reason=%q}"
            $labels.cluster $labels.node_name $labels.reason -}}
            {{ $devices := "" -}}
            {{ if or $labels.gpu $labels.pci_bus_id -}}
            {{ $device := printf "gpu=%q, UUID=%q" $labels.gpu $labels.UUID -}}
            {{ $devices = $device -}}
            {{ with $labels.GPU_I_ID }}{{ $devices = printf "%s, GPU_I_ID=~%q" $device (print "|" .) }}{{ end -}}
            {{ $own := printf "cluster=%q, node_name=%q, %s, GPU_I_ID=%q" $labels.cluster $labels.node_name $device $labels.GPU_I_ID -}}
            {{ $issue = printf "gpuwarden_health_issue{%s, reason=%q}" $own $labels.reason -}}
            {{ with $labels.xid }}{{ $issue = printf "gpuwarden_xid_last_timestamp_seconds{%s, xid=%q}" $own . }}{{ end -}}
            {{ end -}}
            {{ range printf "topk(1, %s)" $issue | query -}}
            {{ $held := printf "cluster=%q, job=%q, instance=%q, %s" $labels.cluster (label "job" .) (label "instance" .) $devices -}}
            {{ $hit := "%[1]s or last_over_time((last_over_time(%[1]s[90s]) and on () %[2]s)[1h:30s])" -}}
            {{ if $labels.xid }}{{ $hit = print "%[1]s @ " (printf "%.3f" (value .)) }}{{ end -}}
            {{ $jobs := printf $hit (printf `gpuwarden_owner_info{job_id!="", %s}` $held) $issue -}}
            {{ $pods := printf $hit (printf `gpuwarden_owner_info{source="kubelet", %s}` $held) $issue -}}
            {{ $jobs = printf "group by (job_id, user) (%s)" $jobs -}}
            {{ $pods = printf `label_replace(%s, "namespace", "$1", "exported_namespace", "(.+)")` $pods -}}
            {{ $pods = printf `group by (namespace, pod) (label_replace(%s, "pod", "$1", "exported_pod", "(.+)"))` $pods -}}
            {{ $both := printf `label_join(%s or %s, "order", "/", "namespace", "pod", "job_id")` $jobs $pods -}}
            {{ range $i, $owner := query $both | sortByLabel "order" -}}
            {{ if lt $i 20 -}}
            {{ if $i }}, {{ end -}}
            {{ with label "job_id" $owner }}job {{ . }}{{ with label "user" $owner }} of {{ . }}{{ end -}}
            {{ else }}pod {{ label "namespace" $owner }}/{{ label "pod" $owner }}{{ end -}}
            {{ else if eq $i 20 }} and more{{ end -}}
            {{ else }}none known{{ end -}}
            {{ end }}

      - alert: GpuNeedsInspection
        expr: |
          max by (cluster, node_name, gpu, UUID, GPU_I_ID, pci_bus_id, reason, action) (
            gpuwarden_health_issue{GPU_I_ID="", action="inspect"}
            or on (cluster, UUID, reason) gpuwarden_health_issue{action="inspect"}
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "GPU {{ or $labels.gpu $labels.pci_bus_id }} on {{ $labels.node_name }} needs inspection: {{ $labels.reason }}"
          description: *sentence_of_device
          owners: *owners

      - alert: GpuNodeUnhealthy
        expr: max by (cluster, node_name, reason, action) (gpuwarden_node_issue{action=~"reset|reboot|replace"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The GPU node {{ $labels.node_name }} is unhealthy: {{ $labels.reason }}"
          description: &sentence_of_node >-
            {{ with printf "topk(1, timestamp(gpuwarden_node_issue_info{cluster=%q, node_name=%q, reason=%q}))"
            $labels.cluster $labels.node_name $labels.reason | query -}}
            {{ . | first | label "message" }}
            {{- else -}}
            Run 'gpuwarden status' on the node for the cause and the remedy.
            {{- end }}
          owners: *owners

      - alert: GpuNodeNeedsInspection
        expr: max by (cluster, node_name, reason, action) (gpuwarden_node_issue{action="inspect"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The GPU node {{ $labels.node_name }} needs inspection: {{ $labels.reason }}"
          description: *sentence_of_node
          owners: *owners

      # This uses the timestamp, because the counter starts at 1 and increase() would miss that XID.
      - alert: GpuXid
        expr: |
          time() - max by (cluster, node_name, gpu, UUID, GPU_I_ID, pci_bus_id, xid) (
            gpuwarden_xid_last_timestamp_seconds
          ) < 600
        labels:
          severity: info
        annotations:
          summary: "GPU {{ or $labels.gpu $labels.pci_bus_id }} on {{ $labels.node_name }} reported XID {{ $labels.xid }}"
          description: "If the GPU is at fault, GpuUnhealthy fires too. If it does not, check the application that was using the GPU."
          owners: *owners

      # With --dcgm-only there is no source nvml, and DCGM reads the GPUs.
      - alert: GpuwardenCannotReadGpus
        expr: |
          (
            max by (cluster, node_name) (gpuwarden_source_up{source="nvml"})
            or max by (cluster, node_name) (gpuwarden_source_up{source="dcgm"})
          ) == 0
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

      - alert: GpuQuarantineHeldBack
        expr: |
          group by (cluster, node_name, reason) (gpuwarden_automation_held_back{reason!="paused"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Something unhealthy on {{ $labels.node_name }} is neither fenced nor repaired: {{ $labels.reason }}"
          description: "New work can still land on it. With the reason limit, too many nodes are fenced already: check that their faults are real before you raise --quarantine-limit. 'gpuwarden status' on the node gives the cause."

      - alert: GpuFenceFailing
        expr: group by (cluster, node_name) (gpuwarden_source_up{source="fence"} == 0)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "gpuwarden cannot set or lift its fence on {{ $labels.node_name }}"
          description: "New work may land on an unhealthy GPU, or stay off a repaired one. 'gpuwarden status' on the node gives the cause."

      - alert: GpuAutomationPaused
        expr: group by (cluster) (gpuwarden_automation_paused)
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "gpuwarden's automatic fences and repairs have been paused for an hour"
          description: "Meanwhile new work can land on unhealthy GPUs. Resume the automation once the reason for the pause has gone."

  # A group of its own, since it reads a day of samples.
  - name: gpuwarden-agents
    interval: 1m
    rules:
      # The driver's series ends when the target is down, when it has left service discovery, and
      # when the agent has stalled. An agent may come back at another address or under another
      # name, so a target counts as present while any node_name that it has had is served.
      # The last part leaves out a node that kube-state-metrics has stopped listing.
      - alert: GpuwardenAgentGone
        expr: |
          group by (cluster, node_name) (
            last_over_time(gpuwarden_source_up{source=~"nvml|dcgm"}[1d])
            unless on (cluster, job, instance) (
              last_over_time(gpuwarden_source_up{source=~"nvml|dcgm"}[1d])
              and on (cluster, node_name) gpuwarden_source_up{source=~"nvml|dcgm"}
            )
          )
          unless on (cluster, node_name) label_replace(
            (last_over_time(kube_node_info[1d]) unless on (cluster, node) kube_node_info)
            and on (cluster) kube_node_info,
            "node_name", "$1", "node", "(.+)"
          )
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "gpuwarden no longer reports on {{ $labels.node_name }}"
          description: "The health of its GPUs is unknown, and their alerts have ended without a repair. Check the node, the agent and the scrape. If the node was removed on purpose, silence this alert for a day."
