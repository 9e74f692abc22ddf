{{- include "gpuwarden.check" . -}}
{{- $policy := .Values.networkPolicy | default dict -}}
{{- if $policy.enabled -}}
{{- $egress := list -}}
{{- if or .Values.nodeEvents.enabled (include "gpuwarden.clusterRules" .) -}}
{{- $ports := list -}}
{{- range $policy.apiServerPorts | default (list 443 6443) }}{{ $ports = append $ports (dict "port" (int .)) }}{{ end -}}
{{- $rule := dict "ports" $ports -}}
{{- with $policy.apiServer }}{{ $_ := set $rule "to" . }}{{ end -}}
{{- $egress = append $egress $rule -}}
{{- end -}}
{{- $engine := trimPrefix "tcp://" .Values.dcgm.engine -}}
{{- if and $engine (not (regexMatch "^(unix://|/)" $engine)) -}}
{{- $port := regexFind ":[0-9]+$" $engine | trimPrefix ":" | default "5555" | atoi -}}
{{- $egress = append $egress (dict "ports" (list (dict "port" $port))) -}}
{{- end -}}
{{- $egress = concat $egress ($policy.extraEgress | default list) -}}
{{- /* Any of these may go by a name. On some clouds the API server does too. */ -}}
{{- if $egress -}}
{{- $egress = append $egress (dict "ports" (list (dict "port" 53 "protocol" "UDP") (dict "port" 53))) -}}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpuwarden.metadata" (dict "top" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpuwarden.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: {{ int .Values.port }}}]
      {{- with $policy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
  {{- with $egress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
