image:
  repository: ""
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
driver:
  source: runtime
  root: /run/nvidia/driver
  pauseLabel: ""
  nri: false
  managementDevice: false
runtimeClassName: ""
placements:
  enabled: false
hostProcesses:
  enabled: false
podMetadata:
  enabled: false
  labels: []
dra:
  enabled: false
kernelLog:
  enabled: false
nodeEvents:
  enabled: false
nodeCondition:
  enabled: false
dcgm:
  enabled: false
  engine: ""
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 768Mi}
devicePlugin:
  enabled: false
  folder: /var/lib/kubelet/device-plugins
  allocateBy: ""
  mps: false
  mpsPipeDir: /tmp/nvidia-mps
repair:
  enabled: false
  evict: false
  auto: false
  autoEvict: false
  hooks: {}
  verifyScript: ""
quarantine:
  enabled: false
  limit: ""
  cordon: false
  autoReboot: false
  rebootScript: ""
settings: {}
counters: ""
port: 9400
webConfig:
  secretName: ""
  probes: TCP
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/gpuwarden
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  relabelings: []
  metricRelabelings: []
  endpoint: {}
prometheusRule:
  enabled: false
  labels: {}
  alerts: true
dashboards:
  enabled: false
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
resources:
  requests: {cpu: 20m, memory: 96Mi}
  limits: {memory: 256Mi}
gpuNodesOnly: true
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: ""
maxUnavailable: 10%
hostNetwork: false
podLabels: {}
podAnnotations: {}
podSecurityContext:
  seccompProfile:
    type: RuntimeDefault
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
serviceAccount:
  create: true
  name: ""
  annotations: {}
rbac:
  create: true
fullnameOverride: ""
