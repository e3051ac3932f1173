"""Compiles a chat template so that each loop, call and value is checked against a Budget."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import GeneratorType
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment
from jinja2.visitor import NodeTransformer

from .budget import GROWING, Budget, TemplateOverLimit, predicted_size

MAX_SOURCE_CHARACTERS = 1 << 20

_budget: ContextVar[Budget] = ContextVar("budget")


@functools.lru_cache(maxsize=32)
def compile_metered(source: str, plain: SandboxedEnvironment) -> Template:
    """Compiles the chat template `source`, with limits on its time and on the size of its values.

    TemplateOverLimit is raised here if `source` has over 2**20 characters, and by the template if a
    rendering passes a limit. The template has the settings, filters and tags of the Jinja
    environment `plain`.
    """
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateOverLimit.because(f"is longer than {MAX_SOURCE_CHARACTERS:,} characters")
    environment = _metered_environment(plain)
    with _metered({}):  # Jinja computes constant expressions while it compiles.
        tree = _Instrumenter().visit(environment.parse(source)).set_environment(environment)
        return environment.from_string(tree, template_class=_MeteredTemplate)


class _MeteredTemplate(Template):
    """A template that gets a new Budget for each rendering."""

    def render(self, *args: Any, **kwargs: Any) -> str:
        """Renders the template within limits on time and size, which grow with its variables."""
        with _metered(dict(*args, **kwargs)):
            return super().render(*args, **kwargs)


@contextmanager
def _metered(variables: dict[str, Any]) -> Iterator[None]:
    """Starts fresh time and size limits for rendering a template with `variables`.

    They hold in the `with` block, where a RecursionError, OverflowError or MemoryError becomes
    TemplateOverLimit.
    """
    token = _budget.set(Budget(variables))
    try:
        yield
    except RecursionError:
        raise TemplateOverLimit.because("nests or calls itself too deeply") from None
    except (OverflowError, MemoryError):  # The sandbox raises the first for a long `range`.
        raise TemplateOverLimit.because("asks for a range or a value that is too large") from None
    finally:
        _budget.reset(token)


class _Instrumenter(NodeTransformer):
    """Adds checks where the sandbox has no hook: to loops, output, literals and `~`."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        """Rewrites a template's `for` loop so that each iteration checks the time limit."""
        self.generic_visit(node)
        node.body.insert(0, nodes.ExprStmt(_filter_node("_check_time", nodes.Const(None))))
        if node.test:  # It runs also for the items that the body never sees.
            node.test = _filter_node("_check_time", node.test)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        """Rewrites a template's output node so that all it prints counts towards the size limit."""
        self.generic_visit(node)
        node.nodes = [_filter_node("_count_output", child) for child in node.nodes]
        return node

    def visit_Tuple(self, node: nodes.Tuple) -> nodes.Node:
        """Wraps a template's tuple in a size check, unless it is the target of an assignment."""
        return self._with_size_check(node) if node.ctx == "load" else node

    def _with_size_check(self, node: nodes.Expr) -> nodes.Node:
        """Wraps an expression so that the size of its value is checked."""
        self.generic_visit(node)
        return _filter_node("_check_value", node)

    visit_Concat = visit_Dict = visit_List = _with_size_check


def _filter_node(filter_name: str, value: nodes.Node) -> nodes.Filter:
    """Returns the syntax node of `value | filter_name`."""
    return nodes.Filter(value, filter_name, [], [], None, None, lineno=value.lineno)


def _metered_environment(plain: SandboxedEnvironment) -> SandboxedEnvironment:
    """Returns a copy of the Jinja environment `plain` that enforces limits on time and size.

    It checks every filter and call, and the operators `+`, `*`, `**` and `%`. `lipsum` is removed.
    """
    environment = plain.overlay()
    environment.filters = {name: _metered_filter(name, f) for name, f in plain.filters.items()}
    environment.filters |= {
        "_check_time": _check_time,
        "_check_value": _check_value,
        "_count_output": _count_output,
    }
    # Jinja's filler text is as long as it is asked to be, and no chat has a use for it.
    environment.globals = {name: f for name, f in plain.globals.items() if name != "lipsum"}
    environment.intercepted_binops = frozenset(("+", "*", "**", "%"))

    def call_binop(_: Context, operator: str, left: Any, right: Any) -> Any:
        """Applies a template's `+`, `*`, `**` or `%`, within the limits on time and size."""
        budget = _budget.get()
        if operator in GROWING:
            budget.check_size(predicted_size(operator, (left, right), budget.size_of))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            budget.check_bits((abs(left).bit_length() - 1) * right)
        return budget.check_value(plain.binop_table[operator](left, right))

    def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function, method or macro for a template, within the limits on time and size."""
        # The sandbox hands out `str.format` in a wrapper.
        method = getattr(function, "__wrapped__", function)
        subject = getattr(method, "__self__", None)
        name = method.__name__ if isinstance(subject, (str, bytes, int)) else ""
        bound = functools.partial(plain.call, context, function)
        return _call_metered(name, bound, (subject,), args, kwargs)

    vars(environment).update(call_binop=call_binop, call=call)
    return environment


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a Jinja filter so that each call checks the rendering's limits on time and size."""
    # Jinja passes some filters its context or environment before their subject.
    passed = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        """Calls the wrapped Jinja filter within the rendering's limits on time and size."""
        return _call_metered(
            name, functools.partial(function, *args[:passed]), (), args[passed:], kwargs
        )

    return metered


def _call_metered(
    name: str,
    function: Callable[..., Any],
    bound_to: tuple[Any, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls a template's filter, method or macro within the limits on time and size.

    If `name` is one that can build a huge result, such as `join`, the size is estimated and checked
    before the call. `bound_to` holds the object whose method `function` is, if any. Returns the
    call's result, or raises TemplateOverLimit.
    """
    budget = _budget.get()
    budget.check_time()
    if name in GROWING:
        args = tuple(list(each) if isinstance(each, GeneratorType) else each for each in args)
        # Inside a loop or a block, Jinja adds its own variables to each call.
        named = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
        budget.check_size(predicted_size(name, (*bound_to, *args, *named), budget.size_of))
    result = function(*args, **kwargs)
    return (
        budget.check_items(result) if type(result) is GeneratorType else budget.check_value(result)
    )


# `pass_context` keeps Jinja from running these three once, while it compiles.
@pass_context
def _check_time(_: Context, value: Any) -> Any:
    """Returns `value`, or raises TemplateOverLimit if the template has run for too long.

    This Jinja filter is inserted into each loop of a chat template.
    """
    _budget.get().check_time()
    return value


@pass_context
def _check_value(_: Context, value: Any) -> Any:
    """Returns `value`, or raises TemplateOverLimit if it is too large or the time is used up.

    This Jinja filter is put on a chat template's list, dict and tuple literals, and on `~`.
    """
    return _budget.get().check_value(value)


@pass_context
def _count_output(_: Context, value: Any) -> Any:
    """Returns `value`, after counting it towards the limit on the size of the template's output.

    This Jinja filter is put on all that a chat template prints.
    """
    return _budget.get().count_output(value)
