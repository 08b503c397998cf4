# One machine, on CPUs. docs/deployment.md has the commands.
name: specserve

x-environment: &environment
  SPECSERVE_HOST: 0.0.0.0
  SPECSERVE_METRICS_PORT: "9090"
  SPECSERVE_SERVICE_TOKEN: ${SPECSERVE_SERVICE_TOKEN:?set it to a secret for the services to share}

x-service: &service
  restart: unless-stopped
  stop_grace_period: 40s
  init: true
  cap_drop: [ALL]

x-model: &model
  <<: *service
  image: specserve:cpu
  build: { context: .., dockerfile: deploy/Dockerfile, target: cpu }
  volumes: ["cache:/cache"]

services:
  target:
    <<: *model
    command: [target]
    shm_size: 1g # NCCL's, between the ranks
    environment:
      <<: *environment
      SPECSERVE_MODEL: ${SPECSERVE_TARGET:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      SPECSERVE_SERVED_MODEL_NAME: ${SPECSERVE_SERVED_MODEL_NAME:-}
      SPECSERVE_TENSOR_PARALLEL_SIZE: ${SPECSERVE_TENSOR_PARALLEL_SIZE:-1}
      HF_TOKEN: ${HF_TOKEN:-}

  draft:
    <<: *model
    command: [draft]
    environment:
      <<: *environment
      SPECSERVE_MODEL: ${SPECSERVE_DRAFT:-HuggingFaceTB/SmolLM2-135M-Instruct}
      SPECSERVE_TARGET: ${SPECSERVE_TARGET:-HuggingFaceTB/SmolLM2-1.7B-Instruct} # for a head
      HF_TOKEN: ${HF_TOKEN:-}

  orchestrator:
    <<: *service
    image: specserve:orchestrator
    build: { context: .., dockerfile: deploy/Dockerfile, target: orchestrator }
    command: [orchestrator]
    environment:
      <<: *environment
      SPECSERVE_TARGETS: ${SPECSERVE_TARGETS:-target:50052}
      SPECSERVE_DRAFTS: draft:50051
      SPECSERVE_API_KEY: ${SPECSERVE_API_KEY:?set it to a key for clients}
    ports:
      - ${SPECSERVE_PUBLISH:-127.0.0.1}:50050:50050
      - ${SPECSERVE_PUBLISH:-127.0.0.1}:8000:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 5s
      start_period: 30m

volumes:
  cache:
