---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: models.rouse.dev
spec:
  group: rouse.dev
  names:
    categories:
    - rouse
    kind: Model
    plural: models
    shortNames:
    - mdl
    singular: model
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.tier
      name: Tier
      type: string
    - jsonPath: .status.replicas
      name: Replicas
      type: integer
    - jsonPath: .status.predictedMemory
      name: VRAM
      type: string
    - jsonPath: .status.url
      name: URL
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.pool
      name: Pool
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A model that Rouse serves, and wakes when a request comes.
        properties:
          spec:
            description: What is served, and how it scales.
            properties:
              aliases:
                description: What clients may also put in `model`.
                items:
                  properties:
                    name:
                      description: The alias.
                      maxLength: 253
                      minLength: 1
                      type: string
                    weight:
                      description: >-
                        Models of one namespace that each give an alias a weight split its
                        conversations in that proportion.
                      format: int32
                      maximum: 2147483647.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                  required:
                  - name
                  type: object
                maxItems: 32
                nullable: true
                type: array
              base:
                description: >-
                  Another Model of this namespace, if `source` is a PEFT LoRA adapter of it. The
                  adapter is served by that one's replicas, and follows its pools, priority, batch
                  and scaling.
                maxLength: 253
                minLength: 1
                nullable: true
                type: string
              capture:
                description: >-
                  Keeps the prompt and raw output of its latest requests in memory, for the API
                  key that sent them to read.
                nullable: true
                type: boolean
              chatTemplate:
                description: A Jinja chat template, to use instead of the checkpoint's.
                maxLength: 131072
                minLength: 1
                nullable: true
                type: string
              engine:
                description: >-
                  With vllm, its worker runs a vLLM, which has more architectures and can use
                  several GPUs, but takes far longer to start. Left out, native.
                enum:
                - native
                - vllm
                - null
                nullable: true
                type: string
              exclusive:
                default: false
                description: While it serves, no other model does on its device.
                nullable: true
                type: boolean
              gpus:
                description: "The GPUs of one node that a replica is spread over, with `engine: vllm`. Left out, as its memory plan says."
                format: int32
                maximum: 16.0
                minimum: 1.0
                nullable: true
                type: integer
              maxBatch:
                default: 64
                description: Requests that a replica runs at once.
                format: int32
                maximum: 512.0
                minimum: 1.0
                nullable: true
                type: integer
              maxContext:
                description: >-
                  The most tokens in a prompt and its reply. Left out, the checkpoint's own
                  context.
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                nullable: true
                type: integer
              maxPrefillChunk:
                description: >-
                  The most prompt tokens in a step while other requests decode. Fewer keep their
                  streams smoother, and make prompts slower. Left out, as suits the device.
                format: int32
                maximum: 2147483647.0
                minimum: 1.0
                nullable: true
                type: integer
              pools:
                description: >-
                  The GpuPools that may serve it, in order of preference. Left out, any that
                  fits, the cheapest first.
                items:
                  type: string
                maxItems: 32
                nullable: true
                type: array
              priority:
                default: 0
                description: A model never evicts one of higher priority.
                format: int32
                nullable: true
                type: integer
              quantization:
                description: >-
                  With int8 the weights are rounded as they are loaded, and take about half the
                  memory. Only CPU workers serve that.
                enum:
                - none
                - int8
                - null
                nullable: true
                type: string
              regions:
                description: >-
                  It is placed and cached only in GpuPools whose `region` is one of these. Left
                  out, in any.
                items:
                  type: string
                maxItems: 32
                minItems: 1
                nullable: true
                type: array
              scaling:
                default: {}
                description: How many replicas it has, and when they sleep.
                nullable: true
                properties:
                  maxReplicas:
                    description: >-
                      The most replicas, each on a worker of its own. Left out, 4, or minReplicas if
                      that is more.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  maxWait:
                    default: 10m
                    description: A request that has waited this long in the queue fails.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                      rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
                  minReplicas:
                    default: 0
                    description: Replicas that are kept serving without requests, and never evicted.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                  parkAfter:
                    default: 1m
                    description: It moves to host memory this long after its last request ends.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                      rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
                  releaseAfter:
                    default: 10m
                    description: It is unloaded this long after its last request ends.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                      rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
                  targetConcurrency:
                    default: 8
                    description: Queued and running requests for each replica.
                    format: int32
                    maximum: 2147483647.0
                    minimum: 1.0
                    nullable: true
                    type: integer
                  toolWait:
                    default: 30s
                    description: >-
                      After a reply with tool calls, the model and that conversation's KV are the
                      last to be evicted for this long. 0s turns that off.
                    maxLength: 32
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                      rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
                type: object
                x-kubernetes-validations:
                - message: minReplicas is above maxReplicas; raise maxReplicas, or leave it out
                  rule: "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas"
              secretRef:
                description: >-
                  A Secret in this namespace with the settings for the source, such as
                  AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL, AWS_REGION or HF_TOKEN. Left
                  out, the pods' own identity is used.
                nullable: true
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                required:
                - name
                type: object
              source:
                description: "The checkpoint: s3://bucket/prefix, hf://org/name[@revision], a bare org/name, or the absolute path of a folder."
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: >-
                    is not a model source; write s3://bucket/prefix, hf://org/name[@revision] or an
                    absolute path
                  rule: >-
                    self.matches('^(s3://[^/]+(/.*)?|(hf://)?[A-Za-z0-9_][-A-Za-z0-9_.]*/[A-Za-z0-9_][-A-Za-z0-9_.]*(@.+)?/?|/.+)$')
              speculation:
                description: Drafts of a reply's next tokens, which make it faster and leave it the same.
                nullable: true
                properties:
                  draftSource:
                    description: >-
                      A much smaller checkpoint with the same tokenizer, which drafts where nothing
                      can be looked up. It is written as `source` is, and read with the same Secret.
                    maxLength: 1024
                    nullable: true
                    type: string
                    x-kubernetes-validations:
                    - message: >-
                        is not a model source; write s3://bucket/prefix, hf://org/name[@revision] or an
                        absolute path
                      rule: >-
                        self.matches('^(s3://[^/]+(/.*)?|(hf://)?[A-Za-z0-9_][-A-Za-z0-9_.]*/[A-Za-z0-9_][-A-Za-z0-9_.]*(@.+)?/?|/.+)$')
                  enabled:
                    default: true
                    description: Whether there are any drafts.
                    nullable: true
                    type: boolean
                type: object
              toolFormat:
                description: How the model writes tool calls. Left out, as its chat template teaches it.
                enum:
                - generic
                - hermes
                - qwen3-xml
                - granite3
                - llama3
                - mistral
                - mistral-id
                - mistral-list
                - internlm2
                - harmony
                - deepseek-v3.1
                - deepseek-v3.2
                - deepseek-v4
                - deepseek-v4.1
                - null
                nullable: true
                type: string
              tools:
                description: >-
                  Ways to make tool calls cheaper. Each is off unless it is set, and a reply says
                  when one was applied.
                nullable: true
                properties:
                  cascade:
                    description: >-
                      A smaller model that is asked first. This one is asked only if that writes no
                      call, or is unsure.
                    nullable: true
                    properties:
                      minConfidence:
                        default: 0.5
                        description: Its calls are taken if it gave each of their tokens at least this probability.
                        format: double
                        maximum: 1.0
                        minimum: 0.0
                        nullable: true
                        type: number
                      model:
                        description: The name of a Model in this namespace.
                        maxLength: 253
                        minLength: 1
                        type: string
                    required:
                    - model
                    type: object
                  resultCache:
                    description: >-
                      The tools whose results are remembered. When the model makes the same call
                      again for the same API key, it is given that result, and the caller is not asked.
                    items:
                      properties:
                        lifetime:
                          description: How long a result is used, from when it arrives.
                          maxLength: 32
                          type: string
                          x-kubernetes-validations:
                          - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                            rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
                        name:
                          description: The tool's name.
                          maxLength: 256
                          minLength: 1
                          type: string
                      required:
                      - lifetime
                      - name
                      type: object
                    maxItems: 128
                    nullable: true
                    type: array
                  routing:
                    description: >-
                      Of a request with many tools, shows the model only those that its user's
                      messages are about.
                    nullable: true
                    properties:
                      model:
                        description: The name of a Model in this namespace that makes embeddings.
                        maxLength: 253
                        minLength: 1
                        type: string
                      topTools:
                        default: 8
                        description: >-
                          How many tools a message brings in. A request with no more than these is left
                          as it is.
                        format: int32
                        maximum: 512.0
                        minimum: 1.0
                        nullable: true
                        type: integer
                    required:
                    - model
                    type: object
                  slimSchemas:
                    description: >-
                      Shows the model its tools' schemas without what tells it nothing. Calls are
                      still held to the whole schemas.
                    nullable: true
                    type: boolean
                type: object
              vllm:
                description: How vLLM is started. In a cluster, the chart must allow this to the namespace.
                nullable: true
                properties:
                  args:
                    description: Further arguments of `vllm serve`.
                    items:
                      type: string
                    maxItems: 128
                    nullable: true
                    type: array
                  env:
                    additionalProperties:
                      type: string
                    description: Variables for vLLM's process.
                    nullable: true
                    type: object
                  image:
                    description: In a cluster, an image that has `vllm` on its PATH. Left out, the chart's.
                    maxLength: 512
                    minLength: 1
                    nullable: true
                    type: string
                type: object
            required:
            - source
            type: object
          status:
            description: What the operator has found.
            nullable: true
            properties:
              conditions:
                default: []
                description: "Ready: it takes requests, asleep or not. Awake: a replica serves. UpToDate: its latest spec is in use. AliasesAccepted: it has all its aliases."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                description: The generation of the spec that this is about.
                format: int64
                nullable: true
                type: integer
              pinned:
                description: >-
                  The version that last served. A new operator begins with it, whatever the spec
                  says.
                nullable: true
                properties:
                  draftSource:
                    description: As the spec had it.
                    nullable: true
                    type: string
                  exactDraftSource:
                    description: With a commit in place of a branch or tag.
                    nullable: true
                    type: string
                  exactSource:
                    description: With a commit in place of a branch or tag.
                    type: string
                  maxBatch:
                    description: As the spec had it.
                    format: int64
                    type: integer
                  maxContext:
                    description: As the spec had it.
                    format: int64
                    nullable: true
                    type: integer
                  quantization:
                    default: none
                    description: As the spec had it.
                    enum:
                    - none
                    - int8
                    type: string
                  source:
                    description: As the spec had it.
                    type: string
                  vllm:
                    description: Present if its engine was vLLM.
                    nullable: true
                    properties:
                      gpus:
                        description: As the spec had it.
                        format: int32
                        nullable: true
                        type: integer
                      settings:
                        description: As the spec had them.
                        properties:
                          args:
                            description: Further arguments of `vllm serve`.
                            items:
                              type: string
                            maxItems: 128
                            nullable: true
                            type: array
                          env:
                            additionalProperties:
                              type: string
                            description: Variables for vLLM's process.
                            nullable: true
                            type: object
                          image:
                            description: In a cluster, an image that has `vllm` on its PATH. Left out, the chart's.
                            maxLength: 512
                            minLength: 1
                            nullable: true
                            type: string
                        type: object
                      workers:
                        description: Which of the pool's workers served it.
                        type: string
                    required:
                    - settings
                    - workers
                    type: object
                required:
                - exactSource
                - maxBatch
                - source
                type: object
              pool:
                description: The GpuPool that it is served in.
                nullable: true
                type: string
              predictedBytes:
                description: The same in bytes.
                format: int64
                nullable: true
                type: integer
              predictedMemory:
                description: The device memory that a replica needs, rounded.
                nullable: true
                type: string
              replicas:
                description: The replicas that serve.
                format: int32
                nullable: true
                type: integer
              revision:
                description: >-
                  A hash of the exact files that requests go to, and their quantization if they
                  have one.
                nullable: true
                type: string
              tier:
                description: "The nearest place that holds its weights: serving, parked, cached or remote."
                nullable: true
                type: string
              url:
                description: The base URL for an OpenAI client.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: Model
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: gpupools.rouse.dev
spec:
  group: rouse.dev
  names:
    categories:
    - rouse
    kind: GpuPool
    plural: gpupools
    shortNames:
    - gpool
    singular: gpupool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .spec.resource
      name: Resource
      type: string
    - jsonPath: .status.usableMemory
      name: Memory
      type: string
    - jsonPath: .status.workers
      name: Workers
      type: integer
    - jsonPath: .status.maxWorkers
      name: Max
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Workers that are all alike. Models in one pool may share a process.
        properties:
          spec:
            description: Which nodes, which device, and how many workers.
            properties:
              cache:
                default:
                  size: 50Gi
                description: Where workers keep packed weights.
                properties:
                  claimName:
                    description: >-
                      A PersistentVolumeClaim in the operator's namespace, which all its workers
                      mount. With neither this nor hostPath, a worker's cache ends with it.
                    nullable: true
                    type: string
                  hostPath:
                    description: >-
                      A folder on each node, which user 65532 must be able to write. The `restricted`
                      security profile forbids it.
                    nullable: true
                    pattern: ^/.+
                    type: string
                  size:
                    default: 50Gi
                    description: Beyond this, the weights least recently used are deleted.
                    maxLength: 32
                    type: string
                    x-kubernetes-validations:
                    - message: is not a size; write it with a unit, as in 512Mi or 80Gi
                      rule: self.matches('^(0|[0-9]{1,6}([.][0-9]+)? ?(Ki|Mi|Gi|Ti|k|M|G|T)B?)$')
                type: object
                x-kubernetes-validations:
                - message: set claimName or hostPath, not both
                  rule: "!has(self.claimName) || !has(self.hostPath)"
              device:
                description: What its workers compute on. Left out, cuda, unless resource is none.
                enum:
                - cpu
                - cuda
                - null
                nullable: true
                type: string
              deviceMemory:
                description: >-
                  Each worker's, of which a GPU's keeps 1.75Gi for itself. Left out, the least
                  nvidia.com/gpu.memory label of its nodes.
                maxLength: 32
                nullable: true
                type: string
                x-kubernetes-validations:
                - message: is not a size; write it with a unit, as in 512Mi or 80Gi
                  rule: self.matches('^(0|[0-9]{1,6}([.][0-9]+)? ?(Ki|Mi|Gi|Ti|k|M|G|T)B?)$')
              hostMemory:
                default: 8Gi
                description: Each worker's memory for parked models.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: is not a size; write it with a unit, as in 512Mi or 80Gi
                  rule: self.matches('^(0|[0-9]{1,6}([.][0-9]+)? ?(Ki|Mi|Gi|Ti|k|M|G|T)B?)$')
              maxWorkers:
                description: >-
                  Left out, as many as its nodes have devices, or for the CPU one for each node.
                  Set it higher to have a node autoscaler add nodes.
                format: int32
                maximum: 10000.0
                minimum: 1.0
                nullable: true
                type: integer
              minResidency:
                default: 5s
                description: A busy model serves at least this long before it gives way to one that waits.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                  rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
              minWorkers:
                default: 0
                description: Workers that are kept, with or without models.
                format: int32
                maximum: 10000.0
                minimum: 0.0
                type: integer
              namespaces:
                description: The namespaces whose Models may use it. Left out, all.
                items:
                  type: string
                nullable: true
                type: array
              nodeSelector:
                additionalProperties:
                  type: string
                description: The labels of its nodes.
                nullable: true
                type: object
              pendingTimeout:
                default: 5m
                description: >-
                  When a pod has not started for this long, the models that need it try their
                  next pool, or else fail their requests.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: is not a time; write it with units, as in 90s, 10m or 1h30m
                  rule: self.matches('^([0-9]{1,9}(ms|s|m|h|d) ?)+$')
              pricePerHour:
                description: >-
                  Of a worker. Usage is priced by it, and a model that names no pools tries the
                  cheapest first.
                format: double
                minimum: 0.0
                nullable: true
                type: number
              region:
                description: Only nodes with this topology.kubernetes.io/region.
                nullable: true
                type: string
              resource:
                default: nvidia.com/gpu
                description: The device resource of which each worker requests one, or `none` for the CPU.
                maxLength: 253
                pattern: ^(none|[^/]+/[^/]+)$
                type: string
              spareWorkers:
                default: 0
                description: Empty workers that are kept ready.
                format: int32
                maximum: 10000.0
                minimum: 0.0
                type: integer
              template:
                description: >-
                  A pod template, which is merged over the workers' own. Their container is named
                  `worker`.
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-validations:
            - message: a pool without a device needs deviceMemory
              rule: self.resource != 'none' || has(self.deviceMemory)
            - message: minWorkers or spareWorkers is above maxWorkers; raise maxWorkers
              rule: "!has(self.maxWorkers) || (self.minWorkers <= self.maxWorkers && self.spareWorkers <= self.maxWorkers)"
          status:
            description: What the operator has found.
            nullable: true
            properties:
              conditions:
                default: []
                description: "Ready: it can start a worker, or has all that it may have."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              maxWorkers:
                description: The most that it may have now.
                format: int32
                nullable: true
                type: integer
              observedGeneration:
                description: The generation of the spec that this is about.
                format: int64
                nullable: true
                type: integer
              usableBytes:
                description: The same in bytes. It is kept while the pool has no node to tell it.
                format: int64
                nullable: true
                type: integer
              usableMemory:
                description: What each worker has for its models, rounded.
                nullable: true
                type: string
              workers:
                description: Its pods.
                format: int32
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: GpuPool
        type: object
        x-kubernetes-validations:
        - message: >-
            the name goes into those of pods; use at most 32 lower-case letters, digits and
            dashes
          rule: self.metadata.name.matches('^[a-z0-9][-a-z0-9]{0,31}$')
    served: true
    storage: true
    subresources:
      status: {}
