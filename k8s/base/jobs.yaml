# These stay suspended. The schedules start copies of them, and job-cluster.yaml has all they share.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hourly
spec:
  entrypoint: each-scenario snapshot
  activeDeadlineSeconds: 3300
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: daily
spec:
  entrypoint: each-scenario retrain
  activeDeadlineSeconds: 43200
