{{- if .Values.serviceMonitor.enabled -}}
{{- $monitor := .Values.serviceMonitor -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpuwarden.metadata" (dict "top" . "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwarden.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ quote $monitor.interval }}
      honorLabels: true
      relabelings:
        # Use the node as the instance, so that a new pod continues the old pod's series.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        # These labels name the agent's own pod, and would be mistaken for the GPU's owner.
        - {action: labeldrop, regex: namespace|pod|container}
        {{- with $monitor.relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $monitor.metricRelabelings }}
      metricRelabelings:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $monitor.endpoint }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
{{- end }}
