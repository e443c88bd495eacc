# The fleet example on Kafka and PostgreSQL. Not run by this project's CI, which has no container engine.
# Start it with: POSTGRES_PASSWORD=... docker compose up. Produce to the topic "fleet" at localhost:9092.
services:
  kafka:
    image: apache/kafka:4.2.0
    ports: ["127.0.0.1:9092:9092"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:29092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://localhost:9092,INSIDE://kafka:29092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes: ["topics:/var/lib/kafka/data"]

  topic:
    image: apache/kafka:4.2.0
    depends_on: [kafka]
    restart: on-failure
    command: >
      /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:29092 --create --if-not-exists --topic fleet --partitions 6

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: coverage
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes: ["ledger:/var/lib/postgresql/data"]

  worker:
    build: .
    command: ["run", "/config/policy.toml"]
    restart: unless-stopped
    stop_grace_period: 1m
    depends_on:
      postgres: { condition: service_started }
      topic: { condition: service_completed_successfully }
    environment:
      KAFKA_BOOTSTRAP_SERVERS: kafka:29092
      COVERAGE_LEDGER: postgresql://coverage@postgres/coverage
      PGPASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["./config/fleet:/config:ro"]

volumes:
  topics:
  ledger:
