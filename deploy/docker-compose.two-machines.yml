# Add this file on both machines: `up target` on one, and `up draft orchestrator` on the other.
services:
  target:
    ports:
      - ${TARGET_IP:?set it to the private address of the target's machine}:50052:50052
  orchestrator:
    environment:
      SPECSERVE_TARGETS: ${TARGET_IP}:50052
