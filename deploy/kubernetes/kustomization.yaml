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
# Each has its own ConfigMap or Secret, so that a change restarts only the pods that read it.
configMapGenerator:
  - name: target
    literals:
      - model=HuggingFaceTB/SmolLM2-1.7B-Instruct
      # What clients call it. Keep this when you change the model, and no request fails.
      - served-model-name=default
      - tensor-parallel-size=1 # GPUs for each pod
  - name: draft
    literals:
      - model=HuggingFaceTB/SmolLM2-135M-Instruct
      - target= # if that is a head, the target that it was made for
# Write secrets.env first: see docs/deployment.md. git ignores it.
secretGenerator:
  - { name: keys, envs: [secrets.env], options: { disableNameSuffixHash: true } }
  - { name: api-key, literals: [value=] }
  - { name: service-token, literals: [value=] }
replacements:
  - source: { kind: ConfigMap, name: target, fieldPath: data.tensor-parallel-size }
    targets:
      - select: { kind: Deployment, name: target }
        fieldPaths: ["spec.template.spec.containers.0.resources.limits.[nvidia.com/gpu]"]
  - source: { kind: Secret, name: keys, fieldPath: data.api-key }
    targets: [{ select: { kind: Secret, name: api-key }, fieldPaths: [data.value] }]
  - source: { kind: Secret, name: keys, fieldPath: data.service-token }
    targets: [{ select: { kind: Secret, name: service-token }, fieldPaths: [data.value] }]
