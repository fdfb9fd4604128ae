# rouse serve -f examples/models.yaml
# Neither model takes memory until it is asked for. An edit of this file takes effect at once.
apiVersion: rouse.dev/v1alpha1
kind: Model
metadata: {name: granite-4.0-350m}
spec:
  source: ibm-granite/granite-4.0-350m
  maxContext: 8192
  scaling: {parkAfter: 30s, releaseAfter: 5m}
---
apiVersion: rouse.dev/v1alpha1
kind: Model
metadata: {name: minilm}
spec:
  source: sentence-transformers/all-MiniLM-L6-v2
  aliases: [{name: embeddings}]
