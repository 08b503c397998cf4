# Add this file to run both models on this machine's GPUs.
x-gpu: &gpu
  image: specserve:cuda
  build: { target: cuda }
  environment:
    SPECSERVE_DEVICE: cuda
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  target: *gpu
  draft: *gpu
