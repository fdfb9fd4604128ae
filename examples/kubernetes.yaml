# kubectl apply -f examples/kubernetes.yaml, once the chart is installed.
# A team's own pool, on which its models share a worker.
apiVersion: rouse.dev/v1alpha1
kind: GpuPool
metadata: {name: support}
spec:
  # For GPUs, leave out these two lines, and give a nodeSelector.
  resource: none
  deviceMemory: 2Gi
  hostMemory: 1Gi
  maxWorkers: 1
  namespaces: [default]
---
apiVersion: rouse.dev/v1alpha1
kind: Model
metadata: {name: support-agent, namespace: default}
spec:
  source: ibm-granite/granite-4.0-350m
  pools: [support]
  maxContext: 8192
  scaling: {parkAfter: 1m, releaseAfter: 15m}
