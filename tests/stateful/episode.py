"""Runs the steps. They come in episodes, each with a new node, new options and its own seed."""

import itertools
from collections import Counter

from stateful import calm, events, patches
from stateful.world import World

EPISODE_STEPS = 2000
_CHANGING = ("release", "reset", "restore")


class BrokenRuleError(AssertionError):
    """Says which rule, how to run that episode again, and what happened last."""


def run(seed, steps, first_episode=0, trail=80):
    """Return the counts of what happened. Raises BrokenRuleError."""
    counts = Counter()
    for number, done in enumerate(range(0, steps, EPISODE_STEPS), first_episode):
        world = World(f"{seed} {number}", counts)
        with patches.installed(world):
            try:
                _run_episode(world, min(EPISODE_STEPS, steps - done))
            finally:
                lines = list(world.trail)
                world.kill_agent()
        if world.failure:
            end = next(i for i, (_, text) in enumerate(lines) if text.startswith("BROKEN")) + 1
            raise BrokenRuleError(
                f"{world.failure}\n"
                f"make stateful SEED={seed} EPISODE={number} STEPS={EPISODE_STEPS}\n"
                f"{world.options}\n"
                + "\n".join(f"{at:10.2f} {text}" for at, text in lines[:end][-trail:])
            )
    return counts


def _run_episode(world, steps):
    rng, functions = world.rng, [*events.WEIGHTS, lambda *_: None]
    # Each episode lacks some kinds of event and has more of others, which reaches rarer states.
    usual = [each * rng.choice((0, 0.5, 1, 1, 3)) for each in events.WEIGHTS.values()]
    # A few kinds lie in wait for the moments in which a GPU is being changed.
    aimed = [each + 100 * (rng.random() < 0.08) for each in usual]
    usual, aimed = (list(itertools.accumulate([*each, 300])) for each in (usual, aimed))
    world.start_agent()
    world.loop.run(3)
    for _ in range(steps):
        world.counts["step"] += 1
        is_changing = world.agent and any(world.agent.stage_of(e) in _CHANGING for e in world.cards)
        (function,) = rng.choices(functions, cum_weights=aimed if is_changing else usual)
        function(world, rng.choice(world.cards))
        _let_run(world, is_changing)
        if world.failure:
            return
    calm.calm_down(world)


def _let_run(world, is_changing):
    """Stop after a few callbacks or some time. Steps are finer while a GPU is being changed."""
    rng, began = world.rng, world.now
    if rng.random() < (0.7 if is_changing else 0.25):
        world.loop.run(1, callbacks=rng.randint(1, 12))
    else:
        world.loop.run(rng.uniform(0, 1.5))
    world.counts["virtual seconds"] += world.now - began
    world.rules.after_step()
