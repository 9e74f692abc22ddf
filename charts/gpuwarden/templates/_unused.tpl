{{/* Turning a feature off always works. The values that depend on it stay in the release, and have no
effect until it is on again. */}}

{{/* Each value has the values that it needs. It stands after those of them that need others. */}}
{{- define "gpuwarden.needs" -}}
- {value: podMetadata.labels, all: [podMetadata.enabled]}
- {value: dcgm.engine, all: [dcgm.enabled]}
- {value: devicePlugin.mps, all: [devicePlugin.enabled], isFeature: true}
- {value: devicePlugin.allocateBy, all: [devicePlugin.enabled]}
- {value: settings.mig-strategy, all: [devicePlugin.enabled]}
- {value: settings.replicas, all: [devicePlugin.enabled]}
- {value: settings.rename-shared, all: [devicePlugin.enabled]}
- {value: settings.cdi-kind, all: [devicePlugin.enabled]}
- {value: settings.mps-control, all: [devicePlugin.mps]}
- {value: repair.requests, all: [repair.enabled], isFeature: true}
- {value: repair.evict, all: [repair.enabled], isFeature: true}
- {value: repair.auto, all: [repair.enabled], isFeature: true}
- {value: repair.restoreLayout, all: [repair.enabled], isFeature: true}
- {value: repair.autoEvict, all: [repair.auto, repair.evict]}
- {value: repair.hooks, all: [repair.enabled]}
- {value: repair.verifyScript, all: [repair.enabled]}
- {value: settings.auto-reset-limit, all: [repair.auto]}
- {value: settings.verify-timeout, all: [repair.verifyScript]}
- {value: settings.pause-file, any: [quarantine.enabled, repair.auto, repair.restoreLayout]}
- {value: settings.fence-command, any: [quarantine.enabled, repair.enabled]}
- {value: quarantine.limit, any: [quarantine.enabled, repair.auto]}
- {value: quarantine.cordon, any: [quarantine.enabled, repair.enabled]}
- {value: quarantine.autoReboot, all: [quarantine.enabled, quarantine.rebootScript], isFeature: true}
- {value: quarantine.rebootScript, all: [quarantine.autoReboot]}
{{- end -}}

{{/* Empties each value that lacks what it needs, and says so in .Values.unused for the notes. A first
installation that asks for a feature which cannot work is refused instead. */}}
{{- define "gpuwarden.dropUnused" -}}
{{- $v := .Values -}}
{{- if not (hasKey $v "unused") -}}
{{- $unused := list -}}
{{- range $rule := include "gpuwarden.needs" . | fromYamlArray -}}
{{- $needed := $rule.all | default $rule.any -}}
{{- $present := list -}}
{{- range $needed -}}
{{- $path := split "." . -}}
{{- if get (get $v $path._0 | default dict) $path._1 }}{{ $present = append $present . }}{{ end -}}
{{- end -}}
{{- $path := split "." $rule.value -}}
{{- $section := get $v $path._0 | default dict -}}
{{- if and (get $section $path._1) (lt (len $present) (len ($rule.all | default (list 1)))) -}}
{{- $text := printf "%s needs %s" $rule.value (join (ternary " or " " and " (empty $rule.all)) $needed) -}}
{{- if and $rule.isFeature (not $.Release.IsUpgrade) }}{{ fail $text }}{{ end -}}
{{- $unused = append $unused $text -}}
{{- if eq $path._0 "settings" }}{{ $_ := unset $section $path._1 -}}
{{- else }}{{ $_ := set $section $path._1 (ternary false "" (kindIs "bool" (get $section $path._1))) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- /* Unlike the others, usage is on while it is unset. */ -}}
{{- $settings := $v.settings | default dict -}}
{{- if and (get $settings "owner-totals") (regexMatch `(?i)^\s*(false|no|off|0)\s*$` (toString $settings.usage)) -}}
{{- $unused = append $unused "settings.owner-totals needs settings.usage" -}}
{{- $_ := unset $settings "owner-totals" -}}
{{- end -}}
{{- if and (eq $v.webConfig.probes "HTTPS") (not $v.webConfig.secretName) -}}
{{- $unused = append $unused "webConfig.probes=HTTPS needs webConfig.secretName" -}}
{{- end -}}
{{- $_ := set $v "unused" $unused -}}
{{- end -}}
{{- end -}}
