"""Planning from a placement that is already loaded, where every changed slot costs a copy."""

import numpy as np

from workbench.balance.loads import Floats, Integers

_MAX_CANDIDATES = 288  # on each side of a step; all of them up to DeepSeek-V3's size
_LEAST_GAIN = 1e-4  # a smaller one is not worth a copy
_URGENT = 1e9

Change = tuple[float, list[int], list[int]]  # its gain for each move, slots, their new experts


def align(fresh: Integers, previous: Integers, nodes: int) -> Integers:
    """Reorders the nodes, ranks and slots of `fresh` to agree with `previous` where they can.

    Both are [ranks, slots of a rank]. No rank's load changes.
    """
    from scipy.optimize import linear_sum_assignment

    experts, each = int(fresh.max()) + 1, len(fresh) // nodes
    overlap = (_holdings(previous, experts) > 0).astype("f") @ _holdings(fresh, experts).T
    blocks = overlap.reshape(nodes, each, nodes, each).transpose(0, 2, 1, 3)
    matches = [[linear_sum_assignment(b, maximize=True) for b in row] for row in blocks]
    kept = [[blocks[a, b][matches[a][b]].sum() for b in range(nodes)] for a in range(nodes)]
    node_order = linear_sum_assignment(kept, maximize=True)[1]
    order = np.concatenate([b * each + matches[a][b][1] for a, b in enumerate(node_order)])
    return _keep_slots(fresh[order], previous)


def _keep_slots(held: Integers, previous: Integers) -> Integers:
    """An expert that stays on its rank stays in its slot."""
    result = previous.copy()
    for rank, (new, old) in enumerate(zip(held.tolist(), previous.tolist(), strict=True)):
        freed = []
        for slot, expert in enumerate(old):
            if expert in new:
                new.remove(expert)
            else:
                freed.append(slot)
        result[rank, freed] = new
    return result


def _holdings(held: Integers, experts: int) -> Floats:
    """[ranks, experts]: how many replicas each rank has."""
    places = held + np.arange(len(held))[:, None] * experts
    counts = np.bincount(places.ravel(), minlength=len(held) * experts)
    return counts.reshape(len(held), experts).astype(np.float64)


def revise(vectors: Floats, previous: Integers, nodes: int, max_moves: int) -> Integers:
    """Lowers the cost of search.py by the change that gains most for each slot that it moves,
    again and again. No expert reaches a node that it was not on. [ranks, slots of a rank]."""
    held = previous.copy()
    for _ in range(2 * max_moves):
        state = _State(vectors, held, previous, nodes, max_moves)
        gain, slots, experts = max(state.best_swap(), state.best_replacement())
        if gain < _LEAST_GAIN:
            break
        held.flat[slots] = experts
    return _keep_slots(held, previous)


class _State:
    def __init__(
        self, vectors: Floats, held: Integers, previous: Integers, nodes: int, max_moves: int
    ) -> None:
        ranks, each = held.shape
        self.vectors, self.expert = vectors, held.ravel()
        self.rank = np.repeat(np.arange(ranks), each)
        self.node = self.rank // (ranks // nodes)
        self.holds = _holdings(held, len(vectors))
        self.on_node = self.holds.reshape(nodes, -1, len(vectors)).sum(1) > 0
        self.replicas = self.holds.sum(0)
        self.loads = self.holds @ (vectors / self.replicas[:, None])
        self.loads -= self.loads.mean(0)
        self.unmoved = (held == previous).ravel().astype(np.float32)
        self.moves_left = max_moves - int((held != previous).sum())

    def best_swap(self) -> Change:
        """Two slots on different ranks of a node trade experts."""
        errors = np.square(self.loads).sum(1)[self.rank]
        candidates = max(_MAX_CANDIDATES // 4, self.rank.searchsorted(1))
        worst = np.argsort(-errors, kind="stable")[:candidates]
        sizes = (self.vectors / self.replicas[:, None])[self.expert]
        # Giving x and taking y changes the cost by 2 (x - y) . (their load - our load + x - y).
        pull = sizes - self.loads[self.rank]
        own = (sizes * pull).sum(1)
        gains = 2 * (sizes[worst] @ pull.T + pull[worst] @ sizes.T - own[worst, None] - own)
        moves = self.unmoved[worst, None] + self.unmoved
        present = self.holds > 0
        barred = present[self.rank[worst]][:, self.expert]
        barred |= present.T[self.expert[worst]][:, self.rank]
        barred |= (self.node[worst, None] != self.node) | (moves > self.moves_left)
        gain, first, second = _best(gains, moves, barred)
        slots = [int(worst[first]), second]
        return gain, slots, self.expert[slots[::-1]].tolist()

    def best_replacement(self) -> Change:
        """A slot whose expert has other replicas becomes a replica of another expert."""
        squares = np.square(self.vectors).sum(1)
        spare = np.flatnonzero(self.replicas[self.expert] > 1)
        if not len(spare):
            return 0.0, [], []
        twice = self.holds[self.rank, self.expert] > 1
        need = np.where(twice, -1, (squares / self.replicas**2)[self.expert])
        spare = spare[np.argsort(need[spare], kind="stable")[:_MAX_CANDIDATES]]
        new = np.argsort(-squares / self.replicas**2, kind="stable")[:_MAX_CANDIDATES]
        old, rank = self.expert[spare], self.rank[spare]
        # The ranks' loads change by u x + v y, for the old expert x and the new one y, where
        # u is `lost` and v is `thinned` plus `share` on the slot's own rank.
        count = self.replicas[old, None]
        lost = self.holds.T[old] / (count * (count - 1))
        lost[np.arange(len(spare)), rank] -= 1 / (count[:, 0] - 1)
        share = 1 / (self.replicas[new] + 1)
        thinned = -self.holds[:, new] * share / self.replicas[new]
        x, y = self.vectors[old], self.vectors[new]
        pull = self.loads @ y.T
        of_old = 2 * ((lost @ self.loads) * x).sum(1) + np.square(lost).sum(1) * squares[old]
        of_new = 2 * (thinned * pull).sum(0) + (np.square(thinned).sum(0) + share**2) * squares[new]
        crossed = lost @ thinned + lost[np.arange(len(spare)), rank, None] * share
        gains = -(of_old[:, None] + of_new + 2 * share * pull[rank] + 2 * crossed * (x @ y.T))
        gains += _URGENT * twice[spare, None]  # a second replica on one rank wastes its slot
        moves = self.unmoved[spare, None]
        barred = (self.holds[rank][:, new] > 0) | ~self.on_node[self.node[spare]][:, new]
        gain, slot, expert = _best(gains, moves, barred | (moves > self.moves_left))
        return gain, [int(spare[slot])], [int(new[expert])]


def _best(gains: Floats, moves: np.ndarray, barred: np.ndarray) -> tuple[float, int, int]:
    worth = np.where(barred, -np.inf, gains / np.maximum(moves, 0.5))
    row, column = divmod(int(worth.argmax()), worth.shape[1])
    return float(worth[row, column]), row, column
