"""Random programs over several streams must agree with NumPy run one call at a time."""

import contextlib
import random

import numpy as np
import pytest

import aioflow as af
from aioflow import devices
from tests.support import Gate, boom
from tests.tensor.marks import on_cpu_and_one_gpu

pytestmark = on_cpu_and_one_gpu

VIEWS = [
    lambda x: x,
    lambda x: x[::-1],
    lambda x: x.T,
    lambda x: x[::-1, ::-1].T,
]
PARTS = [np.s_[...], np.s_[1:], np.s_[:, ::2], np.s_[0]]


class Variable:
    """A tensor, its NumPy twin, and the exceptions that it may be spoilt with."""

    def __init__(self, tensor, array, spoilt=frozenset()):
        self.tensor, self.array, self.spoilt = tensor, array, spoilt


class Program:
    def __init__(self, seed, places, side):
        self.rng = random.Random(seed)
        self.places = places
        self.streams = {place: [None, af.Stream(place), af.Stream(place)] for place in places}
        start = np.random.default_rng(seed).integers(0, 9, (4, side, side))
        self.variables = [
            Variable(af.asarray(array, device=self.rng.choice(places)), array) for array in start
        ]
        self.gates, self.observations = [], []

    def run(self, steps):
        actions = [self.compute] * 3 + [self.update] * 3 + [self.assign] * 3
        actions += [self.call, self.observe, self.observe, self.move, self.spoil, self.hold]
        try:
            for _ in range(steps):
                target, source = self.rng.choices(self.variables, k=2)
                stream = self.rng.choice(self.streams[str(target.tensor.device)])
                with stream or contextlib.nullcontext():
                    self.rng.choice(actions)(target, source)
                if self.gates and self.rng.random() < 0.15:
                    self.gates.pop(self.rng.randrange(len(self.gates))).open()
        finally:
            for gate in self.gates:
                gate.open()
        for variable in self.variables + self.observations:
            if variable.spoilt:
                with pytest.raises(tuple(variable.spoilt)):
                    variable.tensor.numpy()
            else:
                np.testing.assert_array_equal(variable.tensor.numpy(), variable.array)
        with contextlib.suppress(ValueError, af.InstructionCancelled):  # overwritten unseen
            af.synchronize()

    def operands(self, target, source):
        view = self.rng.choice(VIEWS)
        return view(source.tensor).to_device(target.tensor.device), view(source.array)

    def compute(self, target, source):
        formula = self.rng.choice(
            [
                lambda xp, a, b: (a * 3 + b) % 11,
                lambda xp, a, b: xp.where(a > b, a, b - 1),
                lambda xp, a, b: (a + xp.sum(b, axis=0)) % 7,
                lambda xp, a, b: xp.concat([a[:1], b[1:]]),
            ]
        )
        tensor, array = self.operands(target, source)
        target.tensor = formula(af, target.tensor, tensor)
        target.array = formula(np, target.array, array).copy()
        target.spoilt |= source.spoilt

    def update(self, target, source):
        part, (tensor, array) = self.rng.choice(PARTS), self.operands(target, source)
        target.tensor[part] ^= tensor[part]
        target.array[part] ^= array[part]
        target.spoilt |= source.spoilt

    def assign(self, target, source):
        part, (tensor, array) = self.rng.choice(PARTS), self.operands(target, source)
        if self.rng.random() < 0.5:
            value = self.rng.randrange(9)
            target.tensor[...] = target.array[...] = value
            target.spoilt = frozenset()
            return
        target.tensor[part], target.array[part] = tensor[part], array[part]
        target.spoilt = source.spoilt if part is ... else target.spoilt | source.spoilt

    def call(self, target, source):
        def mix(written, read):
            written += read.sum() % 5

        async def mix_later(written, read):
            mix(written, read)

        tensor, array = self.operands(target, source)
        af.submit(self.rng.choice([mix, mix_later]), target.tensor, tensor, writes=[target.tensor])
        mix(target.array, array)
        target.spoilt |= source.spoilt

    def observe(self, target, source):
        self.observations.append(Variable(target.tensor + 0, target.array.copy(), target.spoilt))

    def move(self, target, source):
        target.tensor = target.tensor.to_device(self.rng.choice(self.places))

    def spoil(self, target, source):
        """A failed or cancelled instruction that writes one tensor and only reads another."""
        read = [source.tensor] if source.tensor.device == target.tensor.device else []
        if self.rng.random() < 0.5:
            af.submit(boom, reads=read, writes=[target.tensor])
            target.spoilt |= source.spoilt | {ValueError}
        else:
            gate = Gate()
            self.gates.append(gate)
            blocked = af.submit(boom, af.submit(gate), reads=read, writes=[target.tensor])
            assert blocked.cancel()
            target.spoilt = frozenset({af.InstructionCancelled})

    def hold(self, target, source):
        gate = Gate()
        self.gates.append(gate)
        af.submit(gate, **{self.rng.choice(["reads", "writes"]): [target.tensor]})


def run_program(seed, places, side):
    Program(seed, places, side).run(steps=120)


@pytest.mark.parametrize(("side", "programs"), [(3, 20), (100, 6), (730, 1)])
def test_random_programs_agree_with_sequential_numpy(aioflow_device, side, programs):
    """On a GPU, the tensors move between the CPU and every GPU."""
    places = ["cpu"] if aioflow_device == "cpu" else [str(each) for each in devices.present()]
    first = 1000 * places.index(aioflow_device)
    for seed in range(first, first + programs):
        try:
            run_program(seed, places, side)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
