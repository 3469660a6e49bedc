apiVersion: v1
kind: Service
metadata:
  name: prometheus
spec:
  selector: {app.kubernetes.io/component: prometheus}
  ports:
    - {name: prometheus, port: 9090}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: prometheus
spec:
  serviceName: prometheus
  selector:
    matchLabels: {app.kubernetes.io/component: prometheus}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
  template:
    metadata:
      labels: {app.kubernetes.io/component: prometheus}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: prometheus
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          image: prom/prometheus:v3.5.0
          args: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
          resources:
            requests: {cpu: 200m, memory: 1Gi}
            limits: {memory: 1Gi}
          readinessProbe:
            httpGet: {path: /-/ready, port: 9090}
          livenessProbe:
            httpGet: {path: /-/healthy, port: 9090}
          volumeMounts:
            - {name: data, mountPath: /prometheus}
            - {name: settings, mountPath: /etc/prometheus}
      volumes:
        - name: settings
          projected:
            sources:
              - configMap: {name: prometheus}
              - secret:
                  name: localecb
                  items:
                    - {key: LOCALECB_API_KEY, path: key}
                    - {key: auth_token, path: token}
---
# Names every Ray pod, for Prometheus to find by DNS.
apiVersion: v1
kind: Service
metadata:
  name: ray-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/component: ray}
  ports:
    - {name: metrics, port: 8080}
