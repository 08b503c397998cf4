apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: specserve
resources:
  - namespace.yaml
  - model-cache.yaml
  - target.yaml
  - draft.yaml
  - orchestrator.yaml
  - network-policy.yaml
patches:
  - { path: every-pod.yaml, target: { kind: Deployment } }
  - { path: model-pod.yaml, target: { kind: Deployment, name: draft|target } }
# Point these at the images that you pushed.
images:
  - { name: specserve-model, newName: specserve, newTag: cuda }
  - { name: specserve-orchestrator, newName: specserve, newTag: orchestrator }
configMapGenerator:
  - name: models
    literals:
      - target=HuggingFaceTB/SmolLM2-1.7B-Instruct
      - draft=HuggingFaceTB/SmolLM2-135M-Instruct
# Write secrets.env first: see docs/deployment.md. git ignores it.
secretGenerator:
  - name: keys
    envs: [secrets.env]
