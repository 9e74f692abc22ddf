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

{{/* These two are empty for false. */}}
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
