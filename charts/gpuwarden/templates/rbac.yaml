{{- include "gpuwarden.check" . -}}
{{- define "gpuwarden.grant" -}}
{{- $name := print (include "gpuwarden.clusterName" .top) (.suffix | default "") -}}
{{- $metadata := dict "name" $name "labels" (include "gpuwarden.labels" .top | fromYaml) -}}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ quote $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "gpuwarden.serviceAccount" .top | quote }}
    namespace: {{ quote .top.Release.Namespace }}
{{- end -}}

{{- if .Values.rbac.create }}
{{- with include "gpuwarden.clusterRules" . }}
{{- include "gpuwarden.grant" (dict "top" $ "kind" "ClusterRole" "rules" .) }}
{{- end }}
{{- with include "gpuwarden.namespaceRules" . }}
{{- include "gpuwarden.grant" (dict "top" $ "kind" "Role" "namespace" $.Release.Namespace "suffix" ".fences" "rules" .) }}
{{- end }}
{{- if .Values.nodeEvents.enabled }}
{{- /* A node has no namespace, so its events go in default. */}}
{{- $rules := `- {apiGroups: [""], resources: [events], verbs: [create]}` }}
{{- include "gpuwarden.grant" (dict "top" . "kind" "Role" "namespace" "default" "rules" $rules) }}
{{- end }}
{{- end }}
