# What tests/e2e/run needs to know to run the agent on the real libdcgm, over NVIDIA's mock NVML.

rig_path=/usr/bin
rig_namespaces=()

install_tools() {
  [[ ${E2E_DCGM:-} && -x $E2E_DCGM/nv-hostengine ]] && compgen -G "$E2E_DCGM/libdcgm.so.[34]" >/dev/null ||
    die "set E2E_DCGM to a folder with nv-hostengine and libdcgm.so.4 or libdcgm.so.3"
  [[ ${E2E_MOCK_NVML:-} && -e $E2E_MOCK_NVML/libnvidia-ml.so.1 ]] ||
    die "set E2E_MOCK_NVML to a folder with the libnvidia-ml.so.1 of NVIDIA's mock NVML"
}

isolate() {
  # The engine keeps its PID file and its log there.
  for path in /run /var/log; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
  mkdir /run/e2e
}

launch() { "$@"; }
