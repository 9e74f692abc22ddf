"""The limit on the size of a gRPC message from the kubelet."""

from typing import Any

from grpclib.client import UnaryUnaryMethod
from grpclib.const import Status
from grpclib.exceptions import GRPCError

MAX_MESSAGE = 16 * 2**20


class MessageTooLargeError(GRPCError):
    def __init__(self) -> None:
        super().__init__(Status.OUT_OF_RANGE, f"the message is over {MAX_MESSAGE >> 20} MiB")


async def receive(stream: Any) -> Any:
    """Receives one message. Raises MessageTooLargeError as soon as its header tells its size."""
    # grpclib has no limit and no public way to add one. It asks for a whole message at once.
    wire = stream._stream
    read = wire.recv_data

    async def read_within_limit(size: int) -> Any:
        if size > MAX_MESSAGE:
            raise MessageTooLargeError
        return await read(size)

    wire.recv_data = read_within_limit
    try:
        return await stream.recv_message()
    finally:
        del wire.recv_data


async def call(method: UnaryUnaryMethod[Any, Any], request: Any) -> Any:
    """Makes a unary call whose reply is limited in size."""
    async with method.open() as stream:
        await stream.send_message(request, end=True)
        reply = await receive(stream)
    if reply is None:
        raise GRPCError(Status.INTERNAL, "the call ended without a message")
    return reply
