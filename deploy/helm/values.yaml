# A name on the Hugging Face hub, or a path in the image or in one of `volumes`.
model: ""
# The name that clients give. By default it is `model`.
servedModelName: ""
# The product that the Job compiles for: standard, pro, ultra, 080-ultra or ai200.
card: pro

# Built from deploy/Dockerfile, with the SDK.
image:
  repository: vllm-qaic
  tag: latest
  pullPolicy: IfNotPresent
imagePullSecrets: []
# A Secret whose keys become variables, such as HF_TOKEN and VLLM_API_KEY.
secretName: ""
# Further variables, by name.
env: {}
# For weights, adapters or a chat template. The Job and each server mount them.
volumes: []
volumeMounts: []

replicas: 1
server:
  # The model is divided among them, unless `args` sets a parallel size or num_devices.
  chips: 1
  # Engine flags, for the compile and for the server.
  args: []
  # Flags for the server alone, such as --tool-call-parser=hermes.
  serverArgs: []
  resources:
    requests: {cpu: "4", memory: 16Gi}
# With a producer, each pod also has a router, and `server` is the consumer.
producer:
  enabled: false
  chips: 1
  args: []
  serverArgs: []
  resources:
    requests: {cpu: "4", memory: 16Gi}

# The device plugin's name for one chip. An Ultra is four.
chipResource: qualcomm.com/qaic
# The id of the nodes' group `qaic`, which is the image's QAIC_GID too.
qaicGroupId: 1001
# The SDK's runtime wants 2 GB. A producer's store comes on top.
sharedMemory: 2Gi
# How long the running requests of a pod that stops may take.
drainSeconds: 120
# A new pod starts before an old one stops, which needs spare chips. With none, swap the two.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

compile:
  # Switch it off if `model` is a folder or a repository that `vllm-qaic compile` has written.
  enabled: true
  # `vllm-qaic plan` estimates the memory and the disk that an export takes.
  resources:
    requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 100Gi}
  volume:
    existingClaim: ""
    size: 200Gi
    storageClassName: ""
    accessMode: ReadWriteMany

service:
  type: ClusterIP
  port: 8000

# This needs KEDA, and a Prometheus that gives each series the labels `namespace` and `pod`.
autoscaling:
  enabled: false
  maxReplicas: 4
  # slots, or busy for a model that pools and so has no slots.
  metric: slots
  targetPercent: 75
  prometheusAddress: http://prometheus.monitoring.svc:9090

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # For all three.
  labels: {}

nodeSelector: {}
tolerations: []
affinity: {}
