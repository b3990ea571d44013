"""Chooses a loader's sampler, and moves a cursor through that sampler's steps."""

from dataclasses import replace
from typing import TypeAlias

from stoker.dataset.node import Node
from stoker.dataset.ops.limit import with_limit
from stoker.dataset.ops.shapes import shapes_of
from stoker.errors import OptionError, check_count
from stoker.loader.budget import Budget, BudgetSampler
from stoker.loader.builder import OnError
from stoker.loader.ranks import RankInfo
from stoker.loader.sampler import FixedBatchSampler, Last
from stoker.loader.shapes import ShapeSampler
from stoker.loader.state import Cursor

AnySampler: TypeAlias = FixedBatchSampler | BudgetSampler | ShapeSampler


def new_sampler(
    node: Node, size: int | Budget, rank_info: RankInfo, last: Last, group_by_shape: bool
) -> AnySampler:
    if isinstance(size, Budget):
        limited = with_limit(node, size.column, size.limit, size.key)
        return BudgetSampler(limited, *rank_info, last, size)
    size = check_count("batch_size", size)
    if group_by_shape and (shapes := shapes_of(node)):
        return ShapeSampler(node, *rank_info, last, shapes, size)
    return FixedBatchSampler(len(node), size, *rank_info, last)


def check_has_steps(sampler: AnySampler, cursor: Cursor) -> None:
    """Raises if the cursor's epoch has no step at all."""
    if not sampler.rows:
        raise OptionError("The dataset has no rows.")
    if not sampler.count(replace(cursor, position=0), 1):
        unit, available = (
            ("batches", "fewer") if cursor.order.budget else ("rows", f"{sampler.rows:,}")
        )
        raise OptionError(
            f'last="drop" leaves no step: a step takes {sampler.stride:,} {unit}, and the dataset '
            f"has {available}."
        )


def uneven_reason(sampler: AnySampler, on_error: OnError) -> str | None:
    """Says why the ranks' batches can differ in size, and how to prevent that."""
    if isinstance(sampler, BudgetSampler):
        return "A Budget gives batches of different sizes. Pass a batch size"
    if isinstance(sampler, ShapeSampler):
        return "AspectSizes gives each rank its own shape. Pass one size"
    if sampler.last == "short":
        return 'last="short" can end an epoch unevenly. Pass last="pad" or "drop"'
    if on_error == "skip":
        return 'on_error="skip" leaves rows out. Pass on_error="replace"'
    return None


def roll_over(sampler: AnySampler, cursor: Cursor) -> Cursor:
    """Moves a cursor at the end of an epoch to the start of the next, so that no loop is empty."""
    return cursor if sampler.count(cursor, 1) else Cursor(cursor.order, cursor.epoch + 1)


def advance(sampler: AnySampler, cursor: Cursor, steps: int) -> Cursor:
    """Returns the cursor after some steps, which may cross the ends of epochs."""
    while steps:
        count = sampler.count(cursor, steps)
        position, steps = cursor.position + count * sampler.stride, steps - count
        cursor = roll_over(sampler, replace(cursor, position=position))
        if steps and not cursor.order.budget:  # All epochs have the same number of steps.
            epochs, steps = divmod(steps, sampler.count(cursor))
            cursor = replace(cursor, epoch=cursor.epoch + epochs)
    return cursor
