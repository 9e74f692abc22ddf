# What tests/e2e/run needs to know to run Podman and containerd.

# For its launch, which confines the rig to cgroups below this process's own.
source tests/e2e/slurm/rig.sh
rig_seconds=300

install_tools() {
  [[ ! -e $tools/containers.done ]] || return 0
  local debs=$tools/containers-debs
  rm -rf "$debs" "$tools/containers"
  mkdir -p "$debs/partial"
  apt-get update -qq
  # Unpacked instead of installed, so that no service starts.
  apt-get install --yes -qq --download-only --no-install-recommends -o "Dir::Cache::archives=$debs" \
    podman containerd runc
  (cd "$debs" && apt-get download -qq busybox-static runc)
  for package in "$debs"/*.deb; do dpkg-deb --extract "$package" "$tools/containers"; done
  # Some packages still keep their libraries outside /usr.
  [[ ! -d $tools/containers/lib ]] || cp -a "$tools/containers/lib" "$tools/containers/usr"
  touch "$tools/containers.done"
}

isolate() {
  mount -t overlay -o "lowerdir=$tools/containers/usr:/usr" overlay /usr
  umount --recursive /sys/fs/cgroup # in this namespace alone; runc uses whatever is listed as mounted
  for path in /run /var/lib /dev/shm /sys/fs/cgroup; do
    mount -t tmpfs -o mode=755 tmpfs "$path"
  done
  for controller in "${controllers[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$controller" none "/sys/fs/cgroup/$controller"
  done
  mkdir -p /run/e2e/{image/bin,etc,etc-work}
  # Podman writes a lock below /etc, and must not read this host's settings there.
  mount -t overlay -o lowerdir=/etc,upperdir=/run/e2e/etc,workdir=/run/e2e/etc-work overlay /etc
  for path in /etc/containers /etc/cni; do [[ ! -d $path ]] || mount -t tmpfs tmpfs "$path"; done
  cp "$(find "$tools/containers" -type f -path '*bin/busybox')" /run/e2e/image/bin/sleep
}
