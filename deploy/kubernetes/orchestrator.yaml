apiVersion: apps/v1
kind: Deployment
metadata:
  name: orchestrator
spec:
  selector:
    matchLabels: { app: orchestrator }
  template:
    metadata:
      labels: { app: orchestrator }
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: specserve
          args: [orchestrator]
          image: specserve-orchestrator
          env:
            - { name: SPECSERVE_TARGETS, value: "target:50052" }
            - { name: SPECSERVE_DRAFTS, value: "draft:50051" }
            - name: SPECSERVE_API_KEY
              valueFrom: { secretKeyRef: { name: api-key, key: value } }
          resources:
            requests: { cpu: "1", memory: 512Mi }
          # New connections arrive until every node has heard that this pod is leaving.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          readinessProbe: { grpc: { service: specserve.v1.Orchestrator } }
---
apiVersion: v1
kind: Service
metadata:
  name: orchestrator
spec:
  selector: { app: orchestrator }
  ports:
    - { name: grpc, port: 50050, appProtocol: kubernetes.io/h2c }
    - { name: http, port: 8000 }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: orchestrator
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: orchestrator }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # One orchestrator can use about one core.
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 50 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: orchestrator
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: orchestrator }
