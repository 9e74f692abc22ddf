"""Builds protobuf classes for the kubelet's gRPC services, and limits the size of messages."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from grpclib.client import UnaryUnaryMethod
from grpclib.const import Status
from grpclib.exceptions import GRPCError

MAX_MESSAGE = 16 * 2**20

# Each message's fields by number. A list is a repeated field; protobuf skips all other fields.
Schema = Mapping[str, Mapping[int, tuple[str, str | list[str]]]]

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bytes": _Field.TYPE_BYTES,
    "bool": _Field.TYPE_BOOL,
    "int": _Field.TYPE_INT64,
}


def message_classes(schema: Schema) -> SimpleNamespace:
    """Build the classes at run time, since generated code would pin the release of protobuf."""
    file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for number, (name, spelled) in fields.items():
            is_list, kind = (True, spelled[0]) if isinstance(spelled, list) else (False, spelled)
            field = message.field.add(name=name, number=number)
            field.label = _Field.LABEL_REPEATED if is_list else _Field.LABEL_OPTIONAL
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".{kind}"
    return SimpleNamespace(**message_factory.GetMessages([file]))


class MessageTooLargeError(GRPCError):
    """A message is longer than MAX_MESSAGE."""

    def __init__(self) -> None:
        super().__init__(Status.OUT_OF_RANGE, f"the message is over {MAX_MESSAGE >> 20} MiB")


async def receive(stream: Any) -> Any:
    """Receive one message. Raises MessageTooLargeError as soon as its header shows the size.

    grpclib has no limit and no public way to add one, so this alone uses its private `_stream`.
    """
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
    """Make a unary call whose reply is limited in size."""
    async with method.open() as stream:
        await stream.send_message(request, end=True)
        reply = await receive(stream)
    if reply is None:
        raise GRPCError(Status.INTERNAL, "the call ended without a message")
    return reply
