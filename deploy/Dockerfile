# From the root of a clone:
#   docker build --file deploy/Dockerfile --tag beamwright:0.1.0 .
#   docker build --file deploy/Dockerfile --tag beamwright-router:0.1.0 --target router .

# The Debian and Python that the tests run on. Triton and CUDA's libraries come as wheels.
FROM python:3.11-slim-bookworm AS base
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache beamwright

FROM base AS router
COPY deploy/router-requirements.txt /src/
RUN pip install --no-cache-dir --requirement /src/router-requirements.txt
USER 10001
EXPOSE 9000
ENTRYPOINT ["vllm-router"]

FROM base AS server
# The GPU kernels' launchers are compiled at start-up.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt /src/
COPY backend_src /src/backend_src
COPY client /src/client
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[audio,quantized]'
# Some clusters, such as GKE, mount the driver in /usr/local/nvidia.
ENV BEAMWRIGHT_HOST=0.0.0.0 \
    HOME=/cache \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /cache
EXPOSE 8000 8001 8002 9000
ENTRYPOINT ["beamwright", "serve"]
