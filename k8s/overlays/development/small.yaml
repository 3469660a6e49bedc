- op: replace
  path: /spec/serveConfigV2
  value: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: menu
        route_prefix: /menu
        import_path: localecb_serve.deploy:build
        args:
          scenario: menu
          set: {serving.cpus: 0.25, serving.fused: true}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 2}
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "1", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
