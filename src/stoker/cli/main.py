"""The group of all commands. It turns their errors into one line of text and an exit code."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from stoker.cli.bench import bench
from stoker.cli.cache import cache
from stoker.cli.check import check
from stoker.cli.index import index
from stoker.cli.inspect import inspect
from stoker.cli.preview import preview
from stoker.errors import DataError, SourceNotFoundError, StokerError, printable

BAD_DATA, BAD_USAGE, BAD_STORAGE, INTERRUPTED = 1, 2, 3, 130


class _Commands(click.Group):
    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        with _report_errors(context):
            return super().parse_args(context, arguments)

    def invoke(self, context: click.Context) -> Any:
        with _report_errors(context):
            return super().invoke(context)


@contextmanager
def _report_errors(context: click.Context) -> Iterator[None]:
    try:
        yield
        return
    except KeyboardInterrupt:
        context.exit(INTERRUPTED)
    except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
        raise
    except click.UsageError as error:
        message, code = _usage_message(error, context), BAD_USAGE
    except (StokerError, OSError) as error:
        message, code = _keywords_to_flags(str(error)), _exit_code(error)
    click.echo(printable(f"stoker: {' '.join(message.splitlines())}"), err=True)
    context.exit(code)


def _usage_message(error: click.UsageError, context: click.Context) -> str:
    message, command = error.format_message(), context.invoked_subcommand
    if "Did you mean" in message:
        return message
    if isinstance(error, click.NoSuchOption) and command not in (None, "cache"):
        return f"{message} Give an option of stoker.open as -O NAME=VALUE."
    return f"{message.rstrip('.')}. See `stoker {f'{command} ' if command else ''}--help`."


def _keywords_to_flags(message: str) -> str:
    """Rewrites advice such as "Pass split=" in an error message to the matching flag."""
    message = re.sub(r"\bPass (format|split)= ", r"Pass --\1 ", message)
    return re.sub(r"\bPass (?!format=|split=)(?=\w+=)", "Pass -O ", message)


def _exit_code(error: Exception) -> int:
    if isinstance(error, OSError) and not isinstance(error, SourceNotFoundError):
        return BAD_STORAGE
    return BAD_DATA if isinstance(error, DataError) else BAD_USAGE


@click.group(
    "stoker",
    cls=_Commands,
    commands=[inspect, preview, check, index, cache, bench],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="stoker")
def main() -> None:
    """Look at training data, check it, index it and time it.

    Exit codes: 0 success, 1 bad data, 2 a mistake in the command, 3 a failure to read or write.
    """
    logging.basicConfig(format="stoker: %(message)s")
