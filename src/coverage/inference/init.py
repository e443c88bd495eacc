"""`init`: proposes a commented policy from a sample."""

import glob
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import tomlkit
from pydantic import ValidationError
from tomlkit.items import AoT, KeyType, SingleKey

from ..clock import get_wall_clock
from ..errors import UsageError
from ..formats.decoder import Decoder
from ..formats.json_extraction import FILE_PATH
from ..formats.timestamp_parsing import parse_timestamps
from ..policy import Policy
from ..policy.inputs import TimestampOptions
from ..sources.input_errors import count_refusal_causes
from .contracts import infer_contract
from .fields import FieldInference
from .sampling import Sample, sample_files, sample_topic
from .toml_writer import CommentedTable, create_wrapped_comment, slugify_name

_NON_SECRET_KAFKA_SETTINGS = (
    "bootstrap.servers",
    "security.protocol",
    "sasl.mechanism",
    "sasl.mechanisms",
    "ssl.ca.location",
)


@dataclass(frozen=True)
class Proposal:
    """The policy that `init` proposes, with a summary of it."""

    text: str
    """A policy in TOML, with its comments."""
    format: str
    kind: str
    events: int
    """The number of sampled events."""
    refused: int
    """The number of sampled events that the policy would refuse."""
    guesses: list[str]
    """The keys that are marked GUESS."""
    declarations: list[str]
    """The keys that are marked DECLARE."""


