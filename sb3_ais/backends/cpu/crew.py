"""
Jobs of kernel calls, and the threads that share them.

Waking a thread takes as long as a small job, so helpers keep looking for tasks for a moment before they sleep. That
would be waste on a busy machine, so a crew that does not get its cores shrinks for a while.
"""

import atexit
import os
import threading
import time
from typing import NamedTuple

import numpy as np

from sb3_ais.backends.kernels.dispatch import BOARD_SIZE, NOT_NOW, TASK_SIZE, TO_THE_END, work
from sb3_ais.backends.kernels.native import Call
from sb3_ais.threads import allowed_threads

#: A thread needs this many multiplications, about 15 µs, to pay for moving its data between cores.
LEAST_WORK = 1_500_000
#: Looks for a task before a helper sleeps; a millisecond or so
PATIENCE = 40_000
#: Seconds of shared work between checks that the threads had cores, and the share of the time that they must have had
WINDOW, FAIR_SHARE = 0.15, 0.8
#: The least and the most seconds before a crew that shrank tries again
SHORTEST_REST, LONGEST_REST = 1.0, 16.0

_work = work.compiled(*[None] * 4).ctypes


class Calls:
    """Calls that one thread makes in turn, on the same items."""

    def __init__(self, *calls: Call):
        self.calls, self.words = calls, np.array([call.words for call in calls], np.int64)
        self.address = self.words.ctypes.data


class Task(NamedTuple):
    calls: Calls
    first: int
    last: int


class Job:
    """
    Phases of tasks. Those of a phase may run in any order or at once, and all end before the next phase.

    :param threads: How many it is meant for
    """

    def __init__(self, phases: list[list[Task]], threads: int):
        self.phases, self.threads = phases, threads
        rows: list[tuple[int, ...]] = []
        for phase in phases:
            rows += [(calls.address, len(calls.calls), first, last, len(rows)) for calls, first, last in phase]
        self.tasks, self.board = np.array(rows, np.int64).reshape(-1, TASK_SIZE), np.zeros(BOARD_SIZE, np.int64)
        self.arguments, self.own_board = (self.tasks.ctypes.data, len(rows)), self.board.ctypes.data

    def run(self, linger: bool = False) -> None:
        """Do it. One that may ``linger`` is left to any helpers, until the next job or ``catch_up``."""
        if self.threads == 1 or not _crew.run(self, linger):
            _crew.catch_up()
            _work(self.own_board, *self.arguments, TO_THE_END)


class Crew:
    """The helpers of a process. They serve one job at a time."""

    def __init__(self) -> None:
        self.board, self.lock = np.zeros(BOARD_SIZE, np.int64), threading.Lock()
        self.address = self.board.ctypes.data
        self.unfinished: Job | None = None
        self.awake: list[threading.Event] = []
        self.limit, self.until, self.rest = 1, 0.0, SHORTEST_REST
        self.wall = self.wanted = self.had = 0.0

    def _help(self, awake: threading.Event) -> None:
        while awake.wait():
            _work(self.address, 0, 0, PATIENCE)
            awake.clear()

    def _finish(self, job: Job, *tasks: int) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        _work(self.address, *tasks, TO_THE_END)
        self.unfinished = None
        self.note(job.threads, time.perf_counter() - wall, time.process_time() - cpu)

    def catch_up(self) -> None:
        if self.unfinished:
            with self.lock:
                if self.unfinished:
                    self._finish(self.unfinished, 0, 0)

    def run(self, job: Job, linger: bool) -> bool:
        """Do a job, unless the helpers are taken."""
        if self.lock.locked():
            return False
        with self.lock:
            if self.unfinished:
                self._finish(self.unfinished, 0, 0)
            while len(self.awake) < job.threads - 1:
                self.awake.append(threading.Event())
                threading.Thread(target=self._help, args=self.awake[-1:], name="sb3_ais", daemon=True).start()
            for awake in self.awake[: job.threads - 1]:
                if not awake.is_set():
                    awake.set()
            if linger:
                self.unfinished = job
                _work(self.address, *job.arguments, NOT_NOW)
            else:
                self._finish(job, *job.arguments)
        return True

    def note(self, threads: int, wall: float, cpu: float) -> None:
        """Count the seconds that a job took, on the clock and on the cores."""
        self.wall, self.wanted, self.had = self.wall + wall, self.wanted + threads * wall, self.had + cpu
        if self.wall < WINDOW:
            return
        if self.had < FAIR_SHARE * self.wanted:
            self.limit, self.until = max(1, int(self.had / self.wall)), time.perf_counter() + self.rest
            self.rest = min(2 * self.rest, LONGEST_REST)
        elif time.perf_counter() > self.until:
            self.rest = SHORTEST_REST
        self.wall = self.wanted = self.had = 0.0


def catch_up() -> None:
    """Finish any job that lingers."""
    _crew.catch_up()


def threads_for(multiplications: float) -> int:
    """How many threads a job of this size should have."""
    threads = min(int(multiplications / LEAST_WORK), allowed_threads())
    if threads > 1 and time.perf_counter() < _crew.until:
        return min(threads, _crew.limit)
    return max(threads, 1)


def _new_crew() -> None:
    global _crew
    _crew = Crew()


@atexit.register
def _let_helpers_sleep() -> None:
    """The compiled code must not be freed under them."""
    deadline = time.perf_counter() + 1
    while any(awake.is_set() for awake in _crew.awake) and time.perf_counter() < deadline:
        time.sleep(0.001)


_crew = Crew()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_crew)
