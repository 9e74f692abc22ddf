# What tests/e2e/run needs to know to run Slurm.

rig_path=/usr/sbin
rig_namespaces=(--cgroup)
controllers=(devices freezer)

install_tools() {
  [[ ! -e $tools/slurm.done ]] || return 0
  local debs=$tools/slurm-debs
  rm -rf "$debs" "$tools/slurm"
  mkdir -p "$debs/partial" "$tools/slurm/usr/sbin"
  apt-get update -qq
  # Unpacked instead of installed, so that no service starts. Slurm's paths are compiled in, so
  # the namespace lays the result over /usr.
  apt-get install --yes -qq --download-only --no-install-recommends -o "Dir::Cache::archives=$debs" \
    slurmctld slurmd slurm-client munge
  (cd "$debs" && apt-get download -qq prometheus)
  for package in "$debs"/*.deb; do dpkg-deb --extract "$package" "$tools/slurm"; done
  for program in "$tools"/slurm/usr/sbin/*-wlm; do
    [[ ! -e $program ]] || ln -s "${program##*/}" "${program%-wlm}"
  done
  touch "$tools/slurm.done"
}

# Slurm gets cgroups below this process's own, and sees nothing above them.
launch() {
  own_cgroups=()
  trap remove_own_cgroups EXIT
  for controller in "${controllers[@]}"; do
    local ours
    ours=$(awk -F: -v name="$controller" '$2 == name { print $3 }' /proc/self/cgroup)
    [[ $ours ]] || die "the Slurm rig needs cgroup version 1, and this host has no $controller"
    ours=/sys/fs/cgroup/$controller$ours/gpuwarden-e2e.$$
    mkdir "$ours"
    own_cgroups+=("$ours")
  done
  (
    for cgroup in "${own_cgroups[@]}"; do echo "$BASHPID" >"$cgroup/cgroup.procs"; done
    exec "$@"
  )
}

remove_own_cgroups() {
  for cgroup in "${own_cgroups[@]}"; do
    # The kernel takes a moment to end the namespace's processes.
    for _ in {1..50}; do
      find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null && break
      sleep 0.1
    done
  done
}

isolate() {
  hostname host1.example.org
  ip address add 127.0.0.2/8 dev lo # without a second address, Slurm resolves no name
  mount -t overlay -o "lowerdir=$tools/slurm/usr:/usr" overlay /usr
  for path in /run /sys/fs/cgroup; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
  for controller in "${controllers[@]}"; do
    mkdir "/sys/fs/cgroup/$controller"
    mount -t cgroup -o "$controller" none "/sys/fs/cgroup/$controller"
  done

  mkdir -p /run/munge /run/e2e/dev/{shm,pts}
  cd /run/e2e
  for device in null:3 zero:5 random:8 urandom:9; do
    mknod -m 666 "dev/${device%:*}" c 1 "${device#*:}"
  done
  # Slurm guards these as it would a GPU's. No driver has this major, which is for local use.
  for minor in 0 1 2 3; do mknod -m 666 "dev/nvidia$minor" c 60 "$minor"; done
  ln -s /proc/self/fd dev/fd
  mount --bind dev /dev
  echo "127.0.0.1 localhost host1 host1.example.org" >hosts
  cat /etc/passwd - >passwd <<'USERS'
alice:x:5001:100::/run/e2e/work:/bin/sh
bob:x:5002:100::/run/e2e/work:/bin/sh
USERS
  for file in hosts passwd; do mount --bind "$file" "/etc/$file"; done
  cd - >/dev/null
}
