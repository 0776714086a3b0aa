"""What runs inside a worker: it holds one workload's inputs, and the calls that contenders make on them."""

import functools
from dataclasses import dataclass, field

from eaves._bench import machine
from eaves._bench.arrays import Array, fingerprint
from eaves._bench.errors import ContenderError
from eaves._bench.inputs import Inputs, make_inputs
from eaves._bench.peers.forms import Call, Contender
from eaves._bench.timing import best_of_burst, timer_of
from eaves._bench.verify import Answer, answer_of
from eaves._bench.workloads import Workload


@dataclass
class _State:
    workload: Workload
    threads: int
    inputs: Inputs
    calls: dict[str, Call | None] = field(default_factory=dict)
    fingerprints: dict[int, object] = field(default_factory=dict)  # by the array's id

    def call_of(self, contender: Contender) -> Call | None:
        if contender.name not in self.calls:
            call = self.calls[contender.name] = contender.make(self.workload, self.inputs, self.threads)
            for array in self.arrays_of(call).values():
                if id(array) not in self.fingerprints:
                    self.fingerprints[id(array)] = fingerprint(array)
        return self.calls[contender.name]

    def arrays_of(self, call: Call | None) -> dict[str, Array]:
        """What the call may read, and must not write."""
        keywords = call.keywords if isinstance(call, functools.partial) else {}
        mask = keywords.get("attn_mask", self.inputs.mask)
        arrays = {"query": self.inputs.q, "key": self.inputs.k, "value": self.inputs.v, "attn_mask": mask}
        return {name: array for name, array in arrays.items() if array is not None}


_states: list[_State] = []  # one at most


def prepare(w: Workload, threads: int) -> None:
    """The inputs are seeded, so they equal the command's own."""
    clear()
    machine.set_torch_threads(threads)
    _states.append(_State(w, threads, make_inputs(w)))


def clear() -> None:
    _states.clear()


def build(contender: Contender) -> None:
    (state,) = _states
    state.call_of(contender)


def answer(contender: Contender) -> Answer | None:
    """Makes one call; None if the workload does not fit this form."""
    (state,) = _states
    if (call := state.call_of(contender)) is None:
        return None
    result = answer_of(call)
    arrays = state.arrays_of(call)
    if changed := [name for name, x in arrays.items() if fingerprint(x) != state.fingerprints[id(x)]]:
        raise ContenderError("modified", f"it MODIFIED its inputs ({', '.join(changed)})")
    return result


def burst(contender: Contender, seconds: float) -> float:
    """A whole burst runs here, so that the pipe's delays reach no timing."""
    (state,) = _states
    call = state.call_of(contender)
    assert call is not None
    return best_of_burst(timer_of(call), seconds)
