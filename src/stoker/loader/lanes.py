"""Chooses a loader's number of lanes, and checks that the cache and the other ranks suit it."""

import logging
import sys
from contextlib import suppress

from stoker.dataset.node import Node
from stoker.errors import OptionError
from stoker.loader.cores import local_ranks
from stoker.loader.ranks import dataloader_worker
from stoker.order.keys import key_of
from stoker.order.lanes import LANE_BUDGET_BYTES, Blocks, choose_lanes, open_bytes
from stoker.storage.cache import cache_limit, configured_cache_limit

log = logging.getLogger("stoker")


def default_lanes(node: Node, world_size: int, batch_size: int) -> int:
    """Returns the number of lanes for a fresh start."""
    blocks = node.blocks_in_use()
    lanes = choose_lanes(blocks, world_size, batch_size, configured_cache_limit())
    if world_size > 1 and blocks:
        # Two loaders of one rank may differ in these, and so rightly have different lanes.
        parts = [(part.total_bytes, part.largest_bytes, part.share) for part in blocks]
        _check_ranks_agree(key_of(len(node), world_size, batch_size, str(parts)), lanes)
    warn_if_over_budget(blocks, lanes, world_size)
    return lanes


def _check_ranks_agree(key: int, lanes: int) -> None:
    """Compares the lanes with those of the first torch rank to get here. No rank waits for another.

    Ranks with different lanes would have different sequences, and so repeat and miss rows.
    """
    distributed, first = sys.modules.get("torch.distributed.distributed_c10d"), lanes
    if distributed and distributed.is_initialized() and not dataloader_worker():
        with suppress(AttributeError, RuntimeError):  # Some kinds of store cannot compare.
            store = distributed._get_default_store()
            first = int(store.compare_set(f"stoker/lanes/{key}", "", str(lanes)))
    if first != lanes:
        raise OptionError(
            f"This rank would shuffle in {lanes} lanes, and another in {first}. Set the same "
            "STOKER_CACHE_SIZE on every machine, or pass lanes= to the loader."
        )


def warn_if_over_budget(blocks: list[Blocks], lanes: int, world_size: int) -> None:
    needed = open_bytes(blocks, lanes, world_size)
    if needed > LANE_BUDGET_BYTES // 2:
        # Ranks on one machine share its cache.
        needed = min(needed * min(local_ranks(), world_size), open_bytes(blocks, 0, 1))
        if needed > cache_limit():
            log.warning(
                "The shuffle has about %.1f GB of blocks in use at a time on this machine. Set "
                "STOKER_CACHE_SIZE above that, or they will be read repeatedly.",
                needed / 1e9,
            )
