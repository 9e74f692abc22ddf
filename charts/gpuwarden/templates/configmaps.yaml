{{- include "gpuwarden.check" . -}}
{{- with .Values.counters }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuwarden.metadata" (dict "top" $ "suffix" "-counters") | nindent 2 }}
data:
  counters.csv: {{ toJson . }}
{{- end }}
{{- with .Values.repair.hooks }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuwarden.metadata" (dict "top" $ "suffix" "-hooks") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
{{- with include "gpuwarden.scripts" . | fromYaml }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuwarden.metadata" (dict "top" $ "suffix" "-scripts") | nindent 2 }}
data: {{ toJson . }}
{{- end }}
