"""Which updater an optimizer needs."""

from ..comm.channel import Channel
from ..layout.options import Options
from ..layout.parameters import Parameters
from .elementwise import Elementwise
from .inner.inner_class import InnerClass
from .offload import OffloadedElementwise, OffloadedWholeShard, is_offloaded
from .updater import Updater
from .whole_shard import WholeShard


def choose_updater(
    params: Parameters, inner_class: InnerClass, options: Options, channel: Channel
) -> type[Updater] | None:
    """None where the user's class can run as it is."""
    if params.distributed and not inner_class.elementwise:
        raise ValueError(
            f"{inner_class.name} may need whole tensors, and a rank has only a slice of a "
            "DTensor; give DTensor parameters to one of torch's elementwise optimizers, such "
            "as AdamW or SGD, or use the plain optimizer"
        )
    if is_offloaded(options, params):
        return OffloadedElementwise if inner_class.elementwise else OffloadedWholeShard
    mastered = any(options.update_dtype(dtype) != dtype for dtype in params.dtypes)
    if channel.size == 1 and not mastered and not params.distributed:
        return None
    return Elementwise if inner_class.elementwise else WholeShard
