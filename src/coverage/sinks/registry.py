"""Creates the Kafka sinks of a policy's `[output]`. A new Kafka sink needs one entry in `_SINK_CLASSES`."""

from ..errors import UsageError
from ..kafka.client import KafkaClientFactory
from ..kafka.producer import TopicWriter
from ..ledger.db.connect import LedgerLocation
from ..policy import Policy
from ..policy.connections import expand_environment_variables
from .dead_letters import DeadLetterSink
from .kafka import AssessmentSink, FindingSink, KafkaSink
from .qapu import QapuSink

_SINK_CLASSES: dict[str, type[KafkaSink]] = {
    "assessments": AssessmentSink,
    "findings": FindingSink,
    "dead_letters": DeadLetterSink,
    "qapu": QapuSink,
}


def create_kafka_sinks(policy: Policy, ledger: LedgerLocation) -> list[KafkaSink]:
    """Returns a sink for each output topic. Raises `UsageError` for a bad setting, or if the broker denies a topic."""
    topic_by_output = _resolve_output_topics(policy)
    client_factory = KafkaClientFactory(policy, [])
    is_broker_reachable = True
    sinks = []
    for output_key, topic in topic_by_output.items():
        writer = TopicWriter(client_factory, topic)
        is_broker_reachable = is_broker_reachable and writer.check_topic(f"output.{output_key}")
        sinks.append(_SINK_CLASSES[output_key](output_key, policy, ledger, writer))
    return sinks


def _resolve_output_topics(policy: Policy) -> dict[str, str]:
    """Returns the topic names by output key, with environment variables expanded.

    Raises `UsageError` for a topic with two uses, which would loop, or lose one kind of message to compaction.
    """
    if not {"bootstrap.servers", "metadata.broker.list"} & set(policy.kafka):
        raise UsageError('[output] names topics, so the policy needs [kafka] with "bootstrap.servers".')
    config_path_by_topic = {
        expand_environment_variables(topic, f"{name}.topics"): f"{name}.topics"
        for name, input_ in policy.named_inputs.items()
        for topic in input_.topics or ()
    }
    topic_by_output = {}
    for output_key, template in policy.output.topics.items():
        config_path = f"output.{output_key}"
        topic = topic_by_output[output_key] = expand_environment_variables(template, config_path)
        if config_path_by_topic.setdefault(topic, config_path) != config_path:
            raise UsageError(
                f'{config_path} needs a topic of its own, and {config_path_by_topic[topic]} has "{topic}".'
            )
    return topic_by_output
