# One image for Ray's nodes, the schedules and MLflow. From the repository's root:
#
#   docker build -f k8s/Dockerfile -t localecb:0.1.0 .
FROM rancher/kubectl:v1.34.1 AS kubectl

FROM python:3.14-slim-trixie
RUN useradd --create-home --uid 1000 ray

# An index of CPU builds of PyTorch saves about 5 GB.
ARG PIP_EXTRA_INDEX_URL
COPY . /source
RUN pip install --no-cache-dir -c /source/constraints.txt '/source[s3]' && rm -r /source
COPY --from=kubectl /bin/kubectl /usr/local/bin/
COPY --chmod=755 k8s/each-scenario k8s/start-job /usr/local/bin/

USER 1000
WORKDIR /home/ray
# Kernels compiled for any x86-64 CPU with AVX2 are reused by every node, whatever built the image.
ENV NUMBA_CPU_NAME=x86-64-v3 NUMBA_CPU_FEATURES=+avx2,+fma
RUN localecb compile
