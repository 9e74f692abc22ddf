# The kubelet's rig, for NVIDIA's own device plugin and DRA driver on NVIDIA's mock NVML.
source tests/e2e/kubernetes/rig.sh

launch() {
  for name in E2E_MOCK_NVML E2E_MOCK_NVML_CONFIG E2E_DEVICE_PLUGIN E2E_DRA_DRIVER; do
    [[ ${!name:-} == /* && -e ${!name} ]] ||
      die "set $name to an absolute path that exists; docs/kubernetes.md says to what"
  done
  "$@"
}
