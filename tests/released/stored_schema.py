"""Lists the serialized field names of a msgspec type, so that they can be compared with a release's."""

from msgspec import inspect


def describe_type(struct_type):
    """Return a dict from each field's dotted path to whether the field is required."""
    return dict(_walk_fields(inspect.type_info(struct_type), ""))


def _walk_fields(type_info, prefix):
    is_positional = isinstance(type_info, inspect.NamedTupleType)  # Stored as an array.
    for index, field in enumerate(getattr(type_info, "fields", ())):
        path = f"{prefix}{index if is_positional else field.encode_name}"
        yield path, field.required
        yield from _walk_fields(field.type, f"{path}.")
    for child in getattr(type_info, "types", ()):
        yield from _walk_fields(child, prefix)
    for attribute in "item_type", "value_type":
        if hasattr(type_info, attribute):
            yield from _walk_fields(getattr(type_info, attribute), prefix)
