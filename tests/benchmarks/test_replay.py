"""The dry run's arithmetic, on traces whose times can be worked out by hand."""

import dataclasses
import json

import pytest

from benchmarks.common.errors import BenchmarkError
from benchmarks.dryrun.machines import Machine
from benchmarks.dryrun.replay import Replay
from benchmarks.dryrun.timeline import write_timeline
from benchmarks.dryrun.trace import STEP, Op

# A byte takes a second anywhere, and all else is free.
FREE = {field.name: 0 for field in dataclasses.fields(Machine)}
RATES = dict.fromkeys(["flops", "memory", "bus", "host_link", "pageable", "host_memory"], 1)
UNIT = Machine(**FREE | RATES | {"queue_depth": 1024})
BEGIN = Op("mark", name=STEP)


def kernel(nbytes, stream=0, **more):
    return Op("kernel", stream, "work", nbytes, **more)


def after(stream, other, event):
    return [Op("record", other, key=event), Op("wait", stream, key=event)]


def collective(nbytes, name="broadcast", ranks=2, group=1):
    """Launched from stream 0. The communicator's own stream has its number."""
    return [*after(group, 0, -1), Op("collective", group, name, nbytes, count=ranks, key=group)]


def seconds(*traces, **rates):
    replay = Replay([[BEGIN, *trace, BEGIN] for trace in traces])
    return replay.step_seconds(dataclasses.replace(UNIT, **rates))


def test_a_kernel_costs_its_bytes_or_its_arithmetic():
    trace = [kernel(10), kernel(10, flops=80), kernel(10, flops=8), kernel(1)]
    assert seconds(trace, flops=4, shortest_kernel=3) == 10 + 20 + 10 + 3


def test_streams_run_side_by_side_until_one_waits():
    assert seconds([kernel(10, stream=1), kernel(4)]) == 4
    assert seconds([kernel(10, stream=1), kernel(4), *after(0, 1, 7), kernel(1)]) == 11


def test_launches_cost_time_only_where_the_device_runs_dry():
    assert seconds([kernel(1, count=2)] * 10, kernel_launch=3, per_tensor=1) == 10 * 5 + 1
    assert seconds([kernel(100)] + [kernel(1)] * 10, kernel_launch=5) == 5 + 110


def test_the_host_is_ahead_by_no_more_than_the_queue():
    trace = [kernel(100)] + [kernel(1)] * 10
    assert seconds(trace, kernel_launch=5, queue_depth=3) == 105 + 8 * 5 + 1


def test_the_host_loses_its_lead_when_it_waits_for_the_device():
    first = [kernel(100), Op("record", key=1), kernel(50, stream=1)]
    rest = [kernel(1)] * 10
    rates = {"kernel_launch": 5, "wake_up": 2}
    assert seconds([*first, Op("sync", key=1), *rest], **rates) == 105 + 2 + 51
    assert seconds([kernel(200, stream=1), Op("sync_device"), *rest], **rates) == 205 + 2 + 51


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("all_reduce", 4, 157),
        ("all_gather", 4, 82),
        ("reduce_scatter", 4, 82),
        ("broadcast", 4, 107),
        ("all_reduce", 1, 0),
    ],
)
def test_a_collective_costs_a_latency_and_its_bytes(name, ranks, expected):
    trace = [*collective(100, name, ranks), *after(0, 1, 7)]
    assert seconds(*[trace] * ranks, latency=7) == expected


def test_a_collective_starts_with_its_last_rank_and_hides_behind_kernels():
    rest = [*collective(10), kernel(6), *after(0, 1, 7)]
    assert seconds([kernel(1), *rest], [kernel(20), *rest]) == 30


def test_communicators_share_a_rank_s_link_but_not_other_ranks():
    both = [*collective(10, group=1), *collective(10, group=2), *after(0, 2, 7)]
    assert seconds(both, both) == 20
    one, other = ([*collective(10, group=group), *after(0, group, 7)] for group in (1, 2))
    assert seconds(one, one, other, other) == 10


def test_work_left_under_way_is_charged_to_the_next_step():
    step = [*after(0, 1, 7), kernel(5), *collective(10)]
    assert seconds(*[[*step, BEGIN, *step]] * 2) == 15


def test_a_handshake_waits_for_the_last_host_and_for_no_device():
    arrive, leave = Op("arrive", key=1), Op("leave", key=1)
    early, late = [arrive, leave, kernel(50)], [Op("host_kernel", nbytes=20), arrive, leave]
    assert seconds(early, early, early, late, handshake_round=3) == 20 + 2 * 3 + 50
    assert seconds(early, [kernel(20), arrive, leave], handshake_round=3) == 3 + 50
    assert seconds([arrive, kernel(50), leave], late, handshake_round=3) == 50


def test_copies_share_the_host_link_only_in_one_direction():
    def copies(name):
        both = [Op("copy", 1, "to host", 40), Op("copy", 2, name, 40)]
        return [*both, kernel(5), *after(0, 1, 7), *after(0, 2, 8)]

    assert seconds(copies("to device"), host_link=2, copy_latency=1) == 21
    assert seconds(copies("to host"), host_link=2, copy_latency=1) == 42
    assert seconds([Op("pageable_copy", 0, "to host", 40)], host_link=2) == 40


def test_ranks_that_disagree_are_refused():
    with pytest.raises(BenchmarkError, match="broadcast of 2 bytes, and a peer broadcast of 1"):
        seconds(collective(1), collective(2))
    with pytest.raises(BenchmarkError, match="launch nothing"):
        seconds(collective(1), [])
    one, other = collective(1, group=1), collective(1, group=2)
    with pytest.raises(BenchmarkError, match="wait for each other"):
        seconds(one + other, other + one)


def test_the_timeline_has_the_timed_step_and_what_reaches_into_it(tmp_path):
    step = [BEGIN, *after(0, 1, 7), kernel(5), *collective(10)]
    write_timeline(Replay([[*step, *step, BEGIN]] * 2), UNIT, path := tmp_path / "trace.json")
    events = json.loads(path.read_text())["traceEvents"]
    spans = [(e["name"], e["ts"] / 1e6, e["dur"] / 1e6) for e in events if e["ph"] == "X"]
    assert spans == [("broadcast", 5, 10), ("work", 15, 5), ("broadcast", 20, 10)]
