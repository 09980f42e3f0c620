"""Keeping torch.compile out of our code.

Within a compiled function it takes up every Python call, autograd's hooks included, as it replaces
the interpreter's frame evaluation (torch/csrc/dynamo/eval_frame.c).
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .names import missing, optional, require

require("""
_disable_dynamo _guards.CompileContext.try_get
""")

F = TypeVar("F", bound=Callable[..., Any])
_frames: Any = optional("_C._dynamo.eval_frame")
_CAN_SKIP_FRAMES = all(  # torch 2.6 cannot
    hasattr(_frames, name)
    for name in ("_FrameExecStrategy", "_FrameAction", "set_code_exec_strategy")
)


def never_compile(function: F) -> F:
    """Unlike torch.compiler.disable, this does not import the compiler until it is called."""
    return function if missing else cast(F, torch._disable_dynamo(function))


def only_inline(function: F) -> F:
    """Traced code may inline the function, but other calls of it and from it are left alone."""
    if _CAN_SKIP_FRAMES:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def never_compile_callback(function: F) -> F:
    """For what torch calls from C++. Where it can, it spares each call `never_compile`'s cost."""
    return only_inline(function) if _CAN_SKIP_FRAMES else never_compile(function)


def skip_only_this(function: F) -> F:
    """Its frame is not compiled, but those of the functions that it calls may be."""
    return cast(F, torch._dynamo.disable(function, recursive=False))


def before_compilation(callback: Callable[[], None]) -> None:
    torch._dynamo.callback.on_compile_start(lambda *reason: callback())


def compiled_attribute(module: nn.Module) -> str | None:
    """After ``module.compile()``, ``torch.compile(module)`` or a compilation of its forward."""
    if vars(module).get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    forward = vars(module).get("forward")
    compiled = is_compiled(module) or hasattr(forward, "_torchdynamo_orig_callable")
    return "forward" if compiled and forward is not None else None


def compiler_is_at_work() -> bool:
    """Whether this thread is compiling, which is not so when it runs what was compiled."""
    return torch._guards.CompileContext.try_get() is not None


def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")  # slow to import
    return module is not None and module.in_compiled_autograd_region


def compiled_autograd_is_on() -> bool:
    config = sys.modules.get("torch._dynamo.config")
    return config is not None and config.compiled_autograd


def is_compiled(module: nn.Module) -> bool:
    """Whether this is the wrapper that ``torch.compile`` returns."""
    return "_orig_mod" in module._modules
