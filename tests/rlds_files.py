"""Writes and reads RLDS files with Google's protobuf library, as an oracle for our own parser."""

import functools
import json
import struct

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto


@functools.cache
def example_class(packed=True):
    """Build the class of `tf.train.Example`. Without `packed`, it writes numbers one by one."""
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto2")

    def add(message, name, number, kind, repeated=False):
        label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
        kind = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
        return message.field.add(name=name, number=number, label=label, **kind)

    feature = schema.message_type.add(name="Feature")
    kinds = {"Bytes": Field.TYPE_BYTES, "Floats": Field.TYPE_FLOAT, "Integers": Field.TYPE_INT64}
    for number, (name, kind) in enumerate(kinds.items(), start=1):
        values = add(schema.message_type.add(name=name), "value", 1, kind, repeated=True)
        values.options.packed = packed and name != "Bytes"
        add(feature, name.lower(), number, name)
    entry = schema.message_type.add(name="Entry")
    add(entry, "key", 1, Field.TYPE_STRING)
    add(entry, "value", 2, "Feature")
    add(schema.message_type.add(name="Features"), "feature", 1, "Entry", repeated=True)
    add(schema.message_type.add(name="Example"), "features", 1, "Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def example(lists, packed=True):
    """Serialise a dict of lists of bytes, floats or integers."""
    message = example_class(packed)()
    for key, values in lists.items():
        kind = {bytes: "bytes", float: "floats"}.get(type(values[0]), "integers")
        getattr(message.features.feature.add(key=key).value, kind).value.extend(values)
    return message.SerializeToString()


def read_examples(file):
    """Yield each record of a TFRecord file as a dict of lists."""
    content, at = file.read_bytes(), 0
    while at < len(content):
        [length] = struct.unpack_from("<Q", content, at)
        message = example_class().FromString(content[at + 12 : at + 12 + length])
        yield {e.key: list(e.value.ListFields()[0][1].value) for e in message.features.feature}
        at += length + 16


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = list(map(_crc_of_byte, range(256)))


def checksum(content):
    """Compute the masked CRC-32C from its definition."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(content, checksum=checksum):
    length = struct.pack("<Q", len(content))
    return length + checksum(length) + content + checksum(content)


def tensor(dtype, *shape, encoding="none"):
    dimensions = {"dimensions": list(map(str, shape))} if shape else {}
    return {"tensor": {"shape": dimensions, "dtype": dtype, "encoding": encoding}}


def image(*shape, dtype="uint8"):
    return {"image": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype}}


def group(**features):
    return {"featuresDict": {"features": features}}


def write_rlds(root, steps, splits, **episode):
    """Write a dataset. `splits` has, for each split, a list of records for each of its files."""
    root.mkdir(parents=True, exist_ok=True)
    features = group(steps={"sequence": {"feature": steps, "length": "-1"}}, **episode)
    (root / "features.json").write_text(json.dumps(features))
    listed = []
    for split, files in splits.items():
        listed.append({"name": split, "shardLengths": [str(len(each)) for each in files]})
        for at, records in enumerate(files):
            name = f"pick-{split}.tfrecord-{at:05d}-of-{len(files):05d}"
            (root / name).write_bytes(b"".join(records))
    (root / "dataset_info.json").write_text(json.dumps({"name": "pick", "splits": listed}))
    return root
