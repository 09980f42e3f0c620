"""Every private name of torch that the package uses, so that an upgrade breaks one file only.

The import must not fail on a torch that lacks one. So a name that is needed during the import goes
through `_private`, and one that is needed later is listed in `_NEEDED_LATER`. A look-up with a
default has a test of its own in tests/test_private_names.py.
"""

import contextlib
import ctypes
import functools
import gc
import operator
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

F = TypeVar("F", bound=Callable[..., Any])

_missing: list[str] = []


def check_supported() -> None:
    if _missing:
        raise RuntimeError(
            f"zero1_optim needs {', '.join(_missing)}, which torch {torch.__version__} does not "
            "have; upgrade zero1_optim, or install a torch from 2.6 to 2.14"
        )


def _find(path: str, default: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return default


def _private(path: str) -> Any:
    """A name under ``torch``, or else a function that refuses, as any optimizer then does."""
    if (found := _find(path)) is None:
        _missing.append(f"torch.{path}")
        return lambda *args, **kwargs: check_supported()
    return found


_NEEDED_LATER = """
Tensor._backward_hooks Tensor._base Tensor._cdata Tensor._post_accumulate_grad_hooks Tensor._version
_C.DispatchKeySet _C._DisableTorchDispatch _C._SetExcludeDispatchKeyGuard
_C._autograd._get_current_graph_task_keep_graph _C._current_autograd_node _C._current_graph_task_id
_C._dispatch_keys _C._functions _C._is_alias_of _C._is_fwd_grad_enabled _C._parse_dispatch_key
_C._swap_tensor_impl _disable_dynamo _guards.CompileContext.try_get
autograd.Variable._execution_engine.queue_callback autograd._enable_record_function
autograd._engine_run_backward autograd.profiler._is_profiler_enabled distributed.Backend._plugins
distributed.ProcessGroup._device_types distributed.ProcessGroup._get_backend
distributed.ProcessGroupGloo._Options distributed.Reducer._get_zeros_like_grad_buckets
distributed.Reducer._remove_autograd_hooks distributed.algorithms.join.Join._get_num_nonjoined_procs
distributed.algorithms.join._JoinConfig distributed.distributed_c10d._get_process_group_store
distributed.distributed_c10d._world nn.modules.module._EXTRA_STATE_KEY_SUFFIX
nn.parallel.DistributedDataParallel._build_debug_param_to_name_mapping
nn.parallel.DistributedDataParallel._ddp_init_helper
nn.parallel.DistributedDataParallel._get_ddp_logging_data
nn.parallel.DistributedDataParallel._pre_forward
nn.parallel.DistributedDataParallel._run_ddp_forward nn.parallel.distributed._DDPJoinHook
nn.parallel.distributed._find_tensors optim.Optimizer._patch_step_function
""".split()
for _path in _NEEDED_LATER:
    _private(_path)

# Kernels over lists of tensors.

foreach_mul, foreach_mul_ = _private("_foreach_mul"), _private("_foreach_mul_")
foreach_div_: Any = _private("_foreach_div_")
foreach_copy_: Any = _private("_foreach_copy_")
foreach_norm: Any = _private("_foreach_norm")
foreach_lerp_: Any = _private("_foreach_lerp_")
flatten: Callable[[list[Tensor]], Tensor] = _private("_utils._flatten_dense_tensors")
unflatten: Callable[[Tensor, list[Tensor]], list[Tensor]] = _private(
    "_utils._unflatten_dense_tensors"
)

_aten = torch.ops.aten
FOREACH_NORM = _private("ops.aten._foreach_norm.Scalar")
FOREACH_MUL_ = (
    _private("ops.aten._foreach_mul_.Scalar"),
    _private("ops.aten._foreach_mul_.Tensor"),
)
FOREACH_DIV_ = (
    _private("ops.aten._foreach_div_.Scalar"),
    _private("ops.aten._foreach_div_.Tensor"),
)
FOREACH_CLAMPS_ = (
    _private("ops.aten._foreach_clamp_min_"),
    _private("ops.aten._foreach_clamp_max_"),
)
FOREACH_ZERO_ = _private("ops.aten._foreach_zero_.default")
TO_COPY = _private("ops.aten._to_copy.default")
UNSCALE_ = _private("ops.aten._amp_foreach_non_finite_check_and_unscale_.default")

# Tensor subclasses.

make_wrapper_subclass: Any = _private("Tensor._make_wrapper_subclass")
forbid_data_pointer: Callable[[Tensor], None] = _private("_C._set_throw_on_mutable_data_ptr")
disabled_torch_function: Any = _private("_C._disabled_torch_function_impl")
without_torch_function: Any = _private("_C.DisableTorchFunctionSubclass")


def allow_foreach(cls: type) -> None:
    """Lets ``clip_grad_norm_`` pass all gradients of this class in one call."""
    _find("utils._foreach_utils._foreach_supported_types", []).append(cls)  # else one by one


def before_use_as_data(prepare: Callable[[Tensor], Tensor]) -> Any:
    """Calls ``prepare(y)`` at ``x.data = y``, which copies y's pointer without dispatching.

    ``prepare`` returns the tensor whose type ``x`` must fit. It is called for subclasses with
    ``__torch_dispatch__``, for as long as the result of this function is kept.
    """
    check = _private("ops.aten._has_compatible_shallow_copy_type.default")
    if _missing:
        return None

    @never_compile_callback
    def kernel(target: Tensor, source: Tensor) -> bool:
        return check.decompose(target, prepare(source))

    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library


def lend_memory(wrapper: Tensor, tensor: Tensor) -> None:
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        Tensor.set_(wrapper, tensor)  # type: ignore[call-overload]  # not a subclass's own


# The highest dispatch key that no feature of torch uses. See c10/core/DispatchKey.h.
_GUARD = "TESTING_ONLY_GenericWrapper"
_swapping = threading.local()


@functools.cache
def _guard_key() -> Any:
    return torch._C._parse_dispatch_key(_GUARD)


class _Blank(Tensor):
    __torch_function__ = disabled_torch_function
    __torch_dispatch__: Any = NotImplemented


def guarded_blank(like: Tensor) -> Tensor:
    """A tensor without memory, any operator on which goes through `guard_operators`."""
    keys = torch._C.DispatchKeySet(_guard_key())
    form = {"dtype": like.dtype, "device": like.device, "_extra_dispatch_keys": keys}
    wrapper = make_wrapper_subclass(_Blank, like.shape, like.stride(), **form)
    forbid_data_pointer(wrapper)
    set_data_unguarded(blank := like.new_empty(0).detach(), wrapper)
    return blank


def set_data_unguarded(tensor: Tensor, data: Tensor) -> None:
    """``.data =`` copies the dispatch keys along with the storage."""
    _swapping.now = True
    try:  # inside a __torch_dispatch__ the key is switched off
        with torch._C._SetExcludeDispatchKeyGuard(_guard_key(), False):
            tensor.data = data
    finally:
        _swapping.now = False


def is_guarded(tensor: Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(_guard_key())


def guard_operators(before: Callable[[list[Any]], None]) -> Any:
    """``before`` must rid the arguments of the key. It holds for as long as the result is kept."""

    @never_compile_callback
    def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
        before([args, list(kwargs.values())])
        return operator(*args, **kwargs)

    @never_compile_callback
    def may_assign(target: Tensor, source: Tensor) -> bool:
        return getattr(_swapping, "now", False) or fallback(check, target, source)

    check = _aten._has_compatible_shallow_copy_type.default  # all that ``.data =`` dispatches
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(fallback, _GUARD)
    aten.impl(check, may_assign, _GUARD)
    return everything, aten


def before_new_parameter(callback: Callable[[Any], object]) -> None:
    """``Parameter(p)`` raises unless ``p.detach()`` has p's type, or that is exactly Parameter."""
    new = nn.Parameter.__new__

    @only_inline
    @functools.wraps(new)
    def reporting(cls: Any, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        callback(data)
        return new(cls, data, *args, **kwargs)

    nn.Parameter.__new__ = staticmethod(reporting)  # type: ignore[assignment,method-assign]


def before_cuda_graph_replay(callback: Callable[[], None]) -> None:
    replay = torch.cuda.CUDAGraph.replay

    @functools.wraps(replay)
    def reporting(graph: Any) -> None:
        callback()
        replay(graph)

    torch.cuda.CUDAGraph.replay = reporting  # type: ignore[method-assign,assignment]


def is_about_data_pointer(error: RuntimeError) -> bool:
    return "Cannot access data pointer" in str(error)


# weights_only allows it.
rebuild_on_device = _private("_utils._rebuild_device_tensor_from_cpu_tensor")


def swap(one: Tensor, other: Tensor) -> None:
    """As ``torch.utils.swap_tensors``, which refuses a tensor with views or weak references."""
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)


def aliased_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an operator writes, or returns a view of."""
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    return [given.get(argument.name) for argument in declared if argument.alias_info is not None]


def is_dtensor_class(cls: type) -> bool:
    """By name, as DTensor is slow to import."""
    return cls is not nn.Parameter and any(base.__name__ == "DTensor" for base in cls.__mro__)


def is_dtensor(tensor: Any) -> bool:
    return is_dtensor_class(type(tensor))


def local_tensor(dtensor: Any) -> Tensor:
    """Unlike ``to_local()``, this gives the very object."""
    local = dtensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local


def dtensor_like(dtensor: Any, local: Tensor) -> Tensor:
    """Unlike ``from_local()``, this keeps the object, and leaves it on its device."""
    spec = dtensor._spec
    if local.dtype != dtensor.dtype:
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype))
    return type(dtensor)(local, spec, requires_grad=False)


def is_fsdp_module(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def is_sharded_by_fsdp(param: Tensor, modules: Iterable[nn.Module]) -> bool:
    """``modules`` are those of ``fully_shard``. The older FSDP marks its parameters."""
    if getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False):
        return True
    return is_dtensor(param) and any(
        param is held for module in modules for held in module.parameters()
    )


# These are called for every parameter at every step, and so are not written in Python.
version = operator.attrgetter("_version")  # grows with every in-place write that autograd can see
use_count: Callable[[Tensor], int] = _private("Tensor._use_count")
# Changes when ``swap_tensors`` puts another tensor, without our hooks, behind the object.
identity = operator.attrgetter("_cdata")
stream_of = _private("_C._accelerator_getStream")  # the current one, by the device's index
will_run = _private("_C._will_engine_execute_node")


def share_memory(a: Any, b: Any) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _refcount_at(address: int) -> int:
    """It follows the pointer to the virtual table. See c10/util/intrusive_ptr.h."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


# The CPU builds of torch 2.6 lack that function.
_storage_references: Callable[[int], int] = (
    _find("_C._storage_Use_Count", _refcount_at)
    if torch.__version__ < "2.8"
    else _private("_C._storage_Use_Count")
)


def storage_users(tensor: Tensor) -> int:
    """How many tensors have this one's storage."""
    storage = tensor.untyped_storage()
    return _storage_references(storage._cdata) - 1  # the Python object is one


def has_other_holders(tensor: Tensor) -> bool:
    """Whether another tensor, an array or a storage object leads to its memory."""

    def references(tensor: Tensor) -> int:
        return sys.getrefcount(tensor.untyped_storage())

    alone = references(torch.empty(0, device="cpu"))
    return storage_users(tensor) > 1 or references(tensor) > alone


def has_memory_alone(tensor: Tensor) -> bool:
    """Whether a write to one element can be seen through this element of this tensor only."""
    if type(tensor) is not Tensor or not tensor.is_contiguous():
        return False
    # Memory that was borrowed, as from NumPy, cannot be resized.
    return tensor.untyped_storage().resizable() and storage_users(tensor) == 1


def is_shared(tensors: list[Tensor]) -> bool:
    """Whether the program can reach the one storage of some tensors by any other tensor."""

    def holders(view: Tensor) -> int:
        return sys.getrefcount(view._base)

    views = [tensor for tensor in tensors if tensor._base is not None]
    known = {identity(tensor) for tensor in tensors}
    hidden = [view for view in views if identity(view._base) not in known]
    known.update(identity(view._base) for view in hidden)
    unheld = holders(torch.empty(1, device="cpu").view(1))
    return storage_users(tensors[0]) > len(known) or any(holders(v) > unheld for v in hidden)


# Autograd.


def queue_callback(callback: Callable[[], None]) -> None:
    """Runs ``callback`` when the backward now running ends without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    return torch._C._current_autograd_node()  # type: ignore[attr-defined]


def keeps_graph() -> bool:
    """The running backward pass's ``retain_graph``."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_autograd_function() -> bool:
    """Whether the ``forward`` of a torch.autograd.Function is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def running_task() -> int:
    return torch._C._current_graph_task_id()


RUN_BACKWARD = _private("autograd.graph._engine_run_backward.__code__")


def on_backward_error(callback: Callable[[], None]) -> None:
    """Calls it before the caller of ``backward()`` sees an error. Autograd has no hook for that."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def reporting(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except Exception:
            callback()
            raise

    # The compiler skips torch's own frames around it too. What it calls is left as it was.
    _find("_dynamo.eval_frame.skip_code", id)(reporting.__code__)
    autograd._engine_run_backward = reporting


def thread_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Python 3.11 can deadlock if it collects garbage meanwhile."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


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
    """Starts gloo's work with no range: one that ends after its profile writes to freed memory."""
    if not torch.autograd.profiler._is_profiler_enabled:
        return start(*args)
    torch.autograd._enable_record_function(False)  # for this thread
    try:
        return start(*args)
    finally:
        torch.autograd._enable_record_function(True)


# Optimizers and modules.


def bare_step(optimizer: Optimizer) -> Callable[..., Any]:
    return bare_step_of(type(optimizer))


def bare_step_of(holder: Any) -> Callable[..., Any]:
    """The ``step`` of a class or a ``super()``, without the wrapper that fires the step hooks."""
    step: Any = getattr(holder.step, "__func__", holder.step)
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def with_step_hooks(step: F) -> F:
    """What ``Optimizer.__init__`` does to the class, for an object on which that does not run."""
    hooked: Any = Optimizer.profile_hook_step(step)
    hooked.hooked = True
    return hooked


def optimizer_hooks(optimizer: Optimizer, event: str) -> list[Callable[..., Any]]:
    """The hooks for ``[load_]state_dict_pre`` or ``[load_]state_dict_post``."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


@contextlib.contextmanager
def optimizer_hooks_filtered(
    optimizer: Optimizer, events: Iterable[str], keep: Callable[[Any], bool]
) -> Iterator[None]:
    tables = {name: vars(optimizer)[name] for name in (f"_optimizer_{e}_hooks" for e in events)}
    for name, table in tables.items():
        vars(optimizer)[name] = OrderedDict(item for item in table.items() if keep(item[1]))
    try:
        yield
    finally:
        vars(optimizer).update(tables)


def clear_optimizer_hooks(optimizer: Optimizer) -> None:
    for name in vars(optimizer):
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            vars(optimizer)[name] = OrderedDict()


def on_new_optimizer(callback: Callable[[Optimizer], None]) -> None:
    """Calls it when any optimizer is being built, and when one is unpickled or loads state."""
    original = Optimizer._patch_step_function

    def patch_step_function(self: Optimizer) -> None:
        original(self)
        callback(self)

    Optimizer._patch_step_function = patch_step_function  # type: ignore[method-assign]


UNSCALES_ITSELF = "_step_supports_amp_scaling"  # GradScaler leaves unscaling to such an optimizer


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def module_metadata(state_dict: Any) -> dict[str, Any]:
    """What a model's state dict says of each module, such as its version, by the module's path."""
    return getattr(state_dict, "_metadata", None) or {}


def with_module_metadata(values: dict[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    state_dict: Any = OrderedDict(values)
    state_dict._metadata = OrderedDict(metadata)
    return state_dict


def child_modules(module: nn.Module) -> Iterable[nn.Module | None]:
    return vars(module).get("_modules", {}).values()  # the module may be half built


def is_extra_state(key: str) -> bool:
    """Whether a state dict's key is for what a module's ``get_extra_state`` returned."""
    return key.rpartition(".")[2] == nn.modules.module._EXTRA_STATE_KEY_SUFFIX


# The compiler. Within a compiled function it takes up every Python call, autograd's hooks included.


def never_compile(function: F) -> F:
    """Unlike torch.compiler.disable, this does not import the compiler until it is called."""
    return function if _missing else cast(F, torch._disable_dynamo(function))


_frames: Any = _find("_C._dynamo.eval_frame")
_CAN_SKIP_FRAMES = all(  # torch 2.6 cannot
    hasattr(_frames, name)
    for name in ("_FrameExecStrategy", "_FrameAction", "set_code_exec_strategy")
)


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


# Process groups.


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def _options(backend: Any) -> Any:
    try:
        return backend.options
    except (AttributeError, RuntimeError):  # it has none; torch 2.14 raises the latter
        return None


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    for device in group._device_types:
        options = _options(group._get_backend(device))
        if options is not None:
            return options._timeout
    return dist.default_pg_timeout


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    if device.type not in [known.type for known in group._device_types]:
        return None
    name = group._get_backend(device).name().lower()
    return "nccl" if name.startswith("nccl") else name  # torch has several implementations


def operations_started(reference: "weakref.ref[dist.ProcessGroup]") -> dict[str, int]:
    """What this rank has started on each backend of a group. gloo counts sends and receives too."""
    group, counts = reference(), {}
    for device in group._device_types if group is not None else ():
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            backend: Any = group._get_backend(device)  # type: ignore[union-attr]
            counts[backend.name().lower()] = backend._get_sequence_number_for_group()
    return counts


# It takes the members' ranks in the group, and last a name for logs.
BackendMaker = Callable[[dist.Store, Sequence[int], timedelta, str], Any]


def backend_maker(group: dist.ProcessGroup, device: torch.device) -> BackendMaker | None:
    """Makes backends like the one that a group has for a device. None if we do not know how."""
    name = backend_name(group, device)
    if name == "nccl":
        return functools.partial(_private_nccl, group, device)
    plugin = dist.Backend._plugins.get(str(name).upper())
    if plugin is None or plugin.extended_api:
        return None
    return lambda store, members, timeout, _: plugin.creator_fn(
        store, members.index(group.rank()), len(members), timeout
    )


def backend_settings(group: dist.ProcessGroup, device: torch.device) -> dict[str, Any]:
    """The ``pg_options`` that a NCCL group was given, without what belongs to that group alone."""
    backend = group._get_backend(device)
    return nccl_settings(_options(getattr(backend, "wrapped_pg", backend)))


def nccl_settings(options: Any) -> dict[str, Any]:
    if not hasattr(options, "is_high_priority_stream"):
        return {}
    config = getattr(options, "config", None)
    values = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    settings = {n: v for n, v in values.items() if isinstance(v, int | str) and n != "comm_name"}
    return settings | {"is_high_priority_stream": options.is_high_priority_stream}


def nccl_options(settings: dict[str, Any]) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    for name, value in settings.items():
        setattr(options if name == "is_high_priority_stream" else options.config, name, value)
    return options


@contextlib.contextmanager
def nccl_keeping_tensors() -> Iterator[None]:
    """A backend that is made inside holds a collective's tensors until ``wait()``.

    That is the default from torch 2.8 on. Before, ProcessGroupNCCL calls ``record_stream`` unless
    its constructor finds this variable, so a host that runs ahead keeps all gradients allocated.
    """
    name = "TORCH_NCCL_AVOID_RECORD_STREAMS"
    needed = torch.__version__ < "2.8" and name not in os.environ
    if needed:
        os.environ[name] = "1"
    try:
        yield
    finally:
        if needed:
            del os.environ[name]


def _private_nccl(
    group: dist.ProcessGroup,
    device: torch.device,
    store: dist.Store,
    members: Sequence[int],
    timeout: timedelta,
    name: str,
) -> Any:
    cls: Any = dist.ProcessGroupNCCL
    options = nccl_options(backend_settings(group, device))
    options.global_ranks_in_group = [dist.get_global_rank(group, member) for member in members]
    options._timeout, options.group_name = timeout, f"{options.global_ranks_in_group}/{name}"
    bound = {"device_id": device} if "device_id" in cls.__init__.__doc__ else {}
    with torch.cuda.device(device), nccl_keeping_tensors():
        backend = cls(store, members.index(group.rank()), len(members), options, **bound)
        backend.eager_connect_single_device(device)
    return backend


def shut_down(backend: Any) -> None:
    method = getattr(backend, "shutdown", None) or getattr(backend, "_shutdown", None)
    if method is not None:
        method()


def abort(backend: Any) -> None:
    """Ends its collectives, if it can. The binding lets other threads run meanwhile."""
    with contextlib.suppress(AttributeError, RuntimeError):
        getattr(backend, "wrapped_pg", backend).abort()


def backends_on(kinds: set[str]) -> list[Any]:
    """What the process's groups use for some kinds of device."""
    groups = list(dist.distributed_c10d._world.pg_map)
    return [g._get_backend(d) for g in groups for d in g._device_types if d.type in kinds]


def single_tensor_collectives(backend: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A backend's reduce-scatter and all-gather, under the names that this torch gives them."""
    return (
        getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base,
        getattr(backend, "all_gather_single", None) or backend._allgather_base,
    )


def has_accelerator_backend(group: dist.ProcessGroup) -> bool:
    return any(backend_name(group, device) != "gloo" for device in group._device_types)


def has_gloo(group: dist.ProcessGroup) -> bool:
    return any(backend_name(group, device) == "gloo" for device in group._device_types)


def gloo_at(address: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    cls: Any = dist.ProcessGroupGloo
    options = cls._Options()
    options._devices, options._timeout = [cls.create_device(hostname=address)], timeout
    return cls(store, rank, size, options)


def gloo_pair(like: Any, store: dist.Store, rank: int, timeout: timedelta) -> Any:
    """Two ranks that only send and receive, through the listener and the thread of ``like``."""
    cls: Any = dist.ProcessGroupGloo
    options = cls._Options()
    options._devices, options._timeout, options._threads = like.options._devices, timeout, 0
    return cls(store, rank, 2, options)


def gloo_interface_count(backend: Any) -> int:
    return len(backend.options._devices)


# DistributedDataParallel and Join.


def on_ddp_reducer_made(callback: Callable[[nn.Module], None]) -> None:
    """Reports each wrapper that is built, copied or unpickled. torch has no hook for all three."""
    cls: Any = nn.parallel.DistributedDataParallel
    make = cls._ddp_init_helper

    @functools.wraps(make)
    def reporting(ddp: nn.Module, *args: Any, **kwargs: Any) -> None:
        make(ddp, *args, **kwargs)
        callback(ddp)

    cls._ddp_init_helper = reporting


def on_ddp_forward(callback: Callable[[nn.Module], None]) -> None:
    """Unlike a hook, this hears ``ddp.forward()`` too, and is not copied or pickled along."""
    cls: Any = nn.parallel.DistributedDataParallel
    prepare = cls._pre_forward

    @functools.wraps(prepare)
    @only_inline
    def reporting(ddp: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        callback(ddp)
        return prepare(ddp, *args, **kwargs)

    cls._pre_forward = reporting


def around_ddp_module(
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


def tensors_in(output: Any) -> list[Tensor]:
    return list(nn.parallel.distributed._find_tensors(output))


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """The parameters that DDP reduces: those that were trainable when it was built."""
    ignored = set(map(id, ddp_ignored_parameters(ddp)))
    params = [p for p in ddp.module.parameters() if p.requires_grad and id(p) not in ignored]
    if len(params) == ddp._get_ddp_logging_data().get("num_parameter_tensors", len(params)):
        return params + list(ddp._delay_all_reduce_params)
    # Exact, but allocates a copy of the buckets.
    return [p for bucket in ddp.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]


def ddp_ignored_parameters(ddp: Any) -> list[Tensor]:
    names = set(vars(ddp.module).get("_ddp_params_and_buffers_to_ignore", ()))
    return [p for name, p in ddp.module.named_parameters() if name in names] if names else []


def ddp_averages_in_python(ddp: Any) -> bool:
    """As it does for compiled autograd, with no word to its reducer."""
    return getattr(ddp, "_use_python_reducer", False)


def ddp_reduces_in_its_own_way(ddp: Any) -> bool:
    """Whether taking DDP's reduction over would change the result."""
    return bool(
        ddp.static_graph
        or ddp._comm_hooks
        or ddp._get_ddp_logging_data().get("comm_hook")  # the only trace of a built-in hook
        or ddp._delay_all_reduce_params
        or ddp_averages_in_python(ddp)
    )


def ddp_trains_locally(ddp: Any) -> bool:
    return any(type(state).__name__ == "PostLocalSGDState" for _, state in ddp._comm_hooks)


def ddp_pickle_without_hooks_of(package: str) -> None:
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


def ddp_rebuilds_after(ddp: Any) -> int | None:
    """After how many backward passes of its own DDP's next forward pass rebuilds its buckets."""
    if ddp._has_rebuilt_buckets or ddp_averages_in_python(ddp):
        return None
    return 2 if ddp.static_graph else None if ddp.find_unused_parameters else 1


def ddp_remove_hooks(reducer: Any) -> None:
    reducer._remove_autograd_hooks()


def ddp_make_reducer(ddp: Any) -> None:
    """Over the parameters that are trainable now, as when DDP is unpickled. It sends nothing."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    params, sparse = build()
    ddp._ddp_init_helper(params, sparse, ddp._build_debug_param_to_name_mapping(params), False)
    ddp._has_rebuilt_buckets = False


# What a forward pass asks of the reducer and the logger before it runs the module.
DDP_BEFORE_FORWARD = ("set_runtime_stats_and_log", "prepare_for_forward", "_rebuild_buckets")
# What ``register_comm_hook`` asks of the logger, before it passes the reducer to C++.
DDP_BEFORE_NEW_HOOK = "_set_comm_hook_name"


def join_config(joinable: Any) -> Any:
    """Has ``enable`` and ``is_first_joinable``."""
    return joinable._join_config


def join_members(join: Any) -> list[tuple[Any, Any]]:
    """Each joinable with its hook, or none if that Join is switched off."""
    return list(zip(join._joinables, join._join_hooks)) if join._enable else []


def around_join(
    inside: Callable[[Any], contextlib.AbstractContextManager[None]],
    before_count: Callable[[Any], None],
    before_wrapper: Callable[[Any], None],
) -> None:
    """Join tells a hook neither of its other joinables, nor when it launches a collective.

    The last two are called on a rank that has run out: before the all-reduce that counts the other
    ranks, and before a DDP wrapper's stand-ins for their collectives.
    """
    cls: Any = Join
    hook: Any = nn.parallel.distributed._DDPJoinHook
    enter, leave, count, shadow = (
        cls.__enter__,
        cls.__exit__,
        cls._get_num_nonjoined_procs,
        hook.main_hook,
    )
    entered: dict[Any, contextlib.ExitStack] = {}

    def entering(join: Any) -> Any:
        entered.setdefault(join, contextlib.ExitStack()).enter_context(inside(join))
        return enter(join)

    def leaving(join: Any, *error: Any) -> Any:
        with entered.pop(join, contextlib.ExitStack()):
            return leave(join, *error)

    def counting(join: Any) -> Any:
        before_count(join)
        return count(join)

    def shadowing(self: Any) -> None:
        before_wrapper(self.ddp)
        shadow(self)

    cls.__enter__, cls.__exit__, cls._get_num_nonjoined_procs = entering, leaving, counting
    hook.main_hook = shadowing


def make_joinable(joinable: Any) -> None:
    """What ``Joinable.__init__`` does."""
    joinable._join_config = dist.algorithms.join._JoinConfig.construct_disabled_join_config()
