"""Parses YAML without guessing types, and within limits on its size.

Every scalar stays text, so `no` and `1.10` are as typed until a field asks for a bool or a number.
"""

from typing import Any

import yaml

from weightship.errors import InputError

MAX_YAML_BYTES = 1 << 20
MAX_NESTING = 20
MAX_VALUES = 100_000  # Counted with every alias expanded.
_NULLS = ("", "~", "null", "Null", "NULL")


def parse_yaml(text: str, label: str) -> Any:
    """Parses YAML into dicts, lists, strings and None, leaving numbers and booleans as strings.

    An unquoted null becomes None. In a list it stays text, since it may be a token to add to the
    vocabulary. The merge key `<<` is supported.

    Raises:
        InputError: The YAML is invalid, gives a key twice, or is too deep or too large. The message
            names the text by `label`.
    """
    left = MAX_VALUES

    def build(node: yaml.Node, depth: int, in_list: bool = False) -> Any:
        """Converts a node and all below it to plain data, counting each value against the limit."""
        nonlocal left
        left -= 1
        if depth > MAX_NESTING or left < 0:
            raise _too_large_error(label)
        if isinstance(node, yaml.ScalarNode):
            is_null = node.style is None and node.value in _NULLS and not in_list
            return None if is_null else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, depth + 1, in_list=True) for item in node.value]
        inherited: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key, value_node in node.value:
            where = f"{label}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: put a value that starts with {{ or [ in quotes.")
            if key.value in mapping:
                raise InputError(f"{where}: the key {key.value!r} is given twice. Keep one.")
            value = build(value_node, depth + 1)
            if key.value == "<<" and isinstance(value, dict):
                inherited |= value
            else:
                mapping[key.value] = value
        return inherited | mapping

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except RecursionError:
        raise _too_large_error(label) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{label}, line {line}: not valid YAML: {error.problem}.\n"
            "Indent with spaces, and quote values that start with one of {[*&!|>%@."
        ) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{label} is not valid YAML: {error}") from error
    return None if root is None else build(root, 0)


def _too_large_error(label: str) -> InputError:
    """Returns the error for YAML that is nested too deeply or has too many values."""
    return InputError(
        f"{label} is past the limits of {MAX_NESTING} levels and {MAX_VALUES:,} values, "
        "aliases expanded."
    )
