{{/* The permissions of each feature. A test compares them with the table in docs/helm.md. */}}

{{/* The name includes the namespace, so that two releases of the same name do not collide. */}}
{{- define "gpuwarden.clusterName" -}}
{{- include "gpuwarden.name" . }}.{{ .Release.Namespace -}}
{{- end -}}

{{/* Whether the agent may change anything on the API server. It is empty for false. */}}
{{- define "gpuwarden.writes" -}}
{{- if or .Values.nodeEvents.enabled (regexMatch "create|patch" (include "gpuwarden.clusterRules" .)) }}true{{ end -}}
{{- end -}}

{{/* Lists in .Values.ending the options that this upgrade turns off. Their rights stay until the next
upgrade: the old agents run on for a while, and the new ones must remove what those have left. */}}
{{- define "gpuwarden.findEnding" -}}
{{- if not (hasKey .Values "ending") -}}
{{- $ending := list -}}
{{- if .Release.IsUpgrade -}}
{{- $wanted := include "gpuwarden.options" . | fromYaml -}}
{{- $installed := lookup "apps/v1" "DaemonSet" .Release.Namespace (include "gpuwarden.name" .) -}}
{{- range $container := dig "spec" "template" "spec" "containers" list $installed -}}
{{- range list "quarantine" "auto-reset" "gpu-operator" "repair-requests" "node-summary" -}}
{{- $variable := dict "name" (print "GPUWARDEN_" (upper . | replace "-" "_")) "value" "on" -}}
{{- $isOwn := not (has $variable ($.Values.extraEnv | default list)) -}}
{{- if and $isOwn (has $variable ($container.env | default list)) (not (get $wanted .)) }}{{ $ending = append $ending . }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $_ := set .Values "ending" $ending -}}
{{- end -}}
{{- end -}}

{{- define "gpuwarden.clusterRules" -}}
{{- $ending := .Values.ending -}}
{{- if .Values.podMetadata.enabled }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- end }}
{{- if .Values.dra.enabled }}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
{{- end }}
{{- if and .Values.nodeEvents.enabled .Values.nodeEvents.pods }}
- {apiGroups: [""], resources: [events], verbs: [create]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- end }}
{{- if .Values.nodeCondition.enabled }}
- {apiGroups: [""], resources: [nodes/status], verbs: [get, patch]}
{{- end }}
{{- if or (.Values.nodeSummary).enabled (has "node-summary" $ending) }}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
{{- end }}
{{- if or (include "gpuwarden.canFence" .) (without $ending "node-summary" "repair-requests") }}
- {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
{{- /* create is only for a dry run, which shows whether the cluster heeds DeviceTaintRules. */}}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, create]}
- {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, create, patch, delete]}
{{- /* For doctor, which checks that NVIDIA's pods tolerate the taint. */}}
- {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
{{- end }}
{{- if .Values.repair.enabled }}
{{- /* Without this, a reset would wait for and evict pods whose ResourceClaims have admin access. */}}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
{{- end }}
{{- if or (include "gpuwarden.pausesOperator" .) (has "gpu-operator" $ending) }}
{{- /* To see that the operator's clients of the driver have left the node. */}}
- {apiGroups: [""], resources: [pods], verbs: [list]}
{{- end }}
{{- if or .Values.repair.requests (has "repair-requests" $ending) }}
- {apiGroups: [gpuwarden.io], resources: [gpurepairs], verbs: [get, list, watch, create, delete]}
- {apiGroups: [gpuwarden.io], resources: [gpurepairs/status], verbs: [patch]}
{{- end }}
{{- if .Values.repair.evict }}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [""], resources: [pods], verbs: [get]}
{{- end }}
{{- end -}}

{{- define "gpuwarden.namespaceRules" -}}
{{- $isAutomatic := or (include "gpuwarden.isAutomatic" .) (has "quarantine" .Values.ending) (has "auto-reset" .Values.ending) -}}
{{- if $isAutomatic }}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, create, delete]}
{{- end }}
{{- if or $isAutomatic .Values.repair.restoreLayout }}
- {apiGroups: [""], resources: [configmaps], resourceNames: [gpuwarden-pause], verbs: [get]}
{{- end }}
{{- end -}}

{{- define "gpuwarden.securityContext" -}}
{{- $v := .Values -}}
# Only root can open the kubelet's socket.
runAsUser: 0
readOnlyRootFilesystem: true
{{- /* An unprivileged container gets devices only from NVIDIA's runtime, and never /dev/kmsg. */}}
{{- if or $v.repair.enabled $v.kernelLog.enabled (has $v.driver.source (list "gke" "root")) }}
privileged: true
{{- else }}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
  {{- if or $v.placements.enabled (and $v.dcgm.enabled (not $v.dcgm.engine)) }}
  add: [SYS_ADMIN]
  {{- end }}
{{- end }}
{{- end -}}

