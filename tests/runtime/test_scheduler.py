"""The scheduler alone, with no threads: the test plays the workers, one step at a time."""

import random

import pytest

from aioflow.runtime import DeadlockError, ThreadLimitError
from aioflow.runtime.core import node as nodes
from aioflow.runtime.core.failure import Failure
from aioflow.runtime.core.node import Node
from aioflow.runtime.core.ownership import Owner
from aioflow.runtime.core.record import Record, Weight
from aioflow.runtime.core.run_queue import RunQueue, Worker
from aioflow.runtime.core.scheduler import Scheduler


class Cell(Record):
    def is_spoilable(self):
        return True


class Device:
    """A launcher whose device completes what the test says."""

    def __init__(self):
        self.launches, self.in_flight = 0, {}

    def can_go_on(self):
        """Its oldest launch waits, on the device, for those of other streams that it followed."""
        return any(not node.predecessors for node in list(self.in_flight)[:1])

    def hurry(self, node=None):
        pass

    def launched(self, node):
        pass


class Machine:
    """Validates after every step."""

    def __init__(self, cores=2):
        self.scheduler = Scheduler()
        self.scheduler.pool.cores, self.scheduler.pool.max_threads = cores, 16
        self.pool = RunQueue("pool", None, Worker, True)
        self.stream = RunQueue("stream", [], Worker)
        self.gpus = [RunQueue(f"gpu{n}", [], Worker, False, Device) for n in range(2)]

    def step(self, method, *args):
        result = getattr(self.scheduler, method)(*args)
        self.scheduler.validate()
        return result

    def issue(self, name, reads=(), writes=(), queue=None, inputs=(), **fields):
        new = Node(nodes.USER, name, None, (), (*reads,), (*writes,), queue or self.pool, [])
        new.inputs = (*inputs,)
        for field, value in fields.items():
            setattr(new, field, value)
        self.step("link", new, False)
        return new

    def workers(self):
        return list(self.scheduler.pool.workers.values())

    def start_all(self):
        """The names of what the awake workers take."""
        free = [each for each in self.workers() if each.awake and each.current is None]
        return [node.name for each in free if (node := self.step("take", each))]

    def end(self, node, error=None):
        (worker,) = [each for each in self.workers() if each.current is node]
        failure = error and Failure(self.scheduler, node, error)
        # One change of the real thing: a worker that ends a node takes the next under one lock.
        end = self.scheduler.finish if worker.launcher is None else self.scheduler.launch
        end(node, node.name, failure, worker)
        return self.step("take", worker)


def test_readers_run_together_between_two_writers():
    machine, cell = Machine(), Cell()
    first = machine.issue("first", writes=[cell])
    readers = [machine.issue(name, reads=[cell]) for name in "ab"]
    last = machine.issue("last", writes=[cell])
    assert machine.start_all() == ["first"]
    assert machine.end(first) is readers[0] and machine.start_all() == ["b"]
    assert machine.end(readers[0]) is None and last.state == nodes.WAITING
    assert machine.end(readers[1]) is last


def test_a_cancelled_node_is_done_at_once_but_keeps_its_place():
    machine, cell = Machine(), Cell()
    first, second, third = (machine.issue(name, [cell], [cell]) for name in "abc")
    machine.start_all()
    machine.step("cancel", second)
    assert second.done and third.state == nodes.WAITING and cell.failure is None
    assert machine.end(first) is third and cell.failure.is_cancellation


def test_waiters_are_told_through_the_outbox():
    machine = Machine()
    node = machine.issue("only", waiters={print: None})
    machine.start_all()
    assert print not in machine.scheduler.outbox
    machine.end(node)
    assert print in machine.scheduler.outbox


def test_device_work_follows_a_launch_and_host_work_waits_for_completion():
    machine, cell = Machine(), Cell()
    kernel = machine.issue("kernel", writes=[cell], queue=machine.gpus[0])
    machine.issue("next", reads=[cell], queue=machine.gpus[1])
    host = machine.issue("host", reads=[cell])
    machine.start_all()
    machine.end(kernel)
    assert machine.start_all() == ["next"] and not kernel.done
    machine.step("complete", machine.gpus[0].launcher, 1, None)
    assert kernel.done and host.state == nodes.READY


def test_a_refused_link_changes_nothing():
    machine, cell = Machine(), Cell()
    parent = machine.issue("parent", reads=[cell])
    with pytest.raises(DeadlockError):
        machine.issue("child", writes=[cell], parent=parent)
    machine.scheduler.pool.max_threads = 1
    with pytest.raises(ThreadLimitError):
        machine.issue("late", writes=[cell], queue=machine.stream)
    machine.scheduler.validate()
    assert list(machine.scheduler.pending) == [parent] and cell.writer is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda machine, first, second: setattr(second, "predecessors", None),
        lambda machine, first, second: setattr(first, "successors", None),
        lambda machine, first, second: setattr(machine.pool, "pending", 1),
        lambda machine, first, second: setattr(machine.scheduler, "held_bytes", 1),
        lambda machine, first, second: machine.pool.drop_ready(),
    ],
)
def test_validate_notices_damage(damage):
    machine, cell = Machine(), Cell()
    damage(machine, *(machine.issue(name, writes=[cell]) for name in "ab"))
    with pytest.raises(AssertionError):
        machine.scheduler.validate()


