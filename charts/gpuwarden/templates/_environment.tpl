{{/* Options are passed as variables, so that commands under 'kubectl exec' get the same settings. */}}

{{- define "gpuwarden.options" -}}
{{- $v := .Values -}}
{{- /* With --reuse-values, the values of an earlier release lack it. */ -}}
{{- $quarantine := $v.quarantine | default dict -}}
listen: ":{{ int $v.port }}"
state-dir: /var/lib/gpuwarden
# Naming the socket makes the agent report an outage if it is missing.
kubelet-socket: /var/lib/kubelet/pod-resources/kubelet.sock
pod-metadata: {{ $v.podMetadata.enabled }}
pod-labels: {{ $v.podMetadata.labels | default list | toJson }}
kernel-log: {{ $v.kernelLog.enabled }}
node-events: {{ $v.nodeEvents.enabled }}
node-condition: {{ $v.nodeCondition.enabled }}
dcgm: {{ $v.dcgm.enabled }}
dcgm-engine: {{ quote $v.dcgm.engine }}
device-plugin: {{ $v.devicePlugin.enabled }}
auto-reset: {{ $v.repair.auto }}
auto-reset-evict: {{ $v.repair.autoEvict }}
{{- if ($v.nodeSummary).enabled }}
node-summary: true
{{- end }}
{{- if $v.repair.requests }}
repair-requests: true
{{- end }}
{{- if $v.repair.restoreLayout }}
restore-layout: true
{{- end }}
{{- if include "gpuwarden.pausesOperator" . }}
gpu-operator: true
{{- end }}
{{- if $quarantine.enabled }}
quarantine: true
{{- end }}
{{- if include "gpuwarden.isAutomatic" . }}
fleet-namespace: {{ quote .Release.Namespace }}
quarantine-limit: {{ $quarantine.limit | default "" | toJson }}
{{- end }}
{{- if $quarantine.cordon }}
cordon: true
{{- end }}
{{- if $quarantine.autoReboot }}
auto-reboot: true
reboot-command: /etc/gpuwarden/scripts/reboot
{{- end }}
{{- if $v.repair.verifyScript }}
verify-command: /etc/gpuwarden/scripts/verify
{{- end }}
{{- if $v.devicePlugin.enabled }}
{{- /* envvar needs NVIDIA's runtime, which these two sources do not use. */}}
{{- $usual := get (dict "gke" "nodes" "root" "cdi") $v.driver.source | default "envvar" }}
allocate-by: {{ $v.devicePlugin.allocateBy | default $usual }}
{{- if eq $v.driver.source "gke" }}
driver-dir: /home/kubernetes/bin/nvidia
{{- end }}
{{- end }}
{{- if $v.devicePlugin.mps }}
sharing: mps
mps-pipe-dir: {{ quote $v.devicePlugin.mpsPipeDir }}
{{- end }}
{{- if $v.counters }}
counters: /etc/gpuwarden/counters/counters.csv
{{- end }}
{{- if $v.repair.hooks }}
hooks-dir: /etc/gpuwarden/hooks
{{- end }}
{{- if $v.webConfig.secretName }}
web-config-file: /etc/gpuwarden/web/web-config.yaml
{{- end }}
{{- end -}}

{{/* YAML reads on and off as booleans, and every switch takes those two words. */}}
{{- define "gpuwarden.text" -}}
{{- if kindIs "bool" . }}{{ ternary "on" "off" . }}
{{- else if kindIs "slice" . }}{{ join "," . }}
{{- else if kindIs "string" . }}{{ . }}
{{- else }}{{ toJson . }}
{{- end -}}
{{- end -}}

{{- define "gpuwarden.environment" -}}
{{- $v := .Values -}}
{{- $path := "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin" -}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- if eq $v.driver.source "gke" }}
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
- {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
- {name: PATH, value: "{{ $path }}:/usr/local/nvidia/bin"}
{{- else if eq $v.driver.source "root" }}
- {name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- /* The Dockerfile makes these links. Debian's links outside nvidia/current lead out of the mount. */}}
{{- $folders := list "/opt/driver/lib64" }}
{{- range list "/opt/driver/lib/x86_64-linux-gnu" "/opt/driver/lib/aarch64-linux-gnu" }}
{{- $folders = concat $folders (list . (print . "/nvidia/current")) }}
{{- end }}
- {name: LD_LIBRARY_PATH, value: {{ join ":" $folders | quote }}}
- {name: PATH, value: "{{ $path }}:/run/nvidia/driver/usr/bin"}
{{- else }}
{{- if $v.driver.managementDevice }}
- {name: NVIDIA_VISIBLE_DEVICES, value: management.nvidia.com/gpu=all}
{{- else }}
- {name: NVIDIA_VISIBLE_DEVICES, value: {{ ternary "void" "all" $v.driver.nri }}}
{{- end }}
{{- /* The runtime refuses these two to a container without SYS_ADMIN. */}}
{{- if or $v.placements.enabled $v.repair.enabled }}
- {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
{{- end }}
{{- if $v.repair.enabled }}
- {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
{{- end }}
{{- end }}
{{- $options := include "gpuwarden.options" . | fromYaml }}
{{- range $name, $value := $v.settings }}{{ $_ := set $options $name $value }}{{ end }}
{{- /* An empty variable counts as unset, so an empty list is written as a comma. */}}
{{- if and (hasKey $options "host-labels") (not (include "gpuwarden.text" (get $options "host-labels"))) }}
{{- $_ := set $options "host-labels" "," }}
{{- end }}
{{- range $name, $value := $options }}
{{- with include "gpuwarden.text" $value }}
- name: GPUWARDEN_{{ $name | upper | replace "-" "_" }}
  {{- /* The kubelet would expand $(NAME). */}}
  value: {{ replace "$" "$$" . | quote }}
{{- end }}
{{- end }}
{{- with $v.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}
