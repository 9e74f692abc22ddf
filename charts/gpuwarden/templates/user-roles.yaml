{{- /* Roles for the users of 'gpuwarden cluster'. The chart binds nobody to them. */ -}}
{{- include "gpuwarden.check" . -}}
{{- if .Values.rbac.create }}
{{- $name := include "gpuwarden.clusterName" . }}
{{- if .Values.repair.requests }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ print $name ".request-repairs" | quote }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  {{- /* Without gpurepairs/status, so that a user cannot forge a result. */}}
  - {apiGroups: [gpuwarden.io], resources: [gpurepairs], verbs: [get, list, watch, create, patch, delete]}
{{- end }}
{{- if or .Values.repair.requests (.Values.nodeSummary).enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ print $name ".pause" | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
rules:
  {{- /* Other ConfigMaps here hold scripts that run as root. A right to create one name works only
  through server-side apply. */}}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuwarden-pause], verbs: [get, create, patch, delete]}
{{- end }}
{{- end }}
