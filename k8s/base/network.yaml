apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nothing-else
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: ray}
    - from:
        - namespaceSelector:
            matchLabels: {localecb/client: "true"}
      ports:
        - port: 8000
    - from:
        - namespaceSelector:
            matchLabels: {localecb/operator: "true"}
      ports:
        - port: 8265
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: prometheus}
      ports:
        - port: 8000
        - port: 8080
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: postgres}
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [ray, mlflow]}
      ports:
        - port: 5432
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: mlflow}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: ray}
      ports:
        - port: 5000
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: ray}
      ports:
        - port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: prometheus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: prometheus}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {localecb/monitoring: "true"}
      ports:
        - port: 9090
