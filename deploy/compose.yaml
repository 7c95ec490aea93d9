# A whole fleet on one machine, serving the Meridian example. Kafka and Redis have no passwords here,
# so only the trace viewer is published, on loopback: http://127.0.0.1:16686
#
#   docker compose -f deploy/compose.yaml up --build --detach --wait
#   docker compose -f deploy/compose.yaml run --rm shell \
#       call lookup_account '{"accountId": "acct_eu_1"}' --tenant meridian-eu --role account:read
#   docker compose -f deploy/compose.yaml logs forwarder
name: toolbus

x-toolbus: &toolbus
  image: ${IMAGE:-toolbus}
  pull_policy: never
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    setup: {condition: service_completed_successfully}

x-settings: &settings
  TOOLBUS_KAFKA: kafka:9092
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://traces:4318/v1/traces

services:
  kafka:
    image: docker.io/apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]
      interval: 10s
      timeout: 30s
      retries: 12

  redis:
    image: docker.io/library/redis:8
    command: >-
      redis-server --appendonly yes --appendfsync always --maxmemory-policy noeviction --protected-mode no
      --save "" --auto-aof-rewrite-min-size 512mb --auto-aof-rewrite-percentage 300
    volumes: ["redis:/data"]
    networks: [ledger]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  traces:
    image: docker.io/jaegertracing/all-in-one:1.65.0
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

  # Makes the keys once, gives each role its own file, and makes the topics.
  setup:
    <<: *toolbus
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    user: "0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /keys/all/issuer.json || toolbus keys new --dir /keys/all --issuer compose
        for role in issuer executor auditor; do
          install -m 400 -o 65532 /keys/all/$$role.json /keys/$$role/
        done
        toolbus topics apply --service shell
    environment: *settings
    volumes:
      - all-keys:/keys/all
      - issuer-keys:/keys/issuer
      - executor-keys:/keys/executor
      - auditor-keys:/keys/auditor
    depends_on:
      kafka: {condition: service_healthy}

  executor:
    <<: *toolbus
    command: [run, "${TOOLBOX:-toolbus_meridian.tools:tools}"]
    deploy: {replicas: 2}
    environment:
      <<: *settings
      TOOLBUS_REDIS: redis://redis:6379
      TOOLBUS_EXECUTOR_KEYS: /keys/executor.json
      TOOLBUS_DRAIN_SECONDS: 60
    volumes: ["executor-keys:/keys:ro"]
    networks: [default, ledger]
    restart: unless-stopped
    stop_grace_period: 100s
    healthcheck:
      test: python3 -c "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"
      interval: 5s
      start_period: 60s
    depends_on:
      setup: {condition: service_completed_successfully}
      redis: {condition: service_healthy}

  forwarder:
    <<: *toolbus
    command: [audit, forward, stdout]
    environment:
      <<: *settings
      TOOLBUS_AUDITOR_KEYS: /keys/auditor.json
      TOOLBUS_SINK_PARKED_FOLDER: /data/parked
    volumes: ["auditor-keys:/keys:ro", "parked:/data"]
    restart: unless-stopped

  # The command line, with the issuer's key.
  shell:
    <<: *toolbus
    profiles: [shell]
    environment:
      <<: *settings
      TOOLBUS_ISSUER_KEYS: /keys/issuer.json
    volumes: ["issuer-keys:/keys:ro"]
    depends_on: {}

networks:
  # Only executors reach Redis.
  ledger: {internal: true}

volumes:
  kafka:
  redis:
  parked:
  all-keys:
  issuer-keys:
  executor-keys:
  auditor-keys:
