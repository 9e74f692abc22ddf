# What tests/e2e/run needs to know to install the package without a network.

rig_path=$(dirname "$(command -v git)")
rig_namespaces=()

install_tools() { fetch_wheels; }

isolate() {
  mount -t tmpfs -o mode=755 tmpfs /run
  mkdir /run/e2e
}

launch() { "$@"; }
