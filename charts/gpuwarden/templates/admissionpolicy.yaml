{{- /* Confines the agent's token to its own node. It is the same whichever features are on, so that the
old and the new pods of an upgrade both pass. docs/security.md describes it. */ -}}

{{- /* CEL for: two maps differ only at keys that meet a condition on k. Takes the three as a list. */ -}}
{{- define "gpuwarden.differOnlyAt" -}}
{{- $old := index . 0 }}{{ $new := index . 1 }}{{ $allowed := index . 2 -}}
{{ $old }}.all(k, {{ $allowed }} || k in {{ $new }} && {{ $new }}[k] == {{ $old }}[k]) && {{ $new }}.all(k, {{ $allowed }} || k in {{ $old }})
{{- end -}}

{{- /* The same for one field of the node, given as its path and the condition. */ -}}
{{- define "gpuwarden.changesOnly" -}}
{{- $field := printf "%s.orValue({})" (index . 0 | replace "." ".?") -}}
{{- include "gpuwarden.differOnlyAt" (list (print "variables.old.?" $field) (print "variables.new.?" $field) (index . 1)) -}}
{{- end -}}

{{- if (.Values.admissionPolicy).enabled }}
{{- $name := include "gpuwarden.clusterName" . }}
{{- $isAgent := printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace (include "gpuwarden.serviceAccount" .) }}
{{- $node := "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes, nodes/status], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: ["*"], resources: [events, pods/eviction], operations: [CREATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases], operations: [CREATE, DELETE]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [resourceslices], operations: [CREATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], resources: [devicetaintrules], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [gpuwarden.io], apiVersions: ["*"], resources: [gpurepairs, gpurepairs/status], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - {name: is-the-agent, expression: {{ quote $isAgent }}}
  variables:
    - {name: node, expression: {{ quote $node }}}
    - {name: resource, expression: request.resource.resource}
    - {name: old, expression: dyn(oldObject)}
    - {name: new, expression: dyn(object)}
    # The object before and after the request, as far as it exists.
    - name: both
      expression: "[variables.old, variables.new].filter(o, o != null)"
    # A node's name of over 63 characters is cut short in a label, and ends in a hash that CEL cannot compute.
    - name: hasOwnLabel
      expression: >-
        variables.both.map(o, o.metadata.?labels[?'gpuwarden/node'].orValue('')).all(label,
          size(variables.node) <= 63 ? label == variables.node :
          label.matches('^.{40,46}-[0-9a-f]{16}$') && variables.node.startsWith(label.substring(0, size(label) - 17)))
    - name: isAboutPod
      expression: >-
        variables.resource == 'pods' ||
        variables.resource == 'events' && variables.new.involvedObject.?kind.orValue('') == 'Pod'
    - name: otherTaints
      expression: >-
        variables.both.map(o, o.spec.?taints.orValue([]).filter(t, t.key != 'gpuwarden/fenced' || t.effect != 'NoSchedule'))
    - name: otherConditions
      expression: variables.both.map(o, o.status.?conditions.orValue([]).filter(c, c.type != 'GPUUnhealthy'))
    - name: isCordoned
      expression: variables.both.map(o, o.spec.?unschedulable.orValue(false))
    - name: claimsCordon
      expression: variables.both.map(o, 'gpuwarden/cordoned-for' in o.metadata.?annotations.orValue({}))
  # Their status is 422. The agent would take 403 for a missing right, and do without the fleet's limit.
  validations:
    - message: the token names no node; use the token of the agent's pod
      expression: variables.node != ''

    - message: the agent may change only its own node
      expression: variables.resource != 'nodes' || request.name == variables.node
    - message: the agent may change only the annotations gpuwarden/*
      expression: >-
        variables.resource != 'nodes' ||
        {{ include "gpuwarden.changesOnly" (list "metadata.annotations" "k.startsWith('gpuwarden/')") }}
    - message: the agent may change only the labels nvidia.com/gpu.deploy.*
      expression: >-
        variables.resource != 'nodes' ||
        {{ include "gpuwarden.changesOnly" (list "metadata.labels" "k.startsWith('nvidia.com/gpu.deploy.')") }}
    - message: the agent may change only the taint gpuwarden/fenced:NoSchedule
      expression: variables.resource != 'nodes' || variables.otherTaints[0] == variables.otherTaints[1]
    - message: the agent may change only its own cordon
      expression: >-
        variables.resource != 'nodes' || (
          variables.isCordoned[0] && !variables.claimsCordon[0] ?
          variables.isCordoned[1] && !variables.claimsCordon[1] :
          !variables.isCordoned[1] || variables.claimsCordon[1])
    - message: the agent may change only the condition GPUUnhealthy
      expression: >-
        variables.resource != 'nodes' ||
        size(variables.otherConditions[0]) == size(variables.otherConditions[1]) &&
        variables.otherConditions[0].all(c, c in variables.otherConditions[1])
    - message: the agent may not change this field of its node
      expression: >-
        variables.resource != 'nodes' ||
        {{ include "gpuwarden.changesOnly" (list "metadata" "k in ['annotations', 'labels', 'managedFields', 'resourceVersion', 'generation']") }} &&
        {{ include "gpuwarden.changesOnly" (list "spec" "k in ['taints', 'unschedulable']") }} &&
        {{ include "gpuwarden.changesOnly" (list "status" "k == 'conditions'") }}

    - message: the agent may write events only in its own name
      expression: >-
        variables.resource != 'events' ||
        variables.new.source.?component.orValue('') == 'gpuwarden' &&
        variables.new.source.?host.orValue('') == variables.node
    - message: the agent may write events only about its own node and its pods
      expression: >-
        variables.resource != 'events' || [variables.new.involvedObject].all(about,
          variables.isAboutPod ? about.?namespace.orValue('') == request.namespace :
          about.?kind.orValue('') == 'Node' && about.?name.orValue('') == variables.node &&
          about.?uid.orValue('') == variables.node && request.namespace == 'default')
    # The label hands the request to the second policy.
    - message: the agent's evictions and events on pods need the label gpuwarden/node
      expression: "!variables.isAboutPod || variables.hasOwnLabel"

    - message: the agent may change only its own Leases
      expression: >-
        variables.resource != 'leases' || variables.hasOwnLabel && variables.both.all(o,
          o.spec.?holderIdentity.orValue('') == variables.node && (
            o.metadata.labels[?'gpuwarden/lease'].orValue('') == 'place' ?
            o.metadata.name.matches('^gpuwarden-place-[0-9]+$') :
            o.metadata.name == 'gpuwarden-node-' + o.metadata.labels['gpuwarden/node']))

    - message: the agent may only try out a ResourceSlice, for its own node
      expression: >-
        variables.resource != 'resourceslices' ||
        request.?dryRun.orValue(false) && variables.new.spec.?nodeName.orValue('') == variables.node

    - message: the agent may change only its own DeviceTaintRules
      expression: variables.resource != 'devicetaintrules' || variables.hasOwnLabel
    - message: the agent's DeviceTaintRules may only fence a GPU of its own node
      expression: >-
        variables.resource != 'devicetaintrules' || request.operation == 'DELETE' ||
        variables.new.spec.?deviceSelector.?driver.orValue('') == 'gpu.nvidia.com' &&
        variables.new.spec.deviceSelector.?pool.orValue('') == variables.node &&
        variables.new.metadata.name == 'gpuwarden.' + variables.new.metadata.labels['gpuwarden/node'] +
          '.' + variables.new.spec.deviceSelector.?device.orValue('') &&
        variables.new.spec.taint.key == 'gpuwarden/fenced' && variables.new.spec.taint.effect == 'NoSchedule'

    - message: the agent may change only its own node's GpuRepairs
      expression: variables.resource != 'gpurepairs' || variables.both.all(o, o.spec.nodeName == variables.node)
    - message: the agent may create a GpuRepair only to show an automatic repair
      expression: >-
        variables.resource != 'gpurepairs' || request.operation != 'CREATE' ||
        variables.new.spec.?automatic.orValue(false)

    # A finalizer would keep an object from being deleted, and a foreign owner may wait for it.
    - message: the agent's objects may have no finalizer, and no owner but its node
      expression: >-
        variables.resource == 'nodes' || request.operation == 'DELETE' ||
        variables.new.metadata.?finalizers.orValue([]).all(f,
          request.operation == 'UPDATE' && f in variables.old.metadata.?finalizers.orValue([])) &&
        variables.new.metadata.?ownerReferences.orValue([]).all(r, r.kind == 'Node' && r.name == variables.node ||
          request.operation == 'UPDATE' && r in variables.old.metadata.?ownerReferences.orValue([]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
{{- /* With --reuse-values, the values of an earlier release lack it. */}}
{{- if dig "pods" true .Values.admissionPolicy }}
---
# An eviction or event does not say where its pod runs. So this policy gets each pod of the namespace
# as its parameter, and judges by the one that is named. The selector spares other clients that cost.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ print $name ".pods" | quote }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: gpuwarden/node, operator: Exists}]
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [events, pods/eviction], operations: [CREATE]}
  matchConditions:
    - {name: is-the-agent, expression: {{ quote $isAgent }}}
    # The first policy refuses a token without a node, and says why.
    - {name: has-a-node, expression: {{ print $node " != ''" | quote }}}
  validations:
    - message: the agent may touch only the pods of its own node
      expression: >-
        params.metadata.name != dyn(object).?involvedObject.?name.orValue(request.name) ||
        has(params.spec.nodeName) && params.spec.nodeName == {{ $node }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ print $name ".pods" | quote }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
spec:
  policyName: {{ print $name ".pods" | quote }}
  # Without a pod in the namespace there is none to protect, and an eviction should get its 404.
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- end }}
{{- end }}
