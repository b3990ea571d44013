"""The group of commands, and how their failures become one line and an exit code."""

import logging
from typing import Any

import click

from stoker.cli.bench import bench
from stoker.cli.cache import cache, index
from stoker.cli.check import check
from stoker.cli.inspect import inspect
from stoker.cli.preview import preview
from stoker.errors import DataError, SourceNotFoundError, StokerError

BAD_DATA, BAD_USAGE, BAD_STORAGE, INTERRUPTED = 1, 2, 3, 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            context.exit(INTERRUPTED)
        except click.UsageError as error:
            message, code = error.format_message(), BAD_USAGE
        except (StokerError, OSError) as error:
            if isinstance(error, BrokenPipeError):
                raise
            message, code = str(error), _exit_code(error)
        click.echo(f"stoker: {' '.join(message.splitlines())}", err=True)
        context.exit(code)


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
