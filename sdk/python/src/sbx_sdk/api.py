"""The messages and enums of `sbx.v1`.

They have a pool of their own, so they fit any protobuf runtime and clash with no one's stubs.
"""

from importlib.resources import files

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_set = descriptor_pb2.FileDescriptorSet.FromString((files("sbx_sdk") / "api.pb").read_bytes())
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(_set.file[0].SerializeToString())

for _name, _message in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = message_factory.GetMessageClass(_message)
for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = EnumTypeWrapper(_enum)
    globals().update({value.name: value.number for value in _enum.values})
