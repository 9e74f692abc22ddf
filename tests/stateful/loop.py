"""An event loop with virtual time, which the test can stop between any two callbacks."""

import asyncio
import heapq
import itertools
import math
import time
from collections import deque

# Each look at the clock takes this long, so that no two things happen at the same moment.
_TICK = 2e-6


class Loop(asyncio.AbstractEventLoop):
    """The agent runs on it as tasks, and the rest of the world as callbacks."""

    def __init__(self, on_error):
        self.now = 0.0
        self._on_error = on_error
        self._ready = deque()
        self._timers = []
        self._order = itertools.count()
        self.tasks = {}

    def run(self, seconds, callbacks=math.inf):
        """Run for that long, or until that many callbacks have run."""
        ready, timers, end = self._ready, self._timers, self.now + seconds
        while callbacks > 0:
            if ready:
                handle = ready.popleft()
            elif timers and timers[0][0] <= end:
                when, _, handle = heapq.heappop(timers)
                self.now = max(self.now, when)
            else:
                self.now = max(self.now, end)
                return
            if not handle.cancelled():
                callbacks -= 1
                handle._run()

    def end_tasks(self):
        """Cancel every task until it has ended, while no time passes."""
        while self.tasks:
            for task in list(self.tasks):
                task.cancel()
            for _ in range(len(self._ready)):
                if not (handle := self._ready.popleft()).cancelled():
                    handle._run()

    def time(self):
        self.now += _TICK
        return self.now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.now + delay, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def call_exception_handler(self, context):
        self._on_error(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass


class VirtualTime:
    """Stands in for the module `time` in the product."""

    CLOCK_BOOTTIME = time.CLOCK_BOOTTIME
    strftime, gmtime = time.strftime, time.gmtime

    def __init__(self, loop):
        self.monotonic = loop.time
        self.wall_offset = 1.8e9
        self.booted_at = 0.0
        # The sum of all steps of the wall clock, whatever their direction.
        self.stepped = 0.0

    def time(self):
        return self.monotonic() + self.wall_offset

    def clock_gettime(self, _):
        return self.monotonic() - self.booted_at
