"""Changes GPUs through a separate worker, so that a call which hangs costs only that worker."""

from gpuwarden.base.errors import ActionError, NoAnswerError
from gpuwarden.driver.process import Launcher, WorkerGoneError, WorkerProcess
from gpuwarden.driver.protocol import ChangeConfig
from gpuwarden.driver.supervisor import KILL_TIMEOUT, START_LIMIT
from gpuwarden.model.operations import Answer, Operation, Read
from gpuwarden.model.sample import Outage

READ_TIMEOUT = 5.0
# A change of the MIG mode may reset the GPU.
CHANGE_TIMEOUT = 30.0


class ChangeWorker:
    """Carries out the operations of a repair. Its process starts with the first one."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._worker: WorkerProcess | None = None
        self._killed: list[WorkerProcess] = []

    @property
    def is_stuck(self) -> bool:
        """Whether a worker that was killed still has the driver open."""
        self._killed = [each for each in self._killed if not each.is_gone()]
        return bool(self._killed)

    async def do(self, operation: Operation) -> Answer:
        """Carry out an operation. Raises ActionError, or NoAnswerError if the result is unknown."""
        timeout = READ_TIMEOUT if isinstance(operation, Read) else CHANGE_TIMEOUT
        try:
            if self._worker is None:
                self._worker = self._launcher.start(ChangeConfig()).__enter__()
                await self._answer(self._worker, START_LIMIT)
            self._worker.send(operation)
            answer = await self._answer(self._worker, timeout)
        except (OSError, WorkerGoneError) as error:  # OSError includes TimeoutError
            await self.close()
            cause = "no answer in time" if isinstance(error, TimeoutError) else "its worker died"
            raise NoAnswerError(cause) from error
        if answer.error:
            raise ActionError(answer.error)
        return answer

    async def close(self) -> None:
        """Kill the worker, so that it closes the driver. The next operation starts another."""
        if worker := self._worker:
            self._worker = None
            worker.__exit__()
            self._killed.append(worker)
            await worker.wait_until_gone(KILL_TIMEOUT)

    async def _answer(self, worker: WorkerProcess, timeout: float) -> Answer:
        message = await worker.receive(timeout)
        if isinstance(message, Answer):
            return message
        await self.close()
        raise ActionError(message.reason if isinstance(message, Outage) else "a bug in gpuwarden")
