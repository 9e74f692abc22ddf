# What tests/e2e/run needs to know to boot a node with systemd.

# For Slurm's programs, and for remove_own_cgroups.
source tests/e2e/slurm/rig.sh
rig_namespaces=()
rig_seconds=400
# systemd gets this new cgroup below this process's own, and sees nothing above it.
if [[ ! ${E2E_ISOLATED:-} ]]; then
  E2E_CGROUP=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET) ||
    die "the systemd rig needs cgroup version 2, alone or beside version 1"
  E2E_CGROUP+=$(sed -n 's/^0:://p' /proc/self/cgroup)/gpuwarden-e2e.$$
fi

install_tools() {
  fetch_wheels
  (source tests/e2e/slurm/rig.sh; install_tools)
  [[ ! -e $tools/systemd.done ]] || return 0
  local debs=$tools/systemd-debs
  rm -rf "$debs" "$tools/systemd"
  mkdir -p "$debs/partial" "$tools"/systemd/usr/{bin,sbin,lib}
  ln -s usr/bin usr/sbin usr/lib "$tools/systemd"
  apt-get update -qq
  # Unpacked instead of installed, so that nothing of this machine changes.
  apt-get install --yes -qq --download-only --no-install-recommends -o "Dir::Cache::archives=$debs" \
    systemd procps python3-venv
  find "$debs" -name '*.deb' | while read -r package; do
    dpkg-deb --fsys-tarfile "$package" | tar --extract --keep-directory-symlink -C "$tools/systemd"
  done
  touch "$tools/systemd.done"
}

launch() {
  own_cgroups=("$E2E_CGROUP")
  trap remove_own_cgroups EXIT
  mkdir "$E2E_CGROUP"
  "$@"
}

isolate() {
  hostname gpu1
  ip address add 127.0.0.2/8 dev lo # without a second address, Slurm resolves no name
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir /run/e2e
}
