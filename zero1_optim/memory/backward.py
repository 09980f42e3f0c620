"""How many bytes of whole gradients a backward pass holds at its worst moment.

That depends on the order of the tensors as much as on their sizes: a large gradient that comes
early is still leaving when the next is made, and a tied embedding's lives through the whole pass.
So `peak_in_flight` walks the plan's buckets under the rule by which an accelerator sends them. It
takes the model to use its parameters in the order in which they are listed, and costs one pass over
the buckets.
"""

from collections import defaultdict, deque

from ..layout.options import Options, enabled
from ..layout.parameters import Parameters
from ..layout.plan import Bucket, Plan

# Autograd keeps the gradient of a weight's first use, makes that of the second, and may add them
# into a third tensor: InputBuffer::add, in torch/csrc/autograd/input_buffer.cpp.
_TIED_COPIES = 3


def find_tied(params: Parameters, tied: bool | None) -> int | None:
    """The number of the tied embedding, which is taken to be the largest trainable matrix.

    Parameters do not show their uses. Unless told, it counts as tied if it comes first in its
    group, and no other matrix has its size, as an output layer of its own would.
    """
    matrices = {
        number: param.numel()
        for number, param in enumerate(params.tensors)
        if param.requires_grad and param.dim() == 2
    }
    if tied is False or not matrices:
        return None
    largest = max(matrices, key=matrices.__getitem__)
    first = params.groups[params.group_of[largest]]["params"][0] is params.tensors[largest]
    alone = [*matrices.values()].count(matrices[largest]) == 1
    return largest if tied or (first and alone) else None


def peak_beside_whole(params: Parameters, tied: int | None) -> int:
    """What autograd makes before it is added to gradients that stay whole, as DDP's do."""
    largest = max((param.nbytes for param in params.tensors if param.requires_grad), default=0)
    return max(largest, 0 if tied is None else _TIED_COPIES * params.tensors[tied].nbytes)


def peak_in_flight(
    params: Parameters, plan: Plan, options: Options, bucket_bytes: int, tied: int | None
) -> int:
    """Gradients that wait for their bucket or are under way, and the buffers they travel in."""

    def nbytes(bucket: Bucket) -> int:
        return bucket.numel * params.dtypes[bucket.spans[0].param].itemsize

    def lane(bucket: Bucket) -> object:
        return bucket.owner, params.dtypes[bucket.spans[0].param]

    buckets = [plan.buckets[number] for number in plan.order]
    buckets = [bucket for bucket in buckets if params.tensors[bucket.spans[0].param].requires_grad]
    buckets.sort(key=lambda bucket: any(span.param == tied for span in bucket.spans))
    packs: dict[object, deque[int]] = defaultdict(deque)  # in each lane, the first is filling
    for bucket in buckets:
        if len(bucket.spans) > 1:
            packs[lane(bucket)].append(nbytes(bucket))

    live = 0 if tied is None else params.tensors[tied].nbytes
    peak = largest_sliced = 0
    flight: deque[tuple[int, int]] = deque()  # the gradient's bytes, and all that a landing frees
    for bucket in buckets:
        span, packed = bucket.spans[0], len(bucket.spans) > 1
        param = params.tensors[span.param]
        if packed:
            live += packs[lane(bucket)].popleft()
        elif span.start == 0 and span.param != tied:
            live += param.nbytes
        filling = sum(sizes[0] for sizes in packs.values() if sizes)
        adding = span.start == 0 and span.param == tied and not enabled("tied_embeddings")
        peak = max(peak, live + filling + adding * (_TIED_COPIES - 1) * param.nbytes)

        # Two buckets may be under way, and one gradient that travels in slices.
        kept = nbytes(bucket) if packed else param.nbytes * (span.stop == param.numel())
        if len(plan.spans[span.param]) > 1:
            largest_sliced = max(largest_sliced, param.nbytes)
        room = 2 * bucket_bytes + largest_sliced - max(kept, bucket_bytes)
        while flight and sum(gradient for gradient, _ in flight) > room:
            live -= flight.popleft()[1]

        travel = options.travel_dtype(param.dtype)
        copy = bucket.numel * travel.itemsize * (packed or travel != param.dtype)
        total = (bucket.shard_numel if bucket.owner is None else bucket.numel) * travel.itemsize
        live += copy + total
        peak = max(peak, live)
        if copy:
            live -= kept
        flight.append((kept, (copy or kept) + total))
    return peak
