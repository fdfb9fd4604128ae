image:
  # Build it from the Containerfile, and push it where the cluster can pull it.
  repository: rouse
  # Empty is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The name under which clients reach the gateway. Each model then also answers at NAME.DOMAIN.
domain: ""
# The port that they use there, if it is not the scheme's own.
publicPort: null
# ROUSE_LOG of every pod.
logLevel: error,rouse=info

# GpuPool specs by name, which the operator keeps as they are here. Set one to null to leave it out.
pools:
  cpu:
    resource: none
    deviceMemory: 2Gi
    hostMemory: 1Gi

tls:
  enabled: true
  # A Secret with tls.crt and tls.key. With neither this nor an issuer, the operator makes a certificate.
  secretName: ""
  certManager:
    # Such as {name: letsencrypt, kind: ClusterIssuer}.
    issuerRef: {}
  # Further host names or addresses for the certificate.
  extraNames: []

apiKeys:
  enabled: true
  # A Secret with keys.yaml. Empty, the operator makes one with a first key.
  secretName: ""

# What the Models of each namespace may read, besides what "*" allows to all.
allowed:
  "*":
    # Each covers all that lies under it, as do hf://org, s3://bucket/prefix and /a/folder.
    sources: ["hf://"]
    # What a Model's Secret may have as AWS_ENDPOINT_URL, AWS_ENDPOINT_URL_S3 or HF_ENDPOINT.
    endpoints: []
    # Whether a Model may have `vllm`: an image, arguments or variables. Those can run any code with a worker's identity.
    vllmSettings: false

# The namespaces whose Secrets a Model may refer to. Null is all of them.
secretNamespaces: null

# For the operator and the workers, which both read the models' sources.
storage:
  # Such as AWS_REGION, for the Models that have no secretRef.
  env: []
  envFrom: []
  # For sources that are folders, or for a store's own certificate authority.
  volumes: []
  volumeMounts: []
  # The pods' identity, such as eks.amazonaws.com/role-arn.
  serviceAccountAnnotations: {}

gateway:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # What its requests may hold while they wait or run. Beyond it, they get 429.
  queueMemory: 384Mi
  # A line for each request, with nothing of its content.
  accessLog: true
  # Such as OTEL_EXPORTER_OTLP_ENDPOINT, which turns traces on.
  env: []
  # A gateway that is told to stop has this long to finish its requests, those that wait included.
  terminationGracePeriodSeconds: 900
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  service:
    type: ClusterIP
    # Null is 443, or 80 without TLS.
    port: null
    nodePort: null
    annotations: {}

operator:
  # One leads. Another only shortens the time without a leader when a node fails.
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

worker:
  # A worker that is told to stop has this long to finish its requests, less 10 s in which it hands the others on.
  # Its other settings are in each pool's `template`.
  terminationGracePeriodSeconds: 600

vllm:
  # For Models with `engine: vllm`. It must have `vllm` on its PATH, and /bin/sh.
  image: vllm/vllm-openai:v0.32.0

# Of every pod and container. These meet the `restricted` profile.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

networkPolicy:
  enabled: true
  # Who may reach the API. Empty is anybody.
  apiFrom: []
  # Who may reach the admin routes, where only waking and parking ask for a key. Empty is nobody.
  adminFrom:
    - namespaceSelector: {}

podDisruptionBudget:
  enabled: true

# Each of these needs `domain`.
ingress:
  enabled: false
  className: ""
  annotations: {}
  # The certificate that the Ingress shows. Empty is the gateway's own.
  secretName: ""
httpRoute:
  enabled: false
  parentRefs: []

serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

# A PrometheusRule with files/alerts.yaml.
alerts:
  enabled: false
  labels: {}

# A ConfigMap with files/dashboard.json, and the label by which Grafana's sidecar finds it.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

usage:
  # A PersistentVolumeClaim in this namespace, in which the operator keeps usage records. Empty, there are only the metrics.
  claimName: ""

crds:
  # They are upgraded with the chart, and stay when it is uninstalled.
  install: true
