apiVersion: apps/v1
kind: Deployment
metadata:
  name: target
spec:
  selector:
    matchLabels: { app: target }
  # Orchestrators must have found a new pod, through DNS and its caches, before an old one goes.
  minReadySeconds: 35
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: target }
    spec:
      terminationGracePeriodSeconds: 915
      containers:
        - name: specserve
          args: [target]
          env:
            - name: SPECSERVE_MODEL
              valueFrom: { configMapKeyRef: { name: target, key: model } }
            - name: SPECSERVE_SERVED_MODEL_NAME
              valueFrom: { configMapKeyRef: { name: target, key: served-model-name } }
            - name: SPECSERVE_TENSOR_PARALLEL_SIZE
              valueFrom: { configMapKeyRef: { name: target, key: tensor-parallel-size } }
            # The last pod of a version has nobody to hand its streams to, so let them finish.
            - { name: SPECSERVE_DRAIN_SECONDS, value: "900" }
          resources:
            requests: { cpu: "2", memory: 16Gi }
            limits: { nvidia.com/gpu: "1" } # set from tensor-parallel-size
          readinessProbe: { grpc: { service: specserve.v1.Target } }
          volumeMounts:
            - { name: shared-memory, mountPath: /dev/shm } # NCCL's, between the ranks
      volumes:
        - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: target
spec:
  selector: { app: target }
  clusterIP: None # the orchestrator chooses among the pods itself
  ports:
    - { name: grpc, port: 50052 }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: target
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: target }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    # Beyond a few dozen sessions, a pass has no cheap rows left for draft tokens.
    - type: Pods
      pods:
        metric: { name: specserve_sessions }
        target: { type: AverageValue, averageValue: "24" }
    # Long contexts fill the cache first.
    - type: Pods
      pods:
        metric: { name: specserve_cache_use }
        target: { type: AverageValue, averageValue: "700m" }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: target
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: target }
