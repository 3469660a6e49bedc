apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: every-job
spec:
  suspend: true
  shutdownAfterJobFinishes: true
  submissionMode: HTTPMode
  backoffLimit: 1
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: localecb}
    headGroupSpec:
      template:
        metadata:
          labels: {app.kubernetes.io/component: ray}
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: localecb
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              envFrom:
                - configMapRef: {name: localecb}
                - secretRef: {name: localecb}
              env:
                - name: LOCALECB_JOURNAL_URL
                  value: postgresql://localecb:$(POSTGRES_PASSWORD)@postgres/journal
              resources:
                requests: {cpu: "2", memory: 12Gi, ephemeral-storage: 20Gi}
                limits: {cpu: "2", memory: 12Gi}
              readinessProbe: &node-is-healthy
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *node-is-healthy
