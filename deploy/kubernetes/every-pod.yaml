# What the three Deployments share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named specserve would set SPECSERVE_PORT
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each start would walk the whole model cache
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: specserve
          env:
            - { name: SPECSERVE_HOST, value: 0.0.0.0 }
            - { name: SPECSERVE_PROBE_PORT, value: "50059" }
            - { name: SPECSERVE_METRICS_PORT, value: "9090" }
            - name: SPECSERVE_SERVICE_TOKEN
              valueFrom: { secretKeyRef: { name: service-token, key: value } }
          ports:
            - { name: metrics, containerPort: 9090 }
          # A model service answers once its model is downloaded and loaded: allow an hour.
          startupProbe: { grpc: { port: 50059 }, periodSeconds: 5, failureThreshold: 720 }
          livenessProbe: { grpc: { port: 50059 }, timeoutSeconds: 5, failureThreshold: 6 }
          readinessProbe: { grpc: { port: 50059 }, periodSeconds: 2, timeoutSeconds: 3 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
