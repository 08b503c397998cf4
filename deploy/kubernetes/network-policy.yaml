# Only orchestrators reach the models.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: models
spec:
  podSelector:
    matchExpressions:
      - { key: app, operator: In, values: [draft, target] }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: orchestrator }
      ports: [{ port: 50051 }, { port: 50052 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: clients
spec:
  podSelector:
    matchLabels: { app: orchestrator }
  ingress:
    - ports: [{ port: 50050 }, { port: 8000 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: metrics
spec:
  podSelector: {}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: 9090 }]
