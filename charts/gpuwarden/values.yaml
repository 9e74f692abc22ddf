# docs/helm.md explains these, and lists the rights that each feature adds.

image:
  # Required: there is no published image. Build one from the Dockerfile and push it.
  repository: ""
  # The chart's appVersion if empty, with -dcgm after it under dcgm.enabled.
  tag: ""
  # sha256:..., which beats the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

driver:
  # runtime: NVIDIA's container runtime brings it in.
  # operator: the same, once the GPU Operator has validated that runtime.
  # gke: it is mounted from where GKE installs it.
  # root: it is mounted from driver.root, for nodes without NVIDIA's runtime.
  source: runtime
  # / for a driver on the host, which shows the pod all of the host's files.
  root: /run/nvidia/driver
  # A node label that is "true" except during a driver upgrade, when the pod must leave.
  # Under operator it is nvidia.com/gpu.deploy.dcgm-exporter if empty.
  pauseLabel: ""
  # Under operator: its cdi.nriPluginEnabled is on, so there is no RuntimeClass.
  nri: false
  # Ask NVIDIA's runtime for management.nvidia.com/gpu=all, which the node's CDI specifications
  # must have. MIG nodes need it from the container toolkit's release 1.18.
  managementDevice: false
# Under operator it is nvidia if empty.
runtimeClassName: ""

# Features

# Where each MIG slice lies, which names the owners of dynamic MIG.
placements:
  enabled: false
# Use without an allocation, and with podMetadata each sharer's own use.
hostProcesses:
  enabled: false
podMetadata:
  enabled: false
  # Pod labels to put on owners, such as [team, app.kubernetes.io/*].
  labels: []
# Look DRA devices up by UUID, and take no claim with admin access for an owner.
# The GPU Operator's DRA stack needs it.
dra:
  enabled: false
# XIDs from while no agent ran.
kernelLog:
  enabled: false
nodeEvents:
  enabled: false
nodeCondition:
  enabled: false
# Profiling before Hopper. It needs the image's DCGM variant.
dcgm:
  enabled: false
  # A host engine, as HOST:PORT. If empty, the agent embeds one.
  engine: ""
  # In place of the resources below.
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 768Mi}
# Remove any other plugin for nvidia.com/* from the nodes first.
devicePlugin:
  enabled: false
  folder: /var/lib/kubelet/device-plugins
  # envvar, cdi, or nodes. If empty: nodes under gke, cdi under root, else envvar.
  allocateBy: ""
  # Share by MPS instead of time-slicing. Set settings.replicas too.
  mps: false
  mpsPipeDir: /tmp/nvidia-mps
# Lets 'gpuwarden reset' and 'gpuwarden mig apply' work in the pod.
repair:
  enabled: false
  # Lets a reset evict pods.
  evict: false
  # Reset a GPU whose verdict calls for it, and evict its pods for that.
  auto: false
  autoEvict: false
  # Scripts that stop and start the driver's other clients, each under its client's name.
  hooks: {}

# The agent

# Options of 'gpuwarden serve' that need no right, such as {interval: 1s, names: both}.
settings: {}
# The text of a counters file. A change takes effect without a restart.
counters: ""
port: 9400
webConfig:
  # A Secret with the key web-config.yaml, and the certificates that it names.
  secretName: ""
  # TCP, or HTTPS if it asks for neither a password nor a client certificate.
  probes: TCP
# On the node.
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/gpuwarden

# Prometheus and Grafana

serviceMonitor:
  enabled: false
  labels: {}
  # The rules need 1m or less.
  interval: 15s
  # After the chart's own.
  relabelings: []
  metricRelabelings: []
  # More fields of the endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint: {}
prometheusRule:
  enabled: false
  labels: {}
  # The alerts too, besides the recording rules.
  alerts: true
# ConfigMaps for Grafana's sidecar. They need the recording rules.
dashboards:
  enabled: false
  # The release's if empty.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# The pod

resources:
  requests: {cpu: 20m, memory: 96Mi}
  limits: {memory: 256Mi}
# Only on nodes that the GPU Operator, Node Feature Discovery or GKE has labelled as having an
# NVIDIA GPU. A nodeSelector narrows that, and an affinity replaces it.
gpuNodesOnly: true
nodeSelector: {}
affinity: {}
# A tainted node's GPUs need watching too.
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
  # The release's full name if empty.
  name: ""
  annotations: {}
rbac:
  create: true
fullnameOverride: ""
