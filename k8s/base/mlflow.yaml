# It has no authentication: the network policies admit only Ray's pods.
apiVersion: v1
kind: Service
metadata:
  name: mlflow
spec:
  selector: {app.kubernetes.io/component: mlflow}
  ports:
    - {name: mlflow, port: 5000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: mlflow
spec:
  serviceName: mlflow
  selector:
    matchLabels: {app.kubernetes.io/component: mlflow}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
  template:
    metadata:
      labels: {app.kubernetes.io/component: mlflow}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          image: localecb
          command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "2"]
          args: [--allowed-hosts, "mlflow:5000,localhost:*,127.0.0.1:*"]
          envFrom:
            - configMapRef: {name: localecb}
          env:
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: localecb, key: POSTGRES_PASSWORD}
            - name: AWS_ACCESS_KEY_ID
              valueFrom:
                secretKeyRef: {name: localecb, key: AWS_ACCESS_KEY_ID, optional: true}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom:
                secretKeyRef: {name: localecb, key: AWS_SECRET_ACCESS_KEY, optional: true}
            - name: MLFLOW_BACKEND_STORE_URI
              value: postgresql+psycopg://localecb:$(POSTGRES_PASSWORD)@postgres/mlflow
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            # Files on their way to the object store pass through here.
            - {name: TMPDIR, value: /data}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          startupProbe: &answers
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 5
            failureThreshold: 18
          readinessProbe: *answers
          livenessProbe: *answers
          volumeMounts:
            - {name: data, mountPath: /data}
