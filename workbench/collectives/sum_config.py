"""Chooses how a one-shot or two-shot all-reduce is laid over the GPU."""

from dataclasses import dataclass

from workbench.runtime.backend import Budget

PACK_BYTES = 16
RUN = 32  # packs that a warp moves at once


@dataclass(frozen=True)
class Config:
    algorithm: str
    packs: int  # that a thread holds of a tile
    threads: int
    cluster: int
    clusters: int  # at most
    max_threads: int = 512  # sets the register limit

    @property
    def tile_packs(self) -> int:
        return self.packs * self.threads * self.cluster


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def term_packs(ranks: int, packs: int) -> int:
    """The size of two-shot's first area: whole runs, for every rank alike."""
    return ceil_div(packs, RUN * ranks) * RUN * ranks


def workspace_bytes(algorithm: str, ranks: int, packs: int) -> int:
    if algorithm == "oneshot":
        return 2 * PACK_BYTES * ranks * ceil_div(packs, RUN) * RUN
    return 2 * PACK_BYTES * (term_packs(ranks, packs) + packs)


def choose_algorithm(ranks: int, packs: int) -> str:
    return "oneshot" if ranks <= 2 or packs * PACK_BYTES * ranks <= 1 << 19 else "twoshot"


def for_rows(algorithm: str, ranks: int, rows: int, row_packs: int, budget: Budget) -> Config:
    cluster = max(min(budget.cluster, budget.multiprocessors // rows, row_packs * 4 // budget.threads), 1)
    packs = 1 if row_packs <= cluster * budget.threads else 2
    threads = min(ceil_div(row_packs, cluster * packs * RUN) * RUN, budget.threads)
    return Config(algorithm, packs, threads, cluster, budget.multiprocessors // cluster)


def for_flat(algorithm: str, ranks: int, packs: int, budget: Budget) -> Config:
    each = ceil_div(packs, budget.multiprocessors)
    threads = min(max(ceil_div(each, RUN), 2) * RUN, budget.threads)
    return Config(algorithm, 1 if each <= threads else 2, threads, 1, budget.multiprocessors)
