"""The scheduler admits jobs in order and within its budget, and shares batches fairly."""

import pytest

from onnxkiln.scheduling.scheduler import Budget, Job, Pieces, QueueFull, Scheduler


class Text(Job):
    """A sequential job, which takes as many of its tokens as there is room for."""

    is_sequential = True
    memory = 0

    def __init__(self, tokens, memory=0):
        self.tokens, self.memory = tokens, memory

    @property
    def backlog(self):
        return self.tokens

    def take(self, room):
        return (self, min(room, self.tokens)), min(room, self.tokens)


def scheduled(budget, *jobs):
    scheduler = Scheduler(budget)
    for job in jobs:
        scheduler.put(job)
    scheduler.admit()
    return scheduler


def test_a_large_job_takes_turns_with_the_others():
    scheduler = scheduled(Budget(3), Pieces("abcde"), Pieces("x"), Pieces("yz"))
    assert scheduler.has_full_batch()
    assert ["".join(scheduler.next_batch()) for _ in range(4)] == ["axy", "bzc", "de", ""]
    assert scheduler.jobs == []


def test_a_heavy_piece_fills_its_batch():
    scheduler = scheduled(Budget(3), Pieces("ab", weight=3), Pieces("x"))
    assert ["".join(scheduler.next_batch()) for _ in range(2)] == ["a", "xb"]


def test_jobs_beyond_the_budget_wait_or_are_refused():
    scheduler = scheduled(Budget(8, jobs=1, waiting=1), Pieces("a"))
    with pytest.raises(QueueFull):
        scheduler.put(Pieces("b"), may_wait=False)
    scheduler.put(Pieces("c"))
    with pytest.raises(QueueFull):
        scheduler.put(Pieces("d"))
    assert (scheduler.admit(), scheduler.next_batch()) == (0, ["a"])
    assert (scheduler.admit(), scheduler.next_batch()) == (1, ["c"])


def test_a_small_job_does_not_overtake_one_that_waits_for_memory():
    first, large, small = Text(1, memory=6), Text(1, memory=8), Text(1, memory=2)
    scheduler = scheduled(Budget(8, memory=10), first, large, small)
    assert list(scheduler.admitted) == [first]
    scheduler.remove(first)
    assert scheduler.admit() == 2


def test_a_long_sequential_job_gets_the_room_that_short_ones_leave():
    long, short, paused = Text(100), Text(1), Text(0)
    scheduler = scheduled(Budget(8), long, short, paused)
    assert scheduler.next_batch() == [(long, 8)]
    assert scheduler.next_batch() == scheduler.next_batch() == [(short, 1), (long, 7)]
