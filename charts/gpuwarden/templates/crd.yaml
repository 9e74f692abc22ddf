{{- include "gpuwarden.check" . -}}
{{- /* A template, because helm upgrade ignores the folder crds/. */ -}}
{{- if .Values.repair.requests }}
{{- $name := "gpurepairs.gpuwarden.io" }}
{{- /* Helm refuses to install an object that another release owns, so the first release keeps it. */}}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $found }}
{{- if or (not $found) (and (eq $release .Release.Name) (eq $namespace .Release.Namespace)) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
  annotations:
    # Deleting it would cancel every repair and erase the audit trail, also of another release.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: gpuwarden.io
  scope: Cluster
  names: {kind: GpuRepair, listKind: GpuRepairList, plural: gpurepairs, singular: gpurepair}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      {{- if semverCompare ">=1.31.0-0" .Capabilities.KubeVersion.Version }}
      selectableFields:
        - jsonPath: .spec.nodeName
        - jsonPath: .status.phase
      {{- end }}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Action, type: string, jsonPath: .spec.action}
        - {name: GPUs, type: string, jsonPath: .spec.gpus}
        - {name: Layout, type: string, jsonPath: .spec.layout, priority: 1}
        - {name: Evict, type: boolean, jsonPath: .spec.evict, priority: 1}
        - {name: Automatic, type: boolean, jsonPath: .spec.automatic}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Finished, type: date, jsonPath: .status.finishedAt, priority: 1}
        - {name: Waiting For, type: string, jsonPath: .status.waitingFor}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          type: object
          description: Asks the gpuwarden agent of one node for a repair. It runs once. Deleting it cancels it.
          required: [spec]
          properties:
            spec:
              type: object
              required: [nodeName, action]
              x-kubernetes-validations:
                - rule: self == oldSelf
                  message: a request cannot be changed; delete it, and create another
              properties:
                nodeName:
                  description: The node whose agent carries it out.
                  type: string
                  maxLength: 253
                  pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'
                action:
                  description: What to do.
                  type: string
                  maxLength: 32
                  enum: [Reset, MigLayout, ClearHealth]
                gpus:
                  description: >-
                    Each is an index in quotes, a UUID or a PCI bus id. For MigLayout, none means every GPU that has MIG.
                    ClearHealth also takes "node".
                  type: array
                  maxItems: 64
                  items: {type: string, minLength: 1, maxLength: 64}
                layout:
                  description: For MigLayout. Slices such as "3g.40gb@4,1g.10gb*4", or "on" or "off" for the MIG mode without slices.
                  type: string
                  maxLength: 1024
                evict:
                  description: For Reset. Evict the pods that hold the GPUs.
                  type: boolean
                waitSeconds:
                  description: For Reset. How long to wait until the GPUs are free. The default is the agent's --reset-wait.
                  type: integer
                  minimum: 0
                  maximum: 86400
                dryRun:
                  description: For Reset and MigLayout. Put the plan in status.progress, and change nothing.
                  type: boolean
                automatic:
                  description: The agent began this repair itself. It rejects a request that sets this.
                  type: boolean
            status:
              type: object
              properties:
                phase:
                  description: Absent until an agent has seen the request. All but Queued, Waiting and Running are final.
                  type: string
                  maxLength: 32
                  enum: [Queued, Waiting, Running, Succeeded, Failed, Cancelled, Rejected, Expired]
                waitingFor:
                  description: What holds the repair up.
                  type: string
                  maxLength: 512
                message:
                  description: The result, or the cause and its remedy.
                  type: string
                  maxLength: 2048
                progress:
                  description: The last lines that the command on the node would have printed.
                  type: array
                  maxItems: 100
                  items: {type: string, maxLength: 512}
                progressSkipped:
                  description: How many lines came before those.
                  type: integer
                  minimum: 0
                  maximum: 2147483647
                startedAt: {description: By the node's clock., type: string, format: date-time, maxLength: 40}
                finishedAt: {description: By the node's clock., type: string, format: date-time, maxLength: 40}
                seenAt:
                  description: When an agent last wrote this status, by the API server's clock.
                  type: string
                  format: date-time
                  maxLength: 40
                agentId:
                  description: The agent that has taken the request. No other carries it out.
                  type: string
                  maxLength: 64
{{- end }}
{{- end }}