{{/* The daemons whose sockets the chart mounts. Those that extraVolumeMounts covers are left out. */}}
{{- define "gpuwarden.daemons" -}}
{{- $daemons := list "nvidia-persistenced" "nvidia-fabricmanager" -}}
{{- range $mount := .Values.extraVolumeMounts -}}
{{- $path := print (clean $mount.mountPath | trimPrefix "/var") "/" -}}
{{- range $daemons -}}
{{- if or (eq $path "/run/") (hasPrefix (printf "/run/%s/" .) $path) -}}
{{- $daemons = without $daemons . -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $daemons -}}
{{- end -}}

{{/* Defines each volume together with its mount, so that the two lists always match. */}}
{{- define "gpuwarden.volumes" -}}
{{- $v := .Values -}}
{{- $name := include "gpuwarden.name" . -}}
{{- $daemons := include "gpuwarden.daemons" . | fromJsonArray -}}
# Mount the folder, because a restarted kubelet replaces the socket in it.
pod-resources:
  source: {hostPath: {path: {{ print $v.kubeletDir "/pod-resources" | clean | quote }}, type: Directory}}
  mount: {mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
state:
  source: {hostPath: {path: {{ $v.stateDir | quote }}, type: DirectoryOrCreate}}
  mount: {mountPath: /var/lib/gpuwarden}
tmp:
  source: {emptyDir: {sizeLimit: 64Mi}}
  mount: {mountPath: /tmp}
{{- if eq $v.driver.source "gke" }}
driver:
  source: {hostPath: {path: /home/kubernetes/bin/nvidia, type: DirectoryOrCreate}}
  mount: {mountPath: /usr/local/nvidia, readOnly: true, mountPropagation: HostToContainer}
# A container's own /dev lacks the files that appear after its start.
dev:
  source: {hostPath: {path: /dev, type: Directory}}
  mount: {mountPath: /dev}
# NVML talks to these daemons, whose sockets NVIDIA's runtime would have mounted.
{{- range $daemons }}
{{ . }}-socket-folder:
  source: {hostPath: {path: /run/{{ . }}, type: DirectoryOrCreate}}
  mount: {mountPath: /run/{{ . }}, readOnly: true}
{{- end }}
{{- else if and (eq $v.driver.source "root") (eq (clean $v.driver.root) "/run/nvidia/driver") }}
# Mount the parent, because the GPU Operator mounts each new driver over the folder itself.
driver:
  source: {hostPath: {path: /run/nvidia, type: DirectoryOrCreate}}
  mount: {mountPath: /run/nvidia, readOnly: true, mountPropagation: HostToContainer}
{{- else if eq $v.driver.source "root" }}
driver:
  source: {hostPath: {path: {{ $v.driver.root | quote }}, type: Directory}}
  mount: {mountPath: /run/nvidia/driver, readOnly: true, mountPropagation: HostToContainer}
{{- end }}
{{- if and (eq $v.driver.source "root") $daemons }}
# Holds the links to the daemons' sockets. Its name sorts first, so it is mounted before the driver.
daemon-links:
  source: {emptyDir: {sizeLimit: 1Mi}}
  mount: {mountPath: /run}
{{- end }}
{{- if $v.devicePlugin.enabled }}
device-plugins:
  source: {hostPath: {path: {{ $v.devicePlugin.folder | quote }}, type: Directory}}
  mount: {mountPath: /var/lib/kubelet/device-plugins}
{{- end }}
{{- if $v.devicePlugin.mps }}
mps:
  source: {hostPath: {path: {{ $v.devicePlugin.mpsPipeDir | quote }}, type: DirectoryOrCreate}}
  mount: {mountPath: {{ $v.devicePlugin.mpsPipeDir | quote }}}
{{- end }}
{{- if $v.counters }}
counters:
  source: {configMap: {name: {{ print $name "-counters" | quote }}}}
  mount: {mountPath: /etc/gpuwarden/counters, readOnly: true}
{{- end }}
{{- if $v.repair.hooks }}
hooks:
  source: {configMap: {name: {{ print $name "-hooks" | quote }}, defaultMode: 0555}}
  mount: {mountPath: /etc/gpuwarden/hooks, readOnly: true}
{{- end }}
{{- if include "gpuwarden.scripts" . | fromYaml }}
scripts:
  source: {configMap: {name: {{ print $name "-scripts" | quote }}, defaultMode: 0555}}
  mount: {mountPath: /etc/gpuwarden/scripts, readOnly: true}
{{- end }}
{{- with $v.webConfig.secretName }}
web-config:
  source: {secret: {secretName: {{ quote . }}, defaultMode: 0400}}
  mount: {mountPath: /etc/gpuwarden/web, readOnly: true}
{{- end }}
{{- end -}}
