# Required: an image built on deploy/Dockerfile that holds your tools, such as registry.example.com/tools:1.4.0
image: ""
imagePullSecrets: []

fleet: toolbus
# Required: Kafka's bootstrap servers.
kafka: ""
# Variables for both roles, such as TOOLBUS_KAFKA_SASL or OTEL_EXPORTER_OTLP_ENDPOINT. No secrets.
env: {}

executor:
  # Required: MODULE:TOOLBOX
  toolbox: ""
  # Required: a Secret with a key for each setting. It needs executor-keys and redis, and may hold
  # others, such as kafka-username, kafka-password, kafka-ca-file and redis-password.
  secret: ""
  # A Secret with a key for each secret that tools declare.
  toolSecret: ""
  env: {}
  replicas: 2
  # Give each process one CPU. Processes beyond the partitions of the calls topic get no work.
  processes: 1
  # Above your longest write: one that is still running after this becomes unknown.
  drainSeconds: 75
  # How long the toolbox's lifespan and joining the consumer group may take.
  startSeconds: 180
  resources:
    requests: {cpu: 1, memory: 256Mi}
    limits: {memory: 1Gi}
  # For a workload identity. No Kubernetes API token is mounted.
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

forwarder:
  # splunk, elasticsearch, opensearch, syslog or stdout. Empty runs no forwarder.
  sink: ""
  # Required with a sink: a Secret with auditor-keys, and others such as kafka-password and sink-token.
  secret: ""
  # Such as TOOLBUS_SINK_URL.
  env: {}
  # For events that the sink refuses.
  storage: 1Gi
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# Each list holds NetworkPolicy rules. Add `to:` with your servers' addresses to narrow the defaults.
networkPolicy:
  enabled: true
  # With TOOLBUS_KAFKA_OAUTH_URL, add the token endpoint here. A list that you set replaces the default.
  kafka:
    - ports: [{port: 9092, endPort: 9098}]
  redis:
    - ports: [{port: 6379}, {port: 6380}, {port: 26379}]
  telemetry:
    - ports: [{port: 4317}, {port: 4318}]
  sink:
    - ports: [{port: 443}, {port: 514}, {port: 6514}, {port: 8088}, {port: 9200}]
  # What the tools reach. Until their backends are listed here, they reach none.
  tools: []
  # Who may read /metrics.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}

# Scaling on lag. Needs KEDA, and a Prometheus that scrapes the executors as podMonitor does.
scaling:
  enabled: false
  prometheus: ""
  # executor.replicas is the fewest.
  maxReplicas: 6
  # Unfinished calls for each pod, running ones included.
  lag: 500
