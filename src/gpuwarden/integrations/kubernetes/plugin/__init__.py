"""The device plugin, which offers this node's healthy GPUs to the kubelet."""
