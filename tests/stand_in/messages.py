"""The contents of QAicApi_pb2. BFLOAT16_TYPE is left out, as it may be in an SDK."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_TYPES = "FLOAT FLOAT_16 INT8_Q UINT8_Q INT16_Q INT32_Q INT32_I INT64_I INT8"
_ENUMS = {
    "bufferIoDirectionEnum": ["BUFFER_IO_TYPE_INPUT", "BUFFER_IO_TYPE_OUTPUT"],
    "bufferIoDataTypeEnum": [f"{name}_TYPE" for name in _TYPES.split()],
}
# A type in a list is repeated.
_MESSAGES = {
    "IoBinding": {
        "name": "string",
        "index": "uint32",
        "dir": "bufferIoDirectionEnum",
        "type": "bufferIoDataTypeEnum",
        "dims": ["uint32"],
        "size": "uint64",
        "is_partial_buf_allowed": "bool",
    },
    "IoSet": {"bindings": ["IoBinding"]},
    "IoShape": {"type": "bufferIoDataTypeEnum", "dims": ["uint32"]},
    "IoShapes": {"shapes": ["IoShape"]},
    "IoDesc": {"selected_set": "IoSet", "allowed_shapes": ["IoShapes"]},
}


def _build():
    file = descriptor_pb2.FileDescriptorProto(name="QAicApi.proto", syntax="proto3")
    api = {}
    for name, members in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, member in enumerate(members):
            enum.value.add(name=member, number=number)
            api[member] = number
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=field_name, number=number, label=_Field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, kind = _Field.LABEL_REPEATED, kind[0]
            if kind in _ENUMS or kind in _MESSAGES:
                field.type = _Field.TYPE_ENUM if kind in _ENUMS else _Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    api["DESCRIPTOR"] = pool.AddSerializedFile(file.SerializeToString())
    for name in _MESSAGES:
        api[name] = message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
    return api


API = _build()