def init(
    samples: Sequence[str | os.PathLike[str]],
    *,
    kafka: Mapping[str, str] | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Proposal:
    """Return a policy inferred from `samples`: files; or one topic, with librdkafka's settings in `kafka`.

    The policy names the files relative to `folder`, the directory in which it will be saved, or else by absolute paths.
    """
    names = [os.fspath(sample) for sample in samples]
    if not names or (kafka and names[1:]):
        raise UsageError("Name some files, or one topic.")
    provided_options = _validate_timestamp_options(timezone, date_order)
    sample = sample_topic(names[0], dict(kafka)) if kafka else sample_files([Path(name) for name in names])
    effective_options = TimestampOptions.model_validate(
        {"timezone": timezone or "UTC", "date_order": date_order or _infer_date_order(sample)}
    )
    fields = FieldInference(sample, effective_options)

    policy_table, input_table = CommentedTable(), CommentedTable()
    policy_table.add_setting("id", slugify_name(names[0] if kafka else Path(names[0]).name.partition(".")[0], "events"))
    policy_table.add_setting("version", 1)
    if kafka:
        input_table.add_setting("topics", names)
    else:
        input_table.add_setting("files", [_build_file_pattern(name, folder) for name in names])
    if sample.format != "plain":
        input_table.add_inferred_setting("format", sample.format, "The records have this format's members.")
    _add_timestamp_options(input_table, sample, fields, provided_options, effective_options)
    contract_table = infer_contract(sample, fields)
    fields_table = _build_fields_table(fields, has_declarations="declared_by" in contract_table.inferred_keys)
    kafka_table = _build_kafka_table(kafka or {})

    if fields_table.table:
        input_table.table.add("fields", fields_table.table)
    document = tomlkit.document().add("policy", policy_table.table).add("input", input_table.table)
    if kafka:
        document.add("kafka", kafka_table.table)
    document.add("contract", AoT([contract_table.table]))
    tables = (policy_table, input_table, fields_table, kafka_table, contract_table)
    return _build_proposal(document.as_string(), sample, tables)


def _validate_timestamp_options(timezone: str | None, date_order: str | None) -> TimestampOptions:
    """Return the options, or raise a `UsageError` that names the invalid command-line option."""
    try:
        return TimestampOptions.model_validate({"timezone": timezone, "date_order": date_order})
    except ValidationError as error:
        details = error.errors()[0]
        option = str(details["loc"][0]).replace("_", "-")
        raise UsageError(f"--{option}: {details['msg'].removeprefix('Value error, ')}") from None


def _build_proposal(body: str, sample: Sample, tables: Sequence[CommentedTable]) -> Proposal:
    """Return the `Proposal` for the TOML text `body`, with a header comment that counts the refused `sample` events.

    `tables` supply the keys that are marked GUESS or DECLARE.
    """
    policy = Policy.model_validate(tomllib.loads(body))
    records = Decoder(policy, "input").decode_lines(sample.lines, get_wall_clock())
    causes = count_refusal_causes(records).sort("count", "cause")
    refused_count = int(causes["count"].sum())
    comments = [
        f"Proposed from a sample of {sample.lines.height:,} events.",
        "GUESS marks what was inferred from them: check it. DECLARE marks what only you can say.",
    ]
    if refused_count:
        comments.append(f"It would refuse {refused_count:,} of them, such as {causes['example'][-1]}.")
    opening_comment = "".join(create_wrapped_comment(comment).as_string() for comment in comments)
    return Proposal(
        text=f"{opening_comment}\n{body}",
        format=sample.format,
        kind=policy.contracts[0].kind,
        events=sample.lines.height,
        refused=refused_count,
        guesses=[key for table in tables for key in table.inferred_keys],
        declarations=[key for table in tables for key in table.placeholder_keys],
    )


def _build_fields_table(fields: FieldInference, has_declarations: bool) -> CommentedTable:
    """Return the `[input.fields]` table with each path that `fields` inferred.

    If `has_declarations` is true (events declare batches), a subject that defaults to the file name is marked DECLARE
    instead of GUESS, since the user must name its path.
    """
    table = CommentedTable()
    for field, inferred in fields.inferred_fields.items():
        if inferred.path == FILE_PATH and has_declarations:
            description = (
                "The path that identifies each subject of a batch. Until it is set, all events count as one subject."
            )
            table.add_placeholder(field, inferred.path, description, is_active=True)
        else:
            table.add_inferred_setting(field, inferred.path, inferred.reason)
    return table


def _build_file_pattern(name: str, output_directory: str | os.PathLike[str] | None) -> str:
    """Return a glob pattern that matches only the file `name`: relative to `output_directory`, or else absolute."""
    path = Path(name).absolute()
    if output_directory is None:
        return glob.escape(str(path))
    return glob.escape(os.path.relpath(path.parent.resolve() / path.name, Path(output_directory).resolve()))


def _infer_date_order(sample: Sample) -> str:
    """Return "mdy" if some date can only have its month first, such as 01/31/2026; else "dmy"."""
    has_month_first_date = pl.all().str.contains(r"^(0?[1-9]|1[0-2])[/-](1[3-9]|[23][0-9])[/-][0-9]{4}").any()
    return "mdy" if any(sample.texts.select(has_month_first_date).row(0)) else "dmy"


def _add_timestamp_options(
    table: CommentedTable,
    sample: Sample,
    fields: FieldInference,
    provided_options: TimestampOptions,
    effective_options: TimestampOptions,
) -> None:
    """Add `timezone` and `date_order` to `table`, if the user provided them or the sample's timestamps need them.

    `provided_options` holds the user's values. `effective_options` holds those, with defaults for the unset ones.
    """
    paths = [path for path in map(fields.get_path, ("occurred_at", "observed_at")) if path in fields.timestamps_by_path]
    paths += [path for path in fields.timestamps_by_path if path.rpartition(".")[2] == "deadline"]
    texts = pl.concat([sample.texts[path] for path in paths if path])

    def count_parsed_timestamps(options: TimestampOptions) -> int:
        """Return the number of sampled timestamps that can be parsed with `options`."""
        return parse_timestamps(texts, options, "")["value"].count()

    def is_option_required(option: str) -> bool:
        """Return whether fewer timestamps can be parsed if `option` is unset in `effective_options`."""
        return count_parsed_timestamps(effective_options.model_copy(update={option: None})) < count_parsed_timestamps(
            effective_options
        )

    if provided_options.timezone:
        table.add_setting("timezone", provided_options.timezone)
    elif is_option_required("timezone"):
        description = "The time zone of the timestamps, which have no offset. UTC is a placeholder."
        table.add_placeholder("timezone", "UTC", description, is_active=True)
    if provided_options.date_order:
        table.add_setting("date_order", provided_options.date_order)
    elif is_option_required("date_order") and texts.str.contains(r"^([0-9]{1,2}[/-])?(1[3-9]|[23][0-9])[/-]").any():
        table.add_inferred_setting(
            "date_order", effective_options.date_order, "Some sampled dates are valid only in this order."
        )
    elif is_option_required("date_order"):
        description = 'Whether dates put the day first ("dmy") or the month ("mdy"). The sampled dates fit both.'
        table.add_placeholder("date_order", effective_options.date_order, description, is_active=True)


def _build_kafka_table(settings: Mapping[str, str]) -> CommentedTable:
    """Return `[kafka]`. A value that may be a secret is replaced by a reference to an environment variable."""
    table = CommentedTable()
    for name, value in settings.items():
        key = SingleKey(name, KeyType.Basic)
        if name in _NON_SECRET_KAFKA_SETTINGS or re.fullmatch(r"\$\{\w+\}", value):
            table.add_setting(key, value)
        else:
            variable = f"KAFKA_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
            table.add_placeholder(key, f"${{{variable}}}", f"Set {variable} in the environment.", is_active=True)
    return table
