{{- if .Values.dashboards.enabled }}
{{- $dashboards := .Values.dashboards }}
{{- $files := .Files.Glob "files/dashboards/*.json" }}
{{- if not $files }}
{{- fail "files/dashboards is missing; it is a link into the repository, so copy the chart with 'helm package'" }}
{{- end }}
{{- range $path, $_ := $files }}
{{- $suffix := print "-dashboard-" (base $path | trimSuffix ".json") }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuwarden.metadata" (dict "top" $ "suffix" $suffix "namespace" $dashboards.namespace "labels" $dashboards.labels) | nindent 2 }}
  {{- with $dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  # The sidecar puts every ConfigMap's files in one folder, where another node.json may exist.
  gpuwarden-{{ base $path }}: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
