{{- if .Values.prometheusRule.enabled -}}
{{- $groups := list -}}
{{- $names := list "recording" -}}
{{- if .Values.prometheusRule.alerts }}{{ $names = append $names "alerts" }}{{ end -}}
{{- if .Values.prometheusRule.jobAlerts }}{{ $names = append $names "job-alerts" }}{{ end -}}
{{- range $names -}}
{{- $file := $.Files.Get (printf "files/rules/%s.yaml" .) | required "files/rules is missing; it is a link into the repository, so copy the chart with 'helm package'" -}}
{{- $groups = concat $groups (fromYaml $file).groups -}}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuwarden.metadata" (dict "top" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
