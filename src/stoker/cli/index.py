"""The `stoker index` command, which does ahead of training the work that the cache keeps."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace

import click

import stoker
from stoker.cli.source import SourceArgs, report, with_source_args
from stoker.dataset.cached_index import FieldSelection
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.pack.counts import TokenCounts
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.tokenize import Tokenize
from stoker.errors import OptionError, SplitError
from stoker.storage.cache import cache_root
from stoker.storage.cluster import on_ray

log = logging.getLogger("stoker")


@click.command()
@with_source_args
@click.option("--jpeg", is_flag=True, help="Also build the JPEG seek index, which speeds up crops.")
@click.option("--tokenizer", metavar="NAME", help="Also count tokens: a model or tokenizer.json.")
@click.option("--text", metavar="FIELD", default="text", help="The text or chats to tokenize.")
@click.option(
    "--executor",
    type=click.Choice(["threads", "ray"]),
    default="threads",
    help="Work on this machine's cores, or on a running Ray cluster.",
)
def index(
    source: SourceArgs, as_json: bool, jpeg: bool, tokenizer: str | None, text: str, executor: str
) -> None:
    """Build the index ahead of training. Without --split, every split is indexed.

    For a dataset in a script, the tokens of every source that it tokenizes are counted too.
    """
    start = time.perf_counter()
    with on_ray() if executor == "ray" else nullcontext() as cluster:
        try:
            datasets = [source.open()]
        except SplitError as error:
            datasets = [replace(source, split=name).open() for name in error.splits]
        if cluster and cluster.nodes > 1 and not all(map(_has_index_dir, datasets)):
            log.warning(
                "Without an index_dir, the results stay on this machine, and each node that counts "
                "tokens or reads JPEG files builds its own index first. Pass -O index_dir=FOLDER."
            )
        rows = sum(len(data.build_index(jpeg=jpeg)) for data in datasets)
        if tokenizer is not None:
            datasets = [data.tokenize(tokenizer, text) for data in datasets]
        tokens = _count_tokens(datasets)
    seconds = time.perf_counter() - start
    summary = f"{rows:,} rows are indexed, after {seconds:.1f} s."
    if tokens:
        summary += f" {tokens['documents']:,} documents have {tokens['tokens']:,} tokens."
    if tokens.get("bad"):
        summary += f" {tokens['bad']:,} documents are bad; `stoker check` lists them."
    result = {"rows": rows, **tokens, "seconds": seconds, "cache": str(cache_root())}
    report(as_json, result, summary)


def _has_index_dir(data: stoker.Dataset) -> bool:
    return all(files.index_store for files in FieldSelection(data._node, [], None).file_lists())


def _count_tokens(datasets: list[stoker.Dataset]) -> dict[str, int]:
    """Fills the cache of token counts, and returns the totals. It is empty without `tokenize`."""
    selections = [fields for data in datasets for fields in _tokenized_fields(data._node)]
    totals = {"documents": 0, "tokens": 0, "bad": 0} if selections else {}
    # A source that is read in several phases is counted once.
    for fields in {(id(f.node), *f.names, f.key): f for f in selections}.values():
        if not fields.cacheable:
            raise OptionError(
                "The tokens of a map function or of a table in memory cannot be kept without a "
                "name for their version. Pass key= to pack in the script."
            )
        if counts := TokenCounts.of(fields) if len(fields.node) else None:
            for name, total in zip(totals, counts.totals().tolist(), strict=True):
                totals[name] += total
    return totals


def _tokenized_fields(node: Node) -> list[FieldSelection]:
    """Finds what a tree packs or tokenizes."""
    if isinstance(node, Pack) and any(isinstance(step, Tokenize) for step in tree(node)):
        return [FieldSelection(node.child, list(node.options.names), node.options.key)]
    if isinstance(node, Tokenize):
        return [FieldSelection(node, list(node.outputs)[:1], None)]
    return [fields for child in node.children for fields in _tokenized_fields(child)]
