# From the repository root:
#   docker build -f deploy/Dockerfile --target orchestrator -t specserve:orchestrator .
# and likewise with cpu and cuda, which run a draft or a target.

FROM python:3.15-slim AS base
# Models and compiled kernels are kept under HOME. Mount a volume there.
ENV HOME=/cache NUMBA_CACHE_DIR=/cache/numba PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --home-dir /cache --create-home specserve
WORKDIR /source
COPY . .
ENTRYPOINT ["specserve"]

FROM base AS orchestrator
RUN deploy/install.sh orchestrator
WORKDIR /cache
USER 10001

FROM base AS cpu
RUN deploy/install.sh cpu
WORKDIR /cache
USER 10001

FROM base AS cuda
# torch's wheels bring CUDA. Triton builds its launcher with a C compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && deploy/install.sh cuda
WORKDIR /cache
USER 10001
