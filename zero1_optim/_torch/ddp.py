"""DistributedDataParallel's reducer and its forward pass: torch/nn/parallel/distributed.py."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .compiler import only_inline, skip_only_this
from .names import require

require("""
distributed.Reducer._get_zeros_like_grad_buckets distributed.Reducer._remove_autograd_hooks
nn.parallel.DistributedDataParallel._build_debug_param_to_name_mapping
nn.parallel.DistributedDataParallel._ddp_init_helper
nn.parallel.DistributedDataParallel._get_ddp_logging_data
nn.parallel.DistributedDataParallel._pre_forward
nn.parallel.DistributedDataParallel._run_ddp_forward
""")

# What a forward pass asks of the reducer and the logger before it runs the module.
BEFORE_FORWARD = ("set_runtime_stats_and_log", "prepare_for_forward", "_rebuild_buckets")
# What ``register_comm_hook`` asks of the logger, before it passes the reducer to C++.
BEFORE_NEW_HOOK = "_set_comm_hook_name"


def on_reducer_made(callback: Callable[[nn.Module], None]) -> None:
    """Reports each wrapper that is built, copied or unpickled. torch has no hook for all three."""
    cls: Any = nn.parallel.DistributedDataParallel
    make = cls._ddp_init_helper

    @functools.wraps(make)
    def reporting(ddp: nn.Module, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        callback(ddp)

    cls._ddp_init_helper = reporting


def on_forward(callback: Callable[[nn.Module], None]) -> None:
    """Unlike a hook, this hears ``ddp.forward()`` too, and is not copied or pickled along."""
    cls: Any = nn.parallel.DistributedDataParallel
    prepare = cls._pre_forward

    @functools.wraps(prepare)
    @only_inline
    def reporting(ddp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        callback(ddp)
        return prepare(ddp, *args, **kwargs)

    cls._pre_forward = reporting


def around_module(
    after: Callable[[nn.Module, Any], None], on_error: Callable[[RuntimeError], None]
) -> None:
    """``after`` gets the wrapped module and its output."""
    cls: Any = nn.parallel.DistributedDataParallel
    run = cls._run_ddp_forward

    def reporting(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            output = run(ddp, *args, **kwargs)
        except RuntimeError as error:
            on_error(error)
            raise
        after(ddp.module, output)
        return output

    cls._run_ddp_forward = skip_only_this(reporting)


def parameters(ddp: Any) -> list[Tensor]:
    """The parameters that DDP reduces: those that were trainable when it was built."""
    ignored = set(map(id, ignored_parameters(ddp)))
    params = [p for p in ddp.module.parameters() if p.requires_grad and id(p) not in ignored]
    if len(params) == ddp._get_ddp_logging_data().get("num_parameter_tensors", len(params)):
        return params + list(ddp._delay_all_reduce_params)
    # Exact, but allocates a copy of the buckets.
    return [p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]


def ignored_parameters(ddp: Any) -> list[Tensor]:
    names = set(vars(ddp.module).get("_ddp_params_and_buffers_to_ignore", ()))
    return [p for name, p in ddp.module.named_parameters() if name in names] if names else []


def averages_in_python(ddp: Any) -> bool:
    """As it does for compiled autograd, with no word to its reducer."""
    return getattr(ddp, "_use_python_reducer", False)


def reduces_in_its_own_way(ddp: Any) -> bool:
    """Whether taking DDP's reduction over would change the result."""
    return bool(
        ddp.static_graph
        or ddp._comm_hooks
        or ddp._get_ddp_logging_data().get("comm_hook")  # the only trace of a built-in hook
        or ddp._delay_all_reduce_params
        or averages_in_python(ddp)
    )


def trains_locally(ddp: Any) -> bool:
    return any(type(state).__name__ == "PostLocalSGDState" for _, state in ddp._comm_hooks)


def pickle_without_hooks_of(package: str) -> None:
    """Makes pickles of DDP wrappers leave out the forward hooks that a package has defined."""
    cls: Any = nn.parallel.DistributedDataParallel
    original = cls.__getstate__

    def getstate(ddp: Any) -> dict[str, Any]:
        state = original(ddp)
        hooks = state["_forward_pre_hooks"] | state["_forward_hooks"]
        ours = {
            k for k, h in hooks.items() if str(getattr(h, "__module__", "")).startswith(package)
        }
        for name in ("_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called"):
            state[name] = type(state[name])((k, v) for k, v in state[name].items() if k not in ours)
        return state

    cls.__getstate__ = getstate


def rebuilds_after(ddp: Any) -> int | None:
    """After how many backward passes of its own DDP's next forward pass rebuilds its buckets."""
    if ddp._has_rebuilt_buckets or averages_in_python(ddp):
        return None
    return 2 if ddp.static_graph else None if ddp.find_unused_parameters else 1


def remove_hooks(reducer: Any) -> None:
    reducer._remove_autograd_hooks()


def make_reducer(ddp: Any) -> None:
    """Over the parameters that are trainable now, as when DDP is unpickled. It sends nothing."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    params, sparse = build()
    ddp._ddp_init_helper(params, sparse, ddp._build_debug_param_to_name_mapping(params), False)
    ddp._has_rebuilt_buckets = False
