apiVersion: apps/v1
kind: Deployment
metadata:
  name: draft
spec:
  selector:
    matchLabels: { app: draft }
  template:
    metadata:
      labels: { app: draft }
    spec:
      terminationGracePeriodSeconds: 45
      containers:
        - name: specserve
          args: [draft]
          env:
            - name: SPECSERVE_MODEL
              valueFrom: { configMapKeyRef: { name: draft, key: model } }
            - name: SPECSERVE_TARGET
              valueFrom: { configMapKeyRef: { name: draft, key: target } }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { nvidia.com/gpu: 1 }
          readinessProbe: { grpc: { service: specserve.v1.Draft } }
---
apiVersion: v1
kind: Service
metadata:
  name: draft
spec:
  selector: { app: draft }
  clusterIP: None # the orchestrator chooses among the pods itself
  ports:
    - { name: grpc, port: 50051 }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: draft
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: draft }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # The rate of specserve_busy_seconds_total: the share of time spent in the model.
    - type: Pods
      pods:
        metric: { name: specserve_busy_per_second }
        target: { type: AverageValue, averageValue: "700m" }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: draft
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: draft }
