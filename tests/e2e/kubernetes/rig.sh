# What tests/e2e/run needs to know to run a kubelet.

rig_path=$tools/kubernetes/bin:$tools/helm/bin:$tools/debian/usr/bin:$tools/debian/usr/sbin
rig_namespaces=()
rig_seconds=1200
# Each part starts a cluster of its own, but for templates, which needs none.
rig_parts=(
  [templates]="test_chart.py test_chart_settings.py test_chart_upgrades.py"
  [chart]="test_chart_fleet.py test_chart_image.py test_chart_security.py test_gpu_operator.py test_helm.py"
)

install_tools() {
  if [[ ! -e $tools/kubernetes.done ]]; then
    command -v micromamba >/dev/null || die "micromamba is missing; it fetches Kubernetes and etcd"
    rm -rf "$tools/kubernetes"
    micromamba create --yes --quiet --prefix "$tools/kubernetes" --channel conda-forge \
      kubernetes-server=1.34.3 kubernetes-node=1.34.3 etcd=3.4.16
    touch "$tools/kubernetes.done"
  fi
  if [[ ! -e $tools/helm.done ]]; then
    command -v micromamba >/dev/null || die "micromamba is missing; it fetches helm and kubectl"
    rm -rf "$tools/helm"
    micromamba create --yes --quiet --prefix "$tools/helm" --channel conda-forge \
      kubernetes-helm=4.2.0 kubernetes-client=1.34.3
    touch "$tools/helm.done"
  fi
  if [[ ! -e $tools/debian.done || ! -e $tools/debian/usr/bin/prometheus ]]; then
    apt-get update -qq
    command -v openssl >/dev/null || apt-get install --yes -qq openssl
    # Unpacked instead of installed, so that no service starts.
    rm -rf "$tools/debs" "$tools/debian" "$tools/debian.done"
    mkdir -p "$tools/debs"
    (cd "$tools/debs" && apt-get download -qq containerd runc busybox-static prometheus)
    for package in "$tools"/debs/*.deb; do dpkg-deb --extract "$package" "$tools/debian"; done
    touch "$tools/debian.done"
  fi
  if ! command -v buildah >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install --yes -qq --no-install-recommends buildah
  fi
  fetch_wheels
}

isolate() {
  hostname node1
  ip address add 192.0.2.1/32 dev lo # the kubelet refuses a loopback address as the node's
  ip address add 10.96.0.1/32 dev lo # the API server's Service, which no kube-proxy forwards here
  # Read-only in this namespace alone: nothing can create a cgroup or change a kernel setting.
  mount --bind /proc/sys /proc/sys
  for path in /proc/sys $(findmnt --list --noheadings --output TARGET --submounts /sys); do
    mount -o remount,bind,ro "$path"
  done
  for path in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
  mount --make-shared /run # as on a node, for mounts that propagate into pods
  mkdir -p /run/e2e/sysctl
  # The kubelet insists on these values, so it is shown files that hold them.
  while read -r name value; do
    echo "$value" >"/run/e2e/sysctl/${name##*/}"
    mount --bind -o ro "/run/e2e/sysctl/${name##*/}" "/proc/sys/$name"
  done <<'SETTINGS'
vm/overcommit_memory 1
vm/panic_on_oom 0
kernel/panic 10
kernel/panic_on_oops 1
kernel/keys/root_maxkeys 1000000
kernel/keys/root_maxbytes 25000000
SETTINGS
}

launch() { "$@"; }
