"""Publishes to Kafka and webhooks. Sinks read the ledger as an outbox, so only committed results are published."""
