# Set your image and your bucket here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: localecb
resources: [../../base]
images:
  - {name: localecb, newName: your-registry/localecb}
configMapGenerator:
  - name: localecb
    behavior: merge
    literals:
      - MLFLOW_ARTIFACTS_DESTINATION=s3://your-bucket/mlflow
      # With a URI here, the daily job first takes in the files under URI/SCENARIO.
      - OTHER_INTERFACES=
patches:
  - target: {kind: RayService}
    patch: |-
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 3}
      - {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 3}
  - target: {kind: PodDisruptionBudget}
    patch: '[{"op": "replace", "path": "/spec/minAvailable", "value": 2}]'
  - target: {kind: StatefulSet, name: postgres}
    patch: |-
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 1Ti}
