"""The running backward pass, the nodes of its graph, and the profiler."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .names import optional, private, require

require("""
Tensor._backward_hooks Tensor._post_accumulate_grad_hooks
_C._autograd._get_current_graph_task_keep_graph _C._current_autograd_node _C._current_graph_task_id
_C._functions autograd.Variable._execution_engine.queue_callback
autograd._enable_record_function autograd._engine_run_backward
autograd.profiler._is_profiler_enabled
""")

will_run = private("_C._will_engine_execute_node")


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs ``callback`` when the backward now running ends without an error.

    After an error it is dropped. See ``GraphTask`` in torch/csrc/autograd/engine.cpp.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    return torch._C._current_autograd_node()  # type: ignore[attr-defined]


def keeps_graph() -> bool:
    """The running backward pass's ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def running_task() -> int:
    return torch._C._current_graph_task_id()


_calls: dict[object, Sequence[Any]] = {}  # what each running call of backward() began at
_error_callbacks: set[Callable[[], None]] = set()


@functools.cache
def watch_backward() -> None:
    """Autograd tells its hooks neither where a pass began, nor that it has raised.

    ``backward`` and ``grad`` both go through this function, in torch/autograd/__init__.py.
    """
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def watched(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        call = object()
        try:
            _calls[call] = outputs
            return run(outputs, *args, **kwargs)
        except Exception:
            for callback in _error_callbacks:
                callback()
            raise
        finally:
            _calls.pop(call, None)

    # The compiler skips torch's own frames around it too. What it calls is left as it was.
    optional("_dynamo.eval_frame.skip_code", id)(watched.__code__)
    autograd._engine_run_backward = watched


def on_backward_error(callback: Callable[[], None]) -> None:
    """Calls it before the caller of ``backward()`` sees an error."""
    watch_backward()
    _error_callbacks.add(callback)


def root_nodes() -> list[Any]:
    """Where the running pass began. None are given if it is not watched, or several are running."""
    calls = list(_calls.values())
    outputs = calls[0] if len(calls) == 1 else ()
    nodes = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    return [] if None in nodes else nodes


def is_builtin_node(node: Any) -> bool:
    """Whether it belongs to one of torch's own operators, and not to a custom function."""
    return getattr(torch._C._functions, type(node).__name__, None) is type(node)


def is_lookup(node: Any) -> bool:
    return node.name() == "EmbeddingBackward0"


def saved_by_lookup(node: Any) -> tuple[Tensor, int, bool] | None:
    """An embedding's indices, padding index and ``scale_grad_by_freq``, for a dense gradient.

    None if saved-tensor hooks hold the indices: a checkpoint gives them out only once.
    """
    if node._saved_sparse or getattr(node._raw_saved_indices, "unpack_hook", True) is not None:
        return None
    return node._saved_indices, node._saved_padding_idx, node._saved_scale_grad_by_freq


def node_hooks(register: Callable[..., RemovableHandle]) -> list[Callable[..., Any]]:
    """The hooks that a node's ``register_hook`` or ``register_prehook`` has been given."""
    with register(lambda *grads: None) as handle:
        return [hook for key, hook in (handle.hooks_dict_ref() or {}).items() if key != handle.id]


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def gradient_hook_count(param: Tensor) -> int:
    return len(param._post_accumulate_grad_hooks or ())


def phase(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the profiler's trace. Entering one costs too much to do it for nobody."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"zero1_optim.{name}")
    return contextlib.nullcontext()


def unprofiled(start: Callable[..., Any], *args: Any) -> Any:
    """Starts gloo's work with no range: one that ends after its profile writes to freed memory.

    The constructor of ``Work`` opens that range, in torch/csrc/distributed/c10d/Work.cpp.
    """
    if not torch.autograd.profiler._is_profiler_enabled:
        return start(*args)
    torch.autograd._enable_record_function(False)  # for this thread
    try:
        return start(*args)
    finally:
        torch.autograd._enable_record_function(True)
