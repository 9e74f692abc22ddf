# docs/helm.md says how to build this. It needs BuildKit or buildah, which skip unused stages.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm
ARG DCGM_IMAGE=nvidia/dcgm:4.5.2-1-ubuntu22.04

FROM ${PYTHON_IMAGE} AS build
COPY pyproject.toml requirements-dev.txt README.md LICENSE /source/
COPY src /source/src
# The constraints are the versions that the tests ran with.
RUN python -m venv --without-pip /opt/gpuwarden \
 && pip --python /opt/gpuwarden/bin/python install --no-cache-dir \
      --constraint /source/requirements-dev.txt '/source[top]'

FROM ${PYTHON_IMAGE} AS base
# The base image has no bytecode, and under a read-only root every start would compile anew.
RUN python -m compileall -q -x '/(test|tests|site-packages)/' /usr/local/lib/python3.*
COPY --from=build /opt/gpuwarden /opt/gpuwarden
RUN ln -s /opt/gpuwarden/bin/gpuwarden /usr/bin/gpuwarden \
 && ln -s /opt/gpuwarden/bin/gpuwarden /usr/bin/dcgm-exporter \
 && ln -s /opt/gpuwarden/bin/kubectl-gpuwarden /usr/bin/kubectl-gpuwarden
# For the chart's driver.source=root. That root's own folders cannot go on the library path, since
# they hold another C library. The links dangle until a driver is mounted.
RUN for folder in lib64 lib/x86_64-linux-gnu lib/aarch64-linux-gnu \
                  lib/x86_64-linux-gnu/nvidia/current lib/aarch64-linux-gnu/nvidia/current; do \
      mkdir -p /opt/driver/$folder \
      && ln -s /run/nvidia/driver/usr/$folder/libnvidia-ml.so.1 \
               /run/nvidia/driver/usr/$folder/libcuda.so.1 /opt/driver/$folder/ || exit; \
    done
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 9400
# dcgm-exporter's chart and the GPU Operator give arguments but no command. Our chart gives one.
ENTRYPOINT ["/usr/bin/dcgm-exporter"]

FROM ${DCGM_IMAGE} AS dcgm-libraries

FROM base AS dcgm
# A UBI image has them in lib64, and Ubuntu's in lib/*-linux-gnu.
RUN --mount=from=dcgm-libraries,source=/usr,target=/mnt \
    find /mnt -maxdepth 3 \( -path '/mnt/lib64/*' -o -path '/mnt/lib/*-linux-gnu/*' \) \
      \( -name 'libdcgm*' -o -name 'libnvperf_dcgm*' \) ! -type d -exec cp -P -t /usr/local/lib {} + \
 && ldconfig \
 && python -c 'import ctypes; ctypes.CDLL("libdcgm.so.4")'

# Last, so that it is what a build without --target gives.
FROM base AS slim
