"""The device plugin, which hands this node's healthy GPUs to the kubelet."""
