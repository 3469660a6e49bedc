# One small worker, one scenario, versions on MLflow's own volume, and no schedules.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: localecb-dev
resources: [../../base]
configMapGenerator:
  - name: localecb
    behavior: merge
    literals: [SCENARIOS=menu, MLFLOW_ARTIFACTS_DESTINATION=/data/artifacts]
patches:
  - path: small.yaml
    target: {kind: RayService}
  - target: {kind: CronJob}
    patch: '[{"op": "add", "path": "/spec/suspend", "value": true}]'
  - target: {kind: PodDisruptionBudget}
    patch: '[{"op": "replace", "path": "/spec/minAvailable", "value": 0}]'
  - target: {kind: StatefulSet}
    patch: |-
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 5Gi}
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests/cpu, value: 100m}
  - target: {kind: RayJob}
    patch: |-
      - op: replace
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources
        value: {requests: {cpu: 500m, memory: 4Gi}, limits: {cpu: "2", memory: 4Gi}}
