apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  selector: {app.kubernetes.io/component: postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  selector:
    matchLabels: {app.kubernetes.io/component: postgres}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
  template:
    metadata:
      labels: {app.kubernetes.io/component: postgres}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          image: postgres:17
          args: [-c, max_connections=300]
          env:
            - {name: POSTGRES_USER, value: localecb}
            - {name: POSTGRES_DB, value: journal}
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: localecb, key: POSTGRES_PASSWORD}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          readinessProbe:
            exec:
              command: [pg_isready, -h, 127.0.0.1, -U, localecb, -d, journal]
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: first-start, mountPath: /docker-entrypoint-initdb.d}
      volumes:
        - name: first-start
          configMap: {name: postgres}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: postgres
data:
  mlflow.sql: CREATE DATABASE mlflow;
