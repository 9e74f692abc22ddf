"""A short run of the stateful test. `make stateful` runs a long one."""

from stateful.episode import run

_MUST_HAPPEN = (
    *("nvidia-smi for a verdict", "nvidia-smi on request", "result: success", "result: cancelled"),
    *("result: interrupted", "slice destroyed", "quarantine", "held back by the limit", "pause"),
    *("crash in the stage release", "crash in the stage reset", "crash in the stage restore"),
    *("fence removed by hand", "job kept off", "job ignores the fence", "hang passes", "clear"),
    *("disk stalled", "disk read-only", "scheduler times out", "clock step", "worker dies"),
    *("verify passes", "reboot", "clients paused", "clients resumed"),
)


def test_no_rule_is_broken():
    counts = run(seed=1, steps=16_000)
    assert [each for each in _MUST_HAPPEN if not counts[each]] == []


def test_a_seed_always_gives_the_same_run():
    assert run(seed=2, steps=500) == run(seed=2, steps=500)
