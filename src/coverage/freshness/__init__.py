"""Freshness, which is independent of completeness: flows, artifacts, the gate and the health checks."""
