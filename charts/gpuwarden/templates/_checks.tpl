{{/* Takes the values that have no effect out of .Values, and refuses bad ones. Each template that
reads such values, or the agent's rights, includes this first. */}}
{{- define "gpuwarden.check" -}}
{{- $v := .Values -}}
{{- include "gpuwarden.dropUnused" . -}}
{{- include "gpuwarden.findEnding" . -}}
{{- /* The schema could refuse these too, but not with a plain message. */ -}}
{{- range list
  (list (ne (clean $v.driver.root) "/run/nvidia/driver") (eq $v.driver.source "root") "driver.root needs driver.source=root")
  (list $v.driver.nri (eq $v.driver.source "operator") "driver.nri needs driver.source=operator")
  (list $v.driver.managementDevice (and (has $v.driver.source (list "runtime" "operator")) (not $v.driver.nri)) "driver.managementDevice needs driver.source=runtime or operator, without driver.nri")
  (list (eq $v.devicePlugin.allocateBy "nodes") (eq $v.driver.source "gke") "devicePlugin.allocateBy=nodes needs driver.source=gke, because only that source mounts the node's device files")
  (list (not $v.serviceAccount.create) $v.serviceAccount.name "serviceAccount.create=false needs serviceAccount.name")
  (list ($v.admissionPolicy).enabled (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) "admissionPolicy.enabled needs Kubernetes 1.30 or later; upgrade the cluster, or set it to false")
-}}
{{- if and (index . 0) (not (index . 1)) }}{{ fail (index . 2) }}{{ end -}}
{{- end -}}
{{- with include "gpuwarden.badSettings" . }}{{ fail . }}{{ end -}}
{{- end -}}

{{/* Converts a duration to seconds, as the agent does. The result is empty for any other text. */}}
{{- define "gpuwarden.seconds" -}}
{{- $text := regexReplaceAll `^([0-9.]*[0-9])$` (trim . | lower | replace " " "" | trimPrefix "+") "${1}s" -}}
{{- $part := `([0-9]{1,19}(\.[0-9]*)?|\.[0-9]+)([nuµμm]s|[smhdw])` -}}
{{- if regexMatch (printf "^(%s)+$" $part) $text -}}
{{- $units := dict "ns" 1e-9 "us" 1e-6 "µs" 1e-6 "μs" 1e-6 "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400 "w" 604800 -}}
{{- $sum := 0 -}}
{{- range regexFindAll $part $text -1 -}}
{{- $sum = addf $sum (mulf (regexFind `[0-9.]+` .) (get $units (regexFind `[^0-9.]+` .))) -}}
{{- end -}}
{{- round $sum 6 -}}
{{- end -}}
{{- end -}}

{{/* Lists the settings that the agent would refuse at its start and that the schema cannot check. */}}
{{- define "gpuwarden.badSettings" -}}
{{- $texts := dict -}}
{{- range $name, $value := .Values.settings }}{{ $_ := set $texts $name (include "gpuwarden.text" $value) }}{{ end -}}

{{- range $name, $rule := dict
  "interval" (dict "least" 0.2 "most" 3600.0 "remedy" "give 200ms to 1h; a bare number is seconds")
  "reset-timeout" (dict "least" 1.0 "remedy" "give 1s or more, such as 2m")
  "verify-timeout" (dict "least" 1.0 "remedy" "give 1s or more, such as 15m")
  "usage-max-age" (dict "least" 1.0 "remedy" "give 1s or more, such as 90d")
  "reset-wait" (dict "least" 0.0 "remedy" "give a duration, such as 10m")
-}}
{{- with get $texts $name -}}
{{- $seconds := include "gpuwarden.seconds" . -}}
{{- if or (not $seconds) (lt (float64 $seconds) $rule.least) (and $rule.most (gt (float64 $seconds) $rule.most)) }}
settings.{{ $name }} cannot be {{ quote . }}: {{ $rule.remedy }}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $uuid := `(?i:-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})` -}}
{{- $span := `0*[0-9]{1,4}(-0*[0-9]{1,4})?` -}}
{{- $gpu := printf `(%s|(?i:GPU)%s)` $span $uuid -}}
{{- $slice := printf `(%s|(?i:MIG)%s)` $span $uuid -}}
{{- $either := print `(?i:GPU|MIG)` $uuid -}}
{{- $term := printf `(g(:%[1]s(,%[1]s)*)?|i(:%[2]s(,%[2]s)*)?|%[3]s(,%[3]s)*)` $gpu $slice $either -}}
{{- with get $texts "devices" -}}
{{- if not (regexMatch (printf `^(f|%[1]s(\+%[1]s)*)$` $term) (nospace .)) }}
settings.devices cannot be {{ quote . }}: give f, g, i, g:0,2-3, i:0-6, g+i, or whole UUIDs
{{- end -}}
{{- end -}}

{{- range $name, $rule := dict
  "gres-map" (dict
    "item" (printf `[0-9]{1,6}(\.[0-9]{1,6})?|%s|(.*/)?nvidia[0-9]{1,6}` $either)
    "remedy" "give an index, index.instance, a UUID or /dev/nvidiaN")
  "xid-actions" (dict
    "item" `|[0-9]{1,3}(-[0-9]{1,3})?\s*=\s*(?i:none|restart[_-]app|inspect|reset|reboot|replace)\s*(:.*)?`
    "remedy" "write 109=reset, with none, restart_app, inspect, reset, reboot or replace")
  "issue-actions" (dict
    "item" `|[\w-]+\s*=\s*(?i:none|restart[_-]app|inspect|reset|reboot|replace)`
    "remedy" "write REASON=ACTION, with none, restart_app, inspect, reset, reboot or replace")
  "host-labels" (dict
    "item" `|[A-Za-z_]\w*`
    "taken" `__.*|(?i:dcgm|dra|label)_.*|gpu|UUID|pci_bus_id|device|modelName|GPU_I_PROFILE|GPU_I_ID|err_code|err_msg|nvlink|gpu_uuid|model_name|namespace|pod|container|pod_uid|hpc_job`
    "remedy" "give a valid label name that the agent does not already use")
-}}
{{- with get $texts $name -}}
{{- range splitList "," . -}}
{{- if or (not (regexMatch (printf "^(%s)$" $rule.item) (trim .))) (and $rule.taken (regexMatch (printf "^(%s)$" $rule.taken) (trim .))) }}
settings.{{ $name }} cannot have {{ quote . }}: {{ $rule.remedy }}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- if and .Values.devicePlugin.mps (gt (get $texts "replicas" | trim | atoi) 48) }}
settings.replicas cannot be over 48 with devicePlugin.mps: MPS serves at most 48 clients
{{- end -}}
{{- end -}}
