"""The operations on stored evidence: `verify`, `advise`, `reassess`, `diff` and `prune`."""
