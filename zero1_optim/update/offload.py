"""``offload_state=True``: the state stays in host memory, and the update runs there.

A step copies the rank's own gradients and weights down through pinned buffers, and the new weights
up. The weights come down every time, so whatever the loop has written to them is seen. While the
host updates one wave, the device copies the next.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..comm.gather import Gather
from ..gradients.source import Source
from ..layout.options import Options
from ..layout.parameters import Groups, Parameters
from ..layout.plan import Bucket
from . import packages
from .elementwise import Elementwise
from .inner import InnerClass
from .slots import Slot, own_ranges
from .updater import Updater, gradients_of
from .whole_shard import WholeShard


def is_offloaded(options: Options, params: Parameters) -> bool:
    return any(options.update_device(device) != device for device in set(params.devices))


def check_class(inner_class: InnerClass, groups: Groups) -> None:
    reasons = {
        "capturable=True keeps state on the device": any(g.get("capturable") for g in groups),
        "its kernels are made for the device": packages.is_blockwise(inner_class.cls),
        "its step needs sums over the whole model": inner_class.sums_over_model(groups),
    }
    reason = next((reason for reason, holds in reasons.items() if holds), None)
    if reason := reason or inner_class.failure_on_host(groups):
        raise ValueError(
            f"{inner_class.name} cannot run with offload_state=True, which updates on the CPU: "
            f"{reason}. Leave offload_state out, or use another optimizer"
        )


class _Staging(Updater):
    """Puts host copies in the place of the slots' weights and gradients."""

    def __init__(self, *args: Any) -> None:
        self._host_weights: dict[Slot, Tensor] = {}
        self._host_grads: dict[Slot, Tensor] = {}
        super().__init__(*args)

    def _bring_state_home(self) -> None:
        """Loops and frameworks move ``optimizer.state`` to the device after loading it."""
        for entry in self._state.values():
            for key, value in entry.items() if type(entry) is dict else ():
                if type(value) is Tensor and not value.is_cpu:
                    entry[key] = value.cpu()

    def _fetch_gradients(self, slots: list[Slot], source: Source) -> None:
        grads = gradients_of(slots, source, copies=False)
        self._host_grads.update(zip(slots, map(_down, grads)))

    def _fetch_weights(self, slots: list[Slot], gather: Gather) -> list[Any]:
        """Returns the events after which all copies so far have arrived."""
        self._host_weights.update(zip(slots, map(_down, own_ranges(slots, gather))))
        devices = {slot.outer.device for slot in slots if not slot.outer.is_cpu}
        return [torch.get_device_module(d).current_stream(d).record_event() for d in devices]

    def _weights(self, slots: list[Slot], gather: Gather) -> list[Tensor]:
        return [self._host_weights[slot] for slot in slots]

    def _run(
        self,
        slots: list[Slot],
        idle: list[Slot],
        grads: Sequence[Tensor | None],
        gather: Gather,
        action: Callable[[], Any],
    ) -> Any:
        result = super()._run(slots, idle, grads, gather, action)
        for slot, weights in zip(slots, own_ranges(slots, gather)):
            if not slot.outer.is_cpu:
                weights.copy_(self._host_weights[slot], non_blocking=True)
            del self._host_weights[slot]
        return result


class OffloadedElementwise(_Staging, Elementwise):
    def begin(self, source: Source, gather: Gather) -> None:
        super().begin(source, gather)
        self._bring_state_home()
        self._host_weights.clear()  # of a step that raised
        # The fused kernel is several times faster on a CPU than torch's default there.
        fusable = self.inner_class.base in (torch.optim.Adam, torch.optim.AdamW) and all(
            dtype.is_floating_point for dtype in set(self._params.dtypes)
        )
        for group in self._groups:
            group.update(_on_host(group))
            if fusable and group.get("fused") is None and group.get("foreach") is None:
                group["fused"] = True

    def update_all(
        self, waves: Iterable[list[Bucket]], source: Source, gather: Gather
    ) -> Iterator[list[Bucket]]:
        staged = ((wave, self._fetch(wave, source, gather)) for wave in waves)
        for (wave, events), _ in itertools.pairwise(itertools.chain(staged, [([], [])])):
            for event in events:
                event.synchronize()
            self.update(wave, source, gather)
            yield wave

    def _fetch(self, wave: list[Bucket], source: Source, gather: Gather) -> list[Any]:
        slots = [
            slot
            for slot in dict.fromkeys(s for b in wave for s in self._by_bucket.get(b.number, ()))
            if source.stepping[slot.piece.param]
            and not (slot.outer.is_cpu or slot.updated == self._turn or slot in self._host_weights)
        ]
        self._fetch_gradients(slots, source)
        return self._fetch_weights(slots, gather)

    def _gradients(self, slots: list[Slot], source: Source, copies: bool) -> list[Tensor]:
        self._fetch_gradients([slot for slot in slots if slot.outer.is_cpu], source)
        return [self._host_grads.pop(slot) for slot in slots]

    def _weights(self, slots: list[Slot], gather: Gather) -> list[Tensor]:
        self._fetch_weights([slot for slot in slots if slot.outer.is_cpu], gather)
        return super()._weights(slots, gather)


class OffloadedWholeShard(_Staging, WholeShard):
    """The class is called once, so the whole shard comes down as one wave."""

    def _lend_groups(self) -> list[dict[str, Any]]:
        self._bring_state_home()
        return super()._lend_groups()

    def _gradients(self, slots: list[Slot], source: Source, copies: bool) -> list[Tensor]:
        for slot in slots:  # one at a time, as scaling makes a copy on the device
            self._fetch_gradients([slot], source)
        grads = [self._host_grads.pop(slot) for slot in slots]
        return [grad.clone() if slot.outer.is_cpu else grad for slot, grad in zip(slots, grads)]

    def _weights(self, slots: list[Slot], gather: Gather) -> list[Tensor]:
        for event in self._fetch_weights(slots, gather):
            event.synchronize()
        return super()._weights(slots, gather)


def _down(tensor: Tensor) -> Tensor:
    if tensor.is_cpu or tensor.is_sparse:
        return tensor.cpu()
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return host.copy_(tensor, non_blocking=True)


def _on_host(group: dict[str, Any]) -> dict[str, Any]:
    """A learning rate may be a tensor on the device."""
    return {key: value.cpu() for key, value in group.items() if isinstance(value, Tensor)}
