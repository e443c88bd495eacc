"""Reads partitions whose order is fixed: Kafka topics and followed files."""
