"""Kafka clients, which sources and sinks share."""
