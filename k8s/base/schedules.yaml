apiVersion: v1
kind: ServiceAccount
metadata:
  name: schedules
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: schedules
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [get, list, watch, create]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [hourly-run, daily-run]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: schedules
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: schedules}
subjects:
  - {kind: ServiceAccount, name: schedules}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: hourly
spec:
  schedule: "5 * * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: schedules
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: start
              image: localecb
              command: [start-job, hourly]
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 256Mi}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: daily
spec:
  schedule: "30 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: schedules
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: start
              image: localecb
              command: [start-job, daily]
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 256Mi}
