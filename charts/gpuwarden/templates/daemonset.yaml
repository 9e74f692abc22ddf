{{- include "gpuwarden.check" . -}}
{{- $v := .Values -}}
{{- $isOperator := eq $v.driver.source "operator" -}}
{{- $volumes := include "gpuwarden.volumes" . | fromYaml -}}
{{- $resources := ternary $v.dcgm.resources $v.resources $v.dcgm.enabled | default dict -}}
{{- $annotations := $v.podAnnotations | default dict | deepCopy -}}
{{- if $v.driver.nri -}}
{{- $_ := set $annotations "nvidia.cdi.k8s.io/container.agent" "management.nvidia.com/gpu=all" -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuwarden.metadata" (dict "top" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwarden.selector" . | nindent 6 }}
  # There is no maxSurge, because two agents must not share a node's state folder.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ toJson $v.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- merge (include "gpuwarden.selector" . | fromYaml) ($v.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "gpuwarden.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ or $v.nodeEvents.enabled (ne (include "gpuwarden.clusterRules" .) "") }}
      # The agent could mistake a Service's variables, such as GPUWARDEN_PORT, for options.
      enableServiceLinks: false
      # The agent needs up to 25 s to stop a running repair safely.
      terminationGracePeriodSeconds: 40
      {{- if or $v.hostProcesses.enabled $v.repair.enabled }}
      hostPID: true
      {{- end }}
      {{- if $v.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with $v.runtimeClassName | default (ternary "nvidia" "" (and $isOperator (not $v.driver.nri))) }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with $v.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with $v.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $v.podSecurityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        {{- include "gpuwarden.tolerations" . | nindent 8 }}
      {{- with include "gpuwarden.placement" . | trim }}
      {{- . | nindent 6 }}
      {{- end }}
      {{- if or $isOperator (hasKey $volumes "daemon-links") }}
      initContainers:
        {{- if $isOperator }}
        # Until the driver is ready, NVIDIA's runtime fails the agent's container and the kubelet backs off.
        - name: wait-for-driver
          command:
            {{- if $v.repair.enabled }}
            - /opt/gpuwarden/bin/python
            - -m
            - gpuwarden.integrations.kubernetes.gpu_operator.wait_for_toolkit
            - /run/nvidia/validations/toolkit-ready
            {{- else }}
            - sh
            - -c
            - |
              trap 'exit 1' TERM
              echo "waiting until the GPU Operator has validated the container toolkit"
              until [ -e /run/nvidia/validations/toolkit-ready ]; do sleep 1; done
            {{- end }}
          volumeMounts:
            - {name: validations, mountPath: /run/nvidia/validations, readOnly: true}
        {{- else }}
        # NVML looks for these daemons' sockets in /run. Unlike a mount, a link follows a driver
        # that comes later or is replaced, and a daemon that makes its folder anew.
        - name: link-sockets
          command:
            - ln
            - -sf
            {{- range include "gpuwarden.daemons" . | fromJsonArray }}
            - /run/nvidia/driver/run/{{ . }}
            {{- end }}
            - /links/
          volumeMounts:
            - {name: daemon-links, mountPath: /links}
        {{- end }}
          image: {{ include "gpuwarden.image" . | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- if and $isOperator $v.repair.enabled }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            {{- toYaml $resources | nindent 12 }}
      {{- end }}
      containers:
        - name: agent
          image: {{ include "gpuwarden.image" . | quote }}
          imagePullPolicy: {{ $v.image.pullPolicy }}
          command: [gpuwarden, serve]
          env:
            {{- include "gpuwarden.environment" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: {{ int $v.port }}}
          startupProbe:
            {{- include "gpuwarden.probe" (dict "top" . "path" "/health") | nindent 12 }}
            periodSeconds: 1
            failureThreshold: 120
          # /health fails when the container has lost its device files, which a restart brings back.
          # It stays 200 without a driver, because a restart would not help then.
          livenessProbe:
            {{- include "gpuwarden.probe" (dict "top" . "path" "/health") | nindent 12 }}
            periodSeconds: 20
          readinessProbe:
            {{- include "gpuwarden.probe" (dict "top" . "path" "/ready") | nindent 12 }}
            periodSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "gpuwarden.securityContext" . | nindent 12 }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            {{- range $name, $volume := $volumes }}
            - {{ set $volume.mount "name" $name | toJson }}
            {{- end }}
            {{- with $v.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- range $name, $volume := $volumes }}
        - {{ set $volume.source "name" $name | toJson }}
        {{- end }}
        {{- if $isOperator }}
        - {name: validations, hostPath: {path: /run/nvidia/validations, type: DirectoryOrCreate}}
        {{- end }}
        {{- with $v.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
