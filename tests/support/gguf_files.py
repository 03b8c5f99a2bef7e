"""Rewrites GGUF files with the `gguf` package, to make files like those of other tools."""

import gguf


def rewrite(file, output, keys=None, tensors=None):
    """Copies a file without qconvert's keys. `keys` replaces values, and None removes one.

    `tensors(name, array)` returns a float tensor's new values, or None to leave it out.
    """
    reader, keys = gguf.GGUFReader(file), keys or {}
    architecture = keys.get("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(output, architecture)
    for key, field in reader.fields.items():
        value = keys.get(key, field.contents())
        if value is not None and not key.startswith(("GGUF.", "qconvert", "general.architecture")):
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        if tensor.data.dtype.kind != "f":
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        elif (values := tensors(tensor.name, tensor.data) if tensors else tensor.data) is not None:
            writer.add_tensor(tensor.name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return output
