"""An instruction's place in the order. Plain integers: an enum member costs 0.1 µs to look up.

Its outcome is a separate matter (`Instruction.done`): a cancelled instruction is done at once, yet
keeps its place until its predecessors have gone.
"""

NEW = 0  # built, not yet ordered
LINKING = 1  # its predecessors are known
WAITING = 2
READY = 3
RUNNING = 4
FINISHED = 5  # ran or was cancelled; held back by predecessors or by nested work
LAUNCHED = 6  # handed to a device, which has yet to complete it
RETIRED = 7  # its successors may go

# What an instruction runs.
USER = 0  # a user's function: it may block, and may issue work of its own
KERNEL = 1  # one of our ops: it always ends
TINY = 2  # one of our ops that costs less than waking a thread
FETCH = 3  # hands a value to one waiter: it jumps the queue and belongs to no scope
COLLECTIVE = 4  # other processes count on it, so it cannot be cancelled
