# docs/helm.md explains these values, and lists the permissions that each feature adds.

image:
  # Required: there is no published image. Build one from the Dockerfile and push it.
  repository: ""
  # If empty, the tag is the chart's appVersion, followed by -dcgm if dcgm.enabled is true.
  tag: ""
  # A digest (sha256:...) is used instead of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

driver:
  # How the NVIDIA driver gets into the pod.
  #   runtime: NVIDIA's container runtime mounts it.
  #   operator: the same, but the pod waits until the GPU Operator has validated that runtime.
  #   gke: the chart mounts it from where GKE installs it.
  #   root: the chart mounts it from driver.root. Use this on nodes without NVIDIA's runtime.
  source: runtime
  # Use / for a driver that is installed on the host. The pod can then read all the host's files.
  root: /run/nvidia/driver
  # A node label that is "true" except during a driver upgrade, when the pod must leave.
  # If empty, source=operator uses nvidia.com/gpu.deploy.dcgm-exporter.
  pauseLabel: ""
  # Set this if the GPU Operator runs with cdi.nriPluginEnabled, and so has no RuntimeClass.
  nri: false
  # Ask NVIDIA's runtime for management.nvidia.com/gpu=all, which the node's CDI specifications
  # must define. MIG nodes need this with NVIDIA's container toolkit 1.18 or later.
  managementDevice: false
# If empty, driver.source=operator uses nvidia.
runtimeClassName: ""

# Features

# Read where each MIG slice lies on its GPU. The agent needs this to find owners under dynamic MIG.
placements:
  enabled: false
# See the host's processes, to show who uses a GPU without an allocation. Together with
# podMetadata, this also shows how much each pod uses of a shared GPU.
hostProcesses:
  enabled: false
podMetadata:
  enabled: false
  # Pod labels to put on owners, such as [team, app.kubernetes.io/*].
  labels: []
# Look up DRA devices by UUID, and do not count ResourceClaims with admin access as owners.
# The GPU Operator's DRA stack needs this.
dra:
  enabled: false
# Read the kernel log, to find XIDs that occurred while no agent was running.
kernelLog:
  enabled: false
nodeEvents:
  enabled: false
  # Also write an event on the pod that an XID or issue hits. This needs rights in all namespaces.
  pods: true
nodeCondition:
  enabled: false
# Publish a summary of each node's GPUs as an annotation of the node, for 'gpuwarden cluster status'.
nodeSummary:
  enabled: false
# Use DCGM for profiling metrics on GPUs older than Hopper. This needs the image's DCGM variant.
dcgm:
  enabled: false
  # The address of a DCGM host engine, as HOST:PORT. If empty, the agent runs an embedded engine.
  engine: ""
  # With DCGM, these replace the top-level resources.
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 768Mi}
# Act as the device plugin. Remove any other plugin for nvidia.com/* from the nodes first.
devicePlugin:
  enabled: false
  folder: /var/lib/kubelet/device-plugins
  # How containers get their GPUs: envvar, cdi or nodes. If empty, driver.source=gke uses nodes,
  # driver.source=root uses cdi, and the other sources use envvar.
  allocateBy: ""
  # Share GPUs through MPS instead of time-slicing. Set settings.replicas too.
  mps: false
  mpsPipeDir: /tmp/nvidia-mps
# Lets 'gpuwarden reset' and 'gpuwarden mig apply' work in the pod.
repair:
  enabled: false
  # Carry out GpuRepair resources, so that nobody needs 'kubectl exec'. This installs their definition.
  requests: false
  # After a reboot, put back the MIG layouts that gpuwarden applied last.
  restoreLayout: false
  # Lets a reset evict pods.
  evict: false
  # auto resets an unhealthy GPU that needs a reset. autoEvict lets it evict the GPU's pods first.
  auto: false
  autoEvict: false
  # Scripts that stop and start other programs that use the driver. Each key is a program's name.
  hooks: {}
  # A script that must pass after a reset, before the GPU gets work again.
  verifyScript: ""
# Keeps new pods off an unhealthy GPU. NVIDIA's DaemonSets must then tolerate gpuwarden/fenced, as
# docs/quarantine-kubernetes.md explains.
quarantine:
  enabled: false
  # How many nodes may be fenced or repaired automatically at once: a count, or a share of the GPU
  # nodes. If empty, it is 10%. It also applies to repair.auto.
  limit: ""
  # Cordon a node instead of tainting it. It also applies to the fences of resets.
  cordon: false
  # Run rebootScript when an issue calls for a reboot and the node's GPUs are free.
  autoReboot: false
  rebootScript: ""

# Security. docs/security.md explains these.

# Confine each agent's token to its own node. Turn this on if a feature lets the agent write to the
# API server. It needs Kubernetes 1.30, and the right to create a ValidatingAdmissionPolicy.
admissionPolicy:
  enabled: false
  # Confine evictions and events to the node's own pods too. That is slow in a very large namespace.
  pods: true
# Limit the agent's connections. This has no effect with hostNetwork.
networkPolicy:
  enabled: false
  # Who may reach the agent's port, as the 'from' of a NetworkPolicy. If empty, anyone may.
  from: []
  # Where the API server is, as the 'to' of a NetworkPolicy. If empty, it may have any address.
  apiServer: []
  # The ports of the API server's endpoints. If empty, they are 443 and 6443.
  apiServerPorts: []
  # More egress rules, for hooks and scripts.
  extraEgress: []

# The agent

# Options of 'gpuwarden serve' that need no extra permissions, such as {interval: 1s, names: both}.
settings: {}
# The text of a counters file. A change takes effect without a restart.
counters: ""
port: 9400
webConfig:
  # A Secret with the key web-config.yaml, and the certificates that it names.
  secretName: ""
  # How the kubelet probes the agent: TCP, or HTTPS. HTTPS works only if the web configuration
  # asks for neither a password nor a client certificate.
  probes: TCP
# These two are paths on the node.
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/gpuwarden

# Prometheus and Grafana

serviceMonitor:
  enabled: false
  labels: {}
  # The recording rules need 1m or less.
  interval: 15s
  # These are applied after the chart's own relabelings.
  relabelings: []
  metricRelabelings: []
  # More fields of the endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint: {}
prometheusRule:
  enabled: false
  labels: {}
  # Install the alerts as well as the recording rules.
  alerts: true
  # Also install the alerts for a job or pod that holds GPUs idle, or has a straggler.
  jobAlerts: false
# ConfigMaps for Grafana's sidecar. They need the recording rules.
dashboards:
  enabled: false
  # If empty, the release's namespace is used.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}

# The pod

resources:
  requests: {cpu: 20m, memory: 96Mi}
  limits: {memory: 256Mi}
# Run only on nodes that the GPU Operator, Node Feature Discovery or GKE has labelled as having an
# NVIDIA GPU. A nodeSelector narrows this choice, and an affinity replaces it.
gpuNodesOnly: true
nodeSelector: {}
affinity: {}
# Tolerate every taint, because the GPUs of a tainted node need monitoring too. If you narrow
# this, the chart adds a toleration for the agent's own taint.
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
  # If empty, the release's full name is used.
  name: ""
  annotations: {}
rbac:
  create: true
fullnameOverride: ""
