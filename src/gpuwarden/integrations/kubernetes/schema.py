"""Protobuf classes built at run time, since generated code would tie us to one release."""

from collections.abc import Mapping
from types import SimpleNamespace

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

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
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return SimpleNamespace(
        **{
            name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
            for name in schema
        }
    )
