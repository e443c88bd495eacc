"""Flink SQL's side of the benchmark. Runs in Flink's own environment.

Usage: flink_job.py WORKLOAD MODE SOURCE_OPTIONS_JSON OUTPUT_DIRECTORY. Prints the job's run time in seconds.
"""

import json
import sys

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableEnvironment

COMMON_CONFIG = {
    "parallelism.default": "2",
    "pipeline.object-reuse": "true",
    "table.local-time-zone": "UTC",
    "taskmanager.memory.network.min": "256mb",
    "taskmanager.memory.network.max": "256mb",
}
MODE_CONFIGS = {
    "streaming": {"execution.runtime-mode": "streaming", "state.backend.type": "hashmap"},
    "batch": {
        "execution.runtime-mode": "batch",
        "execution.batch-shuffle-mode": "ALL_EXCHANGES_PIPELINED",
        "jobmanager.scheduler": "Default",
        "taskmanager.memory.managed.size": "4gb",
    },
}
COLUMNS = {
    "receipts": "`type` STRING, subject STRING, correlationId STRING",
    "telemetry": "subject STRING, `value` DOUBLE",
}
SELECTED_COLUMNS = {"receipts": "`type`, subject, correlationId", "telemetry": "subject, `value`"}
# Per scope: what the engine calls `observed` and `events`, then the other aggregates.
RESULTS = {
    "receipts": (
        "grp STRING, observed BIGINT, events BIGINT, generated BIGINT, rejected BIGINT",
        """SELECT correlationId,
                  COUNT(DISTINCT subject) FILTER (WHERE `type` <> 'DocumentGenerated'),
                  COUNT(*),
                  COUNT(DISTINCT subject) FILTER (WHERE `type` = 'DocumentGenerated'),
                  COUNT(*) FILTER (WHERE `type` = 'ReceiptRejected')
           FROM TABLE(TUMBLE(TABLE unique_events, DESCRIPTOR(occurredAt), INTERVAL '1' DAY))
           WHERE `type` <> 'BatchDeclared'
           GROUP BY correlationId, window_start, window_end""",
    ),
    "telemetry": (
        "grp STRING, observed BIGINT, events BIGINT, window_start TIMESTAMP(3), low DOUBLE, high DOUBLE, mean DOUBLE",
        """SELECT subject, COUNT(DISTINCT EXTRACT(MINUTE FROM occurredAt)), COUNT(*), window_start,
                  MIN(`value`), MAX(`value`), AVG(`value`)
           FROM TABLE(TUMBLE(TABLE unique_events, DESCRIPTOR(occurredAt), INTERVAL '15' MINUTE))
           GROUP BY subject, window_start, window_end""",
    ),
}


def main(workload: str, mode: str, source: str, output: str) -> None:
    configuration, options = Configuration(), json.loads(source)
    if jar := options.pop("jar", None):
        configuration.set_string("pipeline.jars", jar)
    for key, value in (COMMON_CONFIG | MODE_CONFIGS[mode]).items():
        configuration.set_string(key, value)
    table_environment = TableEnvironment.create(
        EnvironmentSettings.new_instance().with_configuration(configuration).build()
    )
    options |= {"format": "json", "json.timestamp-format.standard": "ISO-8601"}
    table_environment.execute_sql(
        f"""CREATE TABLE events (
                id STRING, source STRING, {COLUMNS[workload]}, occurredAt TIMESTAMP_LTZ(3),
                arrival AS PROCTIME(), WATERMARK FOR occurredAt AS occurredAt - INTERVAL '20' MINUTE
            ) WITH ({", ".join(f"'{key}' = '{value}'" for key, value in options.items())})"""
    )
    # Each mode's fastest deduplication.
    deduplication_queries = {
        "streaming": f"""SELECT {SELECTED_COLUMNS[workload]}, occurredAt FROM (
                SELECT *, ROW_NUMBER() OVER (PARTITION BY source, id ORDER BY arrival) AS nth FROM events
            ) WHERE nth = 1""",
        "batch": f"SELECT DISTINCT source, id, {SELECTED_COLUMNS[workload]}, occurredAt FROM events",
    }
    table_environment.execute_sql(f"CREATE VIEW unique_events AS {deduplication_queries[mode]}")
    columns, query = RESULTS[workload]
    table_environment.execute_sql(
        f"CREATE TABLE results ({columns}) WITH ('connector' = 'filesystem', 'path' = '{output}', 'format' = 'csv')"
    )
    job = table_environment.execute_sql(f"INSERT INTO results {query}").get_job_client()
    print(job.get_job_execution_result().result().get_net_runtime() / 1000)


if __name__ == "__main__":
    main(*sys.argv[1:])
