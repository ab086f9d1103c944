"""The few nodes and leaves that explain most of the slow and failed pairs."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

import msgspec

from agent.runbook.pairs.grades import Grade, Graded, members
from agent.runbook.units import first_few

MAX_SUSPECTS = 5
_NAMED_PEERS = 6


class Suspect(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: str  # node or leaf
    explains: int  # slow or failed pairs that no suspect before it explains
    evidence: list[str]


class _Candidate(NamedTuple):
    name: str
    kind: str
    nodes: list[int]
    outside: int

    def count(self, peers: list[int]) -> int:
        """Count the pairs that cross this candidate's boundary."""
        return sum((peers[i] & self.outside).bit_count() for i in self.nodes)


class Cover:
    """Picks suspects greedily. `left` holds, for each node, the bad pairs not yet explained."""

    def __init__(self, graded: Graded, groups: Sequence[int]) -> None:
        self._graded = graded
        self._failed = graded.either_way(Grade.FAILED)
        self._bad = graded.either_way(Grade.SLOW, Grade.FAILED)
        self._tried = graded.either_way(Grade.SLOW, Grade.FAILED, Grade.MIDDLING, Grade.HEALTHY)
        self.left = list(self._bad)
        self.picked: list[_Candidate] = []
        self.suspects: list[Suspect] = []
        # A boundary between groups explains slowness across it, and no failure.
        for group in groups:
            for i in members(group):
                self.left[i] &= ~(sum(groups) & ~group) | self._failed[i]

    def choose(self, culprits: Sequence[str], kind: str) -> None:
        candidates = self._candidates()
        for candidate in candidates:
            if candidate.kind == kind and candidate.name in culprits:
                self._pick(candidate)
        # A leaf with one bad node has many bad pairs too, but most of its pairs are well.
        shares = [c.count(self._bad) / max(c.count(self._tried), 1) for c in candidates]
        while len(self.suspects) < MAX_SUSPECTS and any(self.left):
            best, _ = max(zip(candidates, shares, strict=True), key=lambda c: self._merit(*c))
            if best.count(self.left) < 2:
                break
            self._pick(best)
        if not self.suspects and any(self.left):
            self._pick_both_ends(candidates)

    def _candidates(self) -> list[_Candidate]:
        graded = self._graded
        sets = [(node, "node", 1 << i) for i, node in enumerate(graded.nodes)]
        sets += [(leaf, "leaf", nodes) for leaf, nodes in graded.leaves.items()]
        return [
            _Candidate(name, kind, list(members(nodes)), graded.everyone & ~nodes)
            for name, kind, nodes in sets
        ]

    def _merit(self, candidate: _Candidate, bad_share: float) -> tuple[float, int]:
        explained = candidate.count(self.left)
        if explained < 2 or (candidate.kind == "leaf" and bad_share < 0.5):
            return 0.0, explained if candidate.kind == "node" else -1
        return explained * bad_share, candidate.count(self._failed)

    def _pick_both_ends(self, nodes: list[_Candidate]) -> None:
        """Lone bad pairs do not tell one end from the other, so name both ends of the worst."""
        _, i, j = min(
            (self._graded.ratios[i][j], i, j)
            for i, peers in enumerate(self.left)
            for j in members(peers)
        )
        for end in (i, j):
            self._pick(nodes[end], "one pair alone does not tell its ends from the path between")

    def _pick(self, candidate: _Candidate, *remarks: str) -> None:
        self.picked.append(candidate)
        self.suspects.append(
            Suspect(
                name=candidate.name,
                kind=candidate.kind,
                explains=candidate.count(self.left),
                evidence=[*self._evidence(candidate), *remarks],
            )
        )
        for i in candidate.nodes:
            self.left[i] &= ~candidate.outside
        for j in members(candidate.outside):
            self.left[j] &= candidate.outside

    def _evidence(self, candidate: _Candidate) -> Iterable[str]:
        graded = self._graded
        pairs = "pairs" if candidate.kind == "node" else "pairs with other leaves"
        bad, tried = candidate.count(self._bad), candidate.count(self._tried)
        yield f"slow or failed in {bad} of its {tried} {pairs}"
        sending = self._crossing(candidate, graded.slow)
        ratios = [graded.ratios[i][j] for i, j in sending]
        receiving = self._crossing(candidate, graded.slow_back)
        ratios += [graded.ratios[j][i] for i, j in receiving]
        if ratios:
            side = (
                "with" if sending and receiving else "sending to" if sending else "receiving from"
            )
            peers = self._peers(sending + receiving)
            yield f"slow {side} {peers}, at a median {median(ratios):.0%} of baseline"
        if failed := self._crossing(candidate, self._failed):
            names = ((graded.nodes[i], graded.nodes[j]) for i, j in failed)
            failures = graded.matrix.failures
            causes = Counter(failures.get((a, b)) or failures[b, a] for a, b in names)
            yield f"failed with {self._peers(failed)}: {causes.most_common(1)[0][0]}"

    @staticmethod
    def _crossing(candidate: _Candidate, peers: list[int]) -> list[tuple[int, int]]:
        return [(i, j) for i in candidate.nodes for j in members(peers[i] & candidate.outside)]

    def _peers(self, pairs: list[tuple[int, int]]) -> str:
        names = [self._graded.nodes[j] for j in sorted({j for _, j in pairs})]
        return first_few(names, _NAMED_PEERS)

    def worst_pair(self, candidate: _Candidate) -> tuple[int, int] | None:
        """Give the slowest direction across a suspect's boundary."""
        graded = self._graded
        slow = self._crossing(candidate, graded.slow)
        slow += [(j, i) for i, j in self._crossing(candidate, graded.slow_back)]
        return min(slow, key=lambda pair: graded.ratios[pair[0]][pair[1]], default=None)
