"""The `stoker preview` command, which draws decoded samples into an image or an HTML page."""

from pathlib import Path

import click

import stoker
from stoker.cli.source import SourceArgs, report, with_source_args
from stoker.dataset.samples import samples_of
from stoker.errors import OptionError
from stoker.preview import html
from stoker.preview.sheet import contact_sheet
from stoker.storage.cache import progress


@click.command(short_help="Draw what the model will see.")
@with_source_args
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .png or .html file.",
)
@click.option("-n", "--count", type=click.IntRange(1, 1000), default=16, help="Samples to show.")
@click.option("--shuffle/--no-shuffle", default=True, help="Shuffle the samples as a loader does.")
@click.option("--seed", default=0, help="The seed of the shuffle and of random crops.")
def preview(
    source: SourceArgs, as_json: bool, output: Path, count: int, shuffle: bool, seed: int
) -> None:
    """Show what the model will see: the first samples that a loader gives."""
    if output.suffix.lower() not in (".png", ".html", ".htm"):
        raise OptionError(f"The output must end in .png or .html, not {output.name!r}.")
    data = source.open()
    loader = stoker.Loader(
        data.with_format("numpy"), count, shuffle=shuffle, seed=seed, rank=0, world_size=1
    )
    request = loader._request(0, 0, 0)  # The first step of the first epoch.
    samples = []
    with progress("Decoding", len(request.rows), " samples") as bar:
        for sample in samples_of(data._node, request):
            samples.append(sample)
            bar.update()
    if output.suffix.lower() == ".png":
        contact_sheet(samples).save(output)
    else:
        output.write_text(html.page(output.stem, repr(data), samples), "utf-8", "replace")
    num_bad = sum(sample.error is not None for sample in samples)
    result = {"output": str(output), "rows": request.rows.tolist(), "bad": num_bad}
    report(
        as_json,
        result,
        f"Wrote {len(samples)} samples to {output}" + f"; {num_bad} bad" * bool(num_bad),
    )