class RandomProgram:
    """Issues, starts, ends, cancels and completes at random, and logs what touched each cell."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.machine = Machine(cores=self.random.randint(1, 3))
        self.cells = [Cell() for _ in range(4)]
        self.cells[0].weight = Weight(100, True)
        self.owner = Owner(False, None)
        self.issued, self.started = [], []
        self.place = {}  # in program order: nested work comes straight after its parent
        self.touches = {}
        self.on_device = {}  # whether it, or the work whose place it takes, follows launches

    def issue(self, parent=None):
        machine, chance = self.machine, self.random
        reads, writes = (chance.sample(self.cells, chance.randint(0, 2)) for _ in "rw")
        inputs = chance.sample(self.issued, min(len(self.issued), chance.randint(0, 1)))
        if parent is not None:
            declared_reads, declared_writes = self.touches[parent]
            reads = [each for each in reads if each in declared_reads | declared_writes]
            writes, inputs = [each for each in writes if each in declared_writes], []
        queue = chance.choice([machine.pool, machine.pool, machine.stream, *machine.gpus])
        owner = chance.choice([None, self.owner])
        new = machine.issue(
            "op",
            reads,
            writes,
            queue,
            inputs,
            parent=parent,
            owner=owner,
            priority=chance.choice([0.0, 0.0, -1.0, 1.0, 2.0]),
        )
        self.place[new] = (*self.place.get(parent, ()), len(self.issued))
        self.touches[new] = set(reads), set(writes)
        self.on_device[new] = queue.follows_launches or self.on_device.get(parent)
        self.issued.append(new)
        if chance.random() < 0.5:  # large enough to hold producers back
            new.result = Record()
            new.result.weight = Weight(100, True)

    def advance(self):
        """One step of some worker or device; False if none has anything to do."""
        machine = self.machine
        busy = [each for each in machine.workers() if each.awake]
        devices = [
            gpu.launcher for gpu in machine.gpus if gpu.launcher and gpu.launcher.can_go_on()
        ]
        if not busy and not devices:
            return False
        chosen = self.random.choice(busy + devices)
        if isinstance(chosen, Device):
            through = next(iter(chosen.in_flight.values()))
            machine.step("complete", chosen, through, None)
            return True
        if chosen.current is None:
            taken = machine.step("take", chosen)
        elif self.random.random() < 0.2 and len(self.issued) < 80:
            self.issue(parent=chosen.current)
            return True
        else:
            taken = machine.end(chosen.current, self.random.choice([None] * 9 + [ValueError()]))
        if taken is not None:
            self.check_start(taken)
        return True

    def check_start(self, node):
        """All that comes earlier in the program, and conflicts with it, has been run or dropped."""
        assert node not in self.started
        self.started.append(node)
        (reads, writes), place = self.touches[node], self.place[node]
        for other, (other_reads, other_writes) in self.touches.items():
            earlier = (
                self.place[other] < place and self.place[other] != place[: len(self.place[other])]
            )
            if earlier and (writes & (other_reads | other_writes) or reads & other_writes):
                assert other.done or (other.state == nodes.LAUNCHED and self.on_device[node])
        assert all(each.done or each.state == nodes.LAUNCHED for each in node.inputs)
        spoilers = [cell.failure.root for cell in reads if cell.failure is not None]
        assert max(spoilers, default=0) <= node.root, "later work spoils nothing that it reads"


@pytest.mark.parametrize("seeds", range(0, 300, 50))
def test_random_steps_keep_the_invariants_and_program_order(seeds):
    for seed in range(seeds, seeds + 50):
        program = RandomProgram(seed)
        machine, chance = program.machine, program.random
        for _ in range(120):
            if (roll := chance.random()) < 0.35:
                program.issue()
            elif roll < 0.42 and program.issued:
                machine.step("cancel", chance.choice(program.issued))
            elif roll < 0.47 and program.issued:
                machine.step("promote", chance.choice(program.issued), -chance.random())
            else:
                program.advance()
        while program.advance():
            pass
        assert not machine.scheduler.pending and not program.owner.pending, seed
        assert all(each.done for each in program.issued), seed
        assert machine.scheduler.held_bytes == 0, seed
        assert not any(cell.writer or cell.readers for cell in program.cells), seed


def test_a_node_that_is_given_up_between_its_taking_and_its_call_does_not_run():
    from aioflow.runtime import cpu_queue, new_failure, prepare, scheduler
    from aioflow.runtime.execution.call import call

    ran = []
    taken = prepare(nodes.USER, "taken", ran.append, (1,), (), (), cpu_queue)
    cancellation = new_failure(taken, None)
    scheduler.settle(taken, cancellation)
    assert call(taken) is cancellation and not ran
