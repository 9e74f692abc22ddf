{{/* A Service's name has no dots and begins with a letter, unlike a release's. */}}
{{- define "gpuwarden.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gpuwarden" .Release.Name) (contains "gpuwarden" .Release.Name) -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = print "gpuwarden-" .Release.Name }}{{ end -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 63 | trimAll "-" -}}
{{- end -}}

{{- define "gpuwarden.selector" -}}
app.kubernetes.io/name: gpuwarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gpuwarden.labels" -}}
{{ include "gpuwarden.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | quote }}
{{- end -}}

{{/* Takes "top", and optionally a name's "suffix", a "namespace" and more "labels". */}}
{{- define "gpuwarden.metadata" -}}
name: {{ print (include "gpuwarden.name" .top) (.suffix | default "") | quote }}
namespace: {{ .namespace | default .top.Release.Namespace | quote }}
labels:
  {{- merge (include "gpuwarden.labels" .top | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{- define "gpuwarden.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "gpuwarden.name" .) -}}
{{- end -}}

{{- define "gpuwarden.image" -}}
{{- $image := .Values.image -}}
{{- if contains ":" (base $image.repository) }}{{ fail "image.repository ends in a tag; move the tag to image.tag" }}{{ end -}}
{{- required "image.repository is empty; build an image from the Dockerfile, push it, and name it here" $image.repository -}}
{{- if $image.digest -}}
@{{ $image.digest }}
{{- else -}}
:{{ $image.tag | default (print .Chart.AppVersion (ternary "-dcgm" "" .Values.dcgm.enabled)) }}
{{- end -}}
{{- end -}}

{{- define "gpuwarden.probe" -}}
{{- $web := .top.Values.webConfig -}}
{{- if not $web.secretName -}}
httpGet: {path: {{ .path }}, port: metrics}
{{- else if eq $web.probes "HTTPS" -}}
httpGet: {path: {{ .path }}, port: metrics, scheme: HTTPS}
{{- else if eq .path "/health" -}}
{{- /* The kubelet has no access to /health here, so the container tests the device file itself. */ -}}
exec:
  command:
    - python
    - -IS
    - -c
    - |
      import os, socket, sys
      socket.create_connection(("127.0.0.1", {{ int .top.Values.port }})).close()
      device, mark = "/dev/nvidiactl", "/tmp/nvidiactl-was-granted"
      if os.access(device, os.R_OK | os.W_OK):
          open(mark, "a").close()
      elif os.path.exists(device) and os.path.exists(mark):
          sys.exit(f"the container has lost its right to open {device}")
{{- else -}}
tcpSocket: {port: metrics}
{{- end }}
timeoutSeconds: 5
{{- end -}}

{{- define "gpuwarden.nodeSelector" -}}
{{- $driver := .Values.driver -}}
{{- $labels := .Values.nodeSelector | default dict | deepCopy -}}
{{- with $driver.pauseLabel | default (ternary "nvidia.com/gpu.deploy.dcgm-exporter" "" (eq $driver.source "operator")) -}}
{{- $_ := set $labels . "true" -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* The pod's nodeSelector and affinity. */}}
{{- define "gpuwarden.placement" -}}
{{- $v := .Values -}}
{{- $selector := include "gpuwarden.nodeSelector" . | fromYaml -}}
{{- $affinity := $v.affinity | default dict | deepCopy -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $affinity -}}
{{- if and $v.gpuNodesOnly (not $affinity) -}}
{{- $terms = include "gpuwarden.gpuNodes" . | fromYamlArray -}}
{{- end -}}

{{- /* Each term gets these too, since a node needs to match only one term. */ -}}
{{- $always := list -}}
{{- if include "gpuwarden.isBesideOperator" . -}}
{{- /* mig-manager sets this first, and needs the GPUs closed whatever driver.pauseLabel is. */ -}}
{{- $always = append $always (dict "key" "nvidia.com/mig.config.state" "operator" "NotIn" "values" (list "pending")) -}}
{{- end -}}
{{- $paused := include "gpuwarden.pausedLabels" . | fromYamlArray -}}
{{- range $paused -}}
{{- if eq (get $selector . | toString) "true" -}}
{{- $always = append $always (dict "key" . "operator" "In" "values" (list "true")) -}}
{{- $_ := unset $selector . -}}
{{- end -}}
{{- end -}}
{{- if and $always (not $terms) }}{{ $terms = list dict }}{{ end -}}
{{- range $term := $terms -}}
{{- with concat ($term.matchExpressions | default list) (deepCopy $always) -}}
{{- $_ := set $term "matchExpressions" . -}}
{{- range . -}}
{{- /* The pod must outlast the agent's own pause, but no other. */ -}}
{{- if and (has .key $paused) (eq .operator "In") (has "true" .values) -}}
{{- $_ := set . "values" (append .values "paused-for-gpuwarden" | uniq) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- with $terms -}}
{{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" .)) -}}
{{- end -}}
{{- with $selector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "gpuwarden.gpuNodes" -}}
- matchExpressions: [{key: nvidia.com/gpu.present, operator: In, values: ["true"]}]
{{- range list "10de" "0300_10de" "0302_10de" }}
- matchExpressions: [{key: feature.node.kubernetes.io/pci-{{ . }}.present, operator: In, values: ["true"]}]
{{- end }}
- matchExpressions: [{key: cloud.google.com/gke-accelerator, operator: Exists}]
{{- end -}}

{{/* The labels that a repair pauses. A test compares them with the agent's. */}}
{{- define "gpuwarden.pausedLabels" -}}
{{- if include "gpuwarden.pausesOperator" . }}
{{- range list "device-plugin" "gpu-feature-discovery" "dcgm" "dcgm-exporter" "operator-validator" "dcgm-dra" "dcgm-exporter-dra" "dra-validator" "dra-driver" }}
- nvidia.com/gpu.deploy.{{ . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* These four are empty for false. */}}
{{- define "gpuwarden.isBesideOperator" -}}
{{- $driver := .Values.driver -}}
{{- if or (eq $driver.source "operator") (hasPrefix "nvidia.com/gpu.deploy." ($driver.pauseLabel | default "")) }}true{{ end -}}
{{- end -}}

{{- define "gpuwarden.pausesOperator" -}}
{{- if .Values.repair.enabled }}{{ include "gpuwarden.isBesideOperator" . }}{{ end -}}
{{- end -}}

{{- define "gpuwarden.canFence" -}}
{{- if or .Values.repair.enabled (.Values.quarantine).enabled }}true{{ end -}}
{{- end -}}

{{- define "gpuwarden.isAutomatic" -}}
{{- if or .Values.repair.auto (.Values.quarantine).enabled }}true{{ end -}}
{{- end -}}

{{- define "gpuwarden.scripts" -}}
{{- $scripts := dict -}}
{{- with .Values.repair.verifyScript }}{{ $_ := set $scripts "verify" . }}{{ end -}}
{{- with (.Values.quarantine).rebootScript }}{{ $_ := set $scripts "reboot" . }}{{ end -}}
{{- toYaml $scripts -}}
{{- end -}}

{{/* Only the agent lifts its taint, so the taint must never keep the agent out. */}}
{{- define "gpuwarden.tolerations" -}}
{{- $all := .Values.tolerations | default list -}}
{{- if not (has (dict "operator" "Exists") $all) -}}
{{- $all = append $all (dict "key" "gpuwarden/fenced" "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
{{- toYaml $all -}}
{{- end -}}
