# -- The model

# A hub name, or a folder in one of `volumeMounts`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The cards that one replica spreads the model over, all on one node.
tensorParallelSize: 1
# More flags of `beamwright serve`, such as "--quantization=int8".
extraArgs: []

# -- Access

# Required. A Secret with the keys `api-key` and `triton-api-key`, and `hf-token` for a gated model.
keySecret: ""
# A Secret of the type kubernetes.io/tls, for the OpenAI and gRPC ports.
tlsSecret: ""
# "::" where a pod's first address is IPv6.
host: 0.0.0.0
serviceType: ClusterIP

# -- The pods

# Built from deploy/Dockerfile. The tag defaults to the chart's appVersion.
image: beamwright
imageTag: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# Unused under `autoscaling`.
replicas: 1
# A replica asks for `tensorParallelSize` of these. "" serves on the CPU.
gpuResource: nvidia.com/gpu
resources:
  requests:
    cpu: 4
    memory: 16Gi
# /dev/shm, through which tensors pass between Triton's processes. It counts as the pod's memory.
sharedMemory: 2Gi
# A PersistentVolumeClaim that keeps downloads and compiled kernels. Without one, each pod downloads.
cacheClaim: ""
env: []
volumes: []
volumeMounts: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""

# -- Starting and stopping

# Time to download and load the model.
startupSeconds: 1800
# After SIGTERM: time in which a replica is unready but still serves, for balancers to notice.
shutdownDelaySeconds: 10
# After that: time for open requests to finish.
drainSeconds: 60
# An upgrade needs the cards of one more replica. With none to spare, swap these two numbers.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

# -- Scaling and watching

# Needs Prometheus and prometheus-adapter. The target that asks for more replicas wins.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingPerReplica: 4
  # Keeps busy replicas once they have emptied the queue.
  activePerReplica: 128
  scaleDownDelaySeconds: 600

# For the Prometheus Operator. Pods also have the prometheus.io annotations.
podMonitor:
  enabled: false
  labels: {}

# A ConfigMap that Grafana's sidecar loads.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# vllm-router, which sends requests that share a prefix to the same replica.
router:
  enabled: false
  # Built from deploy/Dockerfile with --target router. It has the tag `imageTag`.
  image: beamwright-router
  policy: cache_aware
  extraArgs: []
  resources:
    requests:
      cpu: 1
      memory: 1Gi
