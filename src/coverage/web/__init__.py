"""The HTTP API, the dashboard and the metrics. All of them read the ledger."""
