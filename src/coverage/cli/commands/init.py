"""The `init` command, which infers a policy from a sample."""

from pathlib import Path
from typing import Annotated

import typer

from ...errors import UsageError
from ..output_file import open_output
from ..rendering import format_count, print_line


def propose_policy(
    samples: Annotated[
        list[str], typer.Argument(metavar="SAMPLE...", help="Files; or a topic, with --brokers.", show_default=False)
    ],
    brokers: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers. SAMPLE is then a topic.")
    ] = None,
    kafka: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A librdkafka setting. ${NAME} reads the environment.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(metavar="ZONE", help="The zone of times with no offset.")] = None,
    date_order: Annotated[str | None, typer.Option(metavar="dmy|mdy", help="How to read 01/02/2026.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file. Default: standard output.")
    ] = None,
) -> None:
    """Propose a commented policy from a sample of events."""
    from ...inference.init import init

    for position, setting in enumerate(kafka or (), 1):
        if "=" not in setting:  # the value is not quoted, since it may be a secret
            raise UsageError(f'--kafka takes KEY=VALUE, and setting number {position} has no "=".')
    kafka_settings = {"bootstrap.servers": brokers} if brokers else {}
    kafka_settings |= dict(setting.split("=", 1) for setting in kafka or ())
    if not kafka_settings and not Path(samples[0]).exists():
        raise UsageError(f"There is no file {samples[0]}. If it is a topic, add --brokers HOST:PORT.")
    if output and output.exists():
        raise UsageError(f"{output} exists. Name a new file.")
    proposal = init(
        samples, kafka=kafka_settings, timezone=timezone, date_order=date_order, folder=output and output.parent
    )
    with open_output(output) as stream:
        stream.write(proposal.text.encode())
    if output is None:
        return
    print_line(f"Wrote {output}: a {proposal.kind} contract, from {format_count(proposal.events, 'event')}.")
    for instruction, keys in (("Check each GUESS", proposal.guesses), ("Complete each DECLARE", proposal.declarations)):
        if keys:
            print_line(f"{instruction}: {', '.join(keys)}.")
    print_line(f"Then: coverage-engine replay {output}")
