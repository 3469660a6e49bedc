apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - service.yaml
  - jobs.yaml
  - schedules.yaml
  - mlflow.yaml
  - postgres.yaml
  - redis.yaml
  - network.yaml
  - monitoring
patches:
  - path: job-cluster.yaml
    target: {kind: RayJob}
images:
  - {name: localecb, newTag: 0.1.0}
configMapGenerator:
  - name: localecb
    envs: [settings.env]
    # Kustomize would not find a hashed name's uses inside KubeRay's resources.
    options: {disableNameSuffixHash: true}
