"""Ranks agree on one order of NCCL launches."""

import itertools
import random
from collections import deque

import pytest

from aioflow.dist.ordering.launch_order import LaunchOrder


@pytest.mark.parametrize("seed", range(40))
def test_ranks_agree_whatever_the_groups_and_delays(seed):
    draw = random.Random(seed)
    members = {(0, n): draw.sample(range(4), draw.randint(2, 4)) for n in range(25)}
    ranks = [LaunchOrder() for _ in range(4)]
    launched = [[] for _ in ranks]
    unproposed = [(rank, ticket) for ticket, group in members.items() for rank in group]
    wires = {pair: deque() for pair in itertools.permutations(range(4), 2)}
    while unproposed or any(wires.values()):
        busy = [pair for pair, wire in wires.items() if wire]
        if unproposed and (not busy or draw.random() < 0.4):
            rank, ticket = unproposed.pop(draw.randrange(len(unproposed)))
            time = ranks[rank].propose(ticket, ticket, len(members[ticket]))
            for other in set(members[ticket]) - {rank}:
                wires[rank, other].append((ticket, rank, time))
        else:
            _, rank = pair = draw.choice(busy)
            ranks[rank].add_proposal(*wires[pair].popleft())
        launched[rank] += ranks[rank].due()
    assert sum(map(len, launched)) == sum(map(len, members.values()))
    # As NCCL would: a call runs only when it is first on all of its ranks.
    while any(launched):
        heads = [each[0] if each else None for each in launched]
        ticket = next(t for t in heads if t and all(heads[rank] == t for rank in members[t]))
        for rank in members[ticket]:
            del launched[rank][0]
