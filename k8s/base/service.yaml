apiVersion: ray.io/v1
kind: RayService
metadata:
  name: localecb
spec:
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: menu
        route_prefix: /menu
        import_path: localecb_serve.deploy:build
        args:
          scenario: menu
          set:
            serving.cpus: 0.5
            serving.replicas:
              composition: [2, 16]
              semi-ts: [1, 4]
              full-cf: [1, 4]
              full-linucb: [1, 4]
              hyperbandit: [1, 4]
      - name: theme
        route_prefix: /theme
        import_path: localecb_serve.deploy:build
        args:
          scenario: theme
          set:
            serving.cpus: 0.5
            serving.fused: true
            serving.replicas.composition: [2, 8]
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: localecb}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    gcsFaultToleranceOptions:
      redisAddress: redis:6379
      redisPassword:
        valueFrom:
          secretKeyRef: {name: localecb, key: REDIS_PASSWORD}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {app.kubernetes.io/component: ray}
        spec:
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: localecb
              securityContext: *unprivileged
              envFrom: &settings
                - configMapRef: {name: localecb}
                - secretRef: {name: localecb}
              env: &journal
                - name: LOCALECB_JOURNAL_URL
                  value: postgresql://localecb:$(POSTGRES_PASSWORD)@postgres/journal
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              readinessProbe: &node-is-healthy
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              livenessProbe: *node-is-healthy
    workerGroupSpecs:
      - groupName: serving
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        template:
          metadata:
            labels: {app.kubernetes.io/component: ray, localecb/serves: "true"}
          spec:
            securityContext: *non-root
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 60
            topologySpreadConstraints:
              - maxSkew: 1
                topologyKey: kubernetes.io/hostname
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {localecb/serves: "true"}
            containers:
              - name: ray
                image: localecb
                securityContext: *unprivileged
                envFrom: *settings
                env: *journal
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "4", memory: 8Gi, ephemeral-storage: 20Gi}
                  limits: {cpu: "4", memory: 8Gi}
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  periodSeconds: 5
                  failureThreshold: 2
                # It must outlast a restart of the head, through which workers go on serving.
                livenessProbe:
                  tcpSocket: {port: 52365}
                  initialDelaySeconds: 30
                  failureThreshold: 12
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: serving
spec:
  # Kubernetes cannot count a RayCluster's pods, so only a whole minAvailable works.
  minAvailable: 1
  selector:
    matchLabels: {localecb/serves: "true"}
