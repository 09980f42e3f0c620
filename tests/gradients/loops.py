"""Training loops as data: a set-up and a list of actions, drawn from a seed, and what runs them.

A `Loop` runs them with DDP and plain optimizers, or with sharded ones, and notes all that it reads.
It tracks enough to leave out whatever would make DDP raise, or an accelerator find too late. So any
list of actions is a valid loop, and a failing one can be shrunk.
"""

import contextlib
import copy
import random
import sys
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.reference import ADAMW, SGD, average_by_hand, bytes_sent, rank, size
from zero1_optim import ShardedOptimizer, load_checkpoint, save_checkpoint

CLASSES = {"SGD": SGD(), "AdamW": ADAMW(), "Adagrad": ADAMW(cls=torch.optim.Adagrad)}
COUNT = 6  # parameters. The first is large and always used, and the last two join later.
SOME = range(1, 1 << COUNT)  # a bit for each parameter
ALL = SOME[-1]
WHO = [None, None, 1, 2, 5]  # a bit for each rank; None is all
SEEDS = range(1000)
BOOL = [False, True]


@dataclass
class Setup:
    options: dict
    shapes: tuple = ((40, 30), (3,), (5, 2), (), (4,), (2, 2))
    cls: str = "SGD"
    optimizers: int = 1
    wrap: str | None = None  # "before" or "after" the optimizers are built
    find_unused: bool = True
    bucket_view: bool = False
    late_covered: bool = False  # whether DDP averages the last parameters before they join
    overlap: bool = False
    own: bool = False  # whether an optimizer has a tensor of each rank's own, beside a wrapper
    metered: bool = False  # counts bytes, between barriers that would hide a race


ACTIONS = {}


def action(weight, **choices):
    def register(method):
        ACTIONS[method.__name__] = weight, choices
        return method

    return register


def draw(seed):
    """The same on every rank."""
    source = random.Random(seed)
    pick = source.choice
    metered, wrap = pick([False, False, True]), pick([None, None, "before", "before", "after"])
    metered &= sys.platform == "linux"  # which counts bytes in /proc
    small = [[pick(range(7)) for _ in range(pick(range(4)))] for _ in range(COUNT - 1)]
    options = {
        "grad_sync": pick(["auto", "reduce_scatter", "reduce_scatter", "all_reduce", "external"]),
        "partition": pick(["elements", "tensors"]),
        "bucket_cap_mb": pick([0.05, 1.0] if metered else [4e-4, 2e-3, 1.0]),
        "master_dtype": pick([None, None, None, torch.float64]),
        "shard_size": pick([None, None, 2, 2, 2, 1] if size() == 4 else [None] * 5 + [1]),
        "offload_state": pick(BOOL) and not torch.empty(0).is_cpu,
    }
    setup = Setup(
        options,
        shapes=([200, 150] if metered else [23, 19], *small),
        cls=pick(list(CLASSES)),
        optimizers=pick([1, 1, 2]),
        wrap=wrap,
        find_unused=pick([False, True, True]),
        bucket_view=pick([False, False, True]),
        late_covered=bool(wrap) and pick([False, False, False, True]),
        overlap=pick([False, False, False, True]),
        own=bool(wrap) and pick([False, False, True]),
        metered=metered,
    )
    # Each loop does without some kinds of action, so that it has more of the others.
    names = [name for name in ACTIONS if "backward" in name or source.random() < 0.7]

    def one(name):
        return name, {key: pick(values) for key, values in ACTIONS[name][1].items()}

    actions = []
    for _ in range(pick([3, 4, 5])):
        chosen = source.choices(names, [ACTIONS[name][0] for name in names], k=pick(range(8)))
        chosen.insert(pick(range(len(chosen) + 1)), "backward")
        actions += map(one, [*chosen, "step", *["zero"] * (source.random() < 0.7)])
    return setup, actions


class Term(nn.Module):
    def __init__(self, shape, transposed):
        super().__init__()
        weight = torch.randn(shape)
        self.weight = nn.Parameter(weight.t() if transposed and weight.dim() == 2 else weight)
        # The output and its slope are then near 1 at any size, so rounding errors do not grow.
        self.mix = torch.randn(self.weight.shape) / (1 + weight.numel()) ** 0.5

    def forward(self, x):
        return x / 2 + ((self.weight + x).sin() * self.mix).sum()


class Chain(nn.ModuleList):
    def forward(self, x, order, recompute=False):
        for term in map(self.__getitem__, order):
            x = checkpoint(term, x, use_reentrant=False) if recompute else term(x)
        return x


def members(bits):
    return {i for i in range(COUNT) if bits >> i & 1}


def here(who):
    return who is None or rank() in members(who)


READS = {
    "norm": lambda grad: grad.norm(),
    "clone": lambda grad: grad.clone(),
    "sum": lambda grad: grad.detach().reshape(-1).sum(),
    "product": lambda grad: (grad * 3).tanh(),
    "list": lambda grad: torch.tensor(grad.tolist()),
}
FREE_WRITES = {  # which send nothing
    "scale": lambda p: p.grad.mul_(-0.5),
    "divide": lambda p: setattr(p, "grad", p.grad / 2),
    "zero": lambda p: p.grad.zero_(),
    "none": lambda p: setattr(p, "grad", None),
}
WRITES = FREE_WRITES | {
    "clamp": lambda p: p.grad.data.clamp_(-0.02, 0.02),
    "decay": lambda p: p.grad.add_(p.detach(), alpha=0.1),
    "assign": lambda p: setattr(p, "grad", p.grad.tanh()),
    "data": lambda p: setattr(p.grad, "data", p.grad.data.sin()),
}


def zero_rows(tensor):
    tensor[::2] = 0
    return tensor


def broadcast(tensor):
    whole = tensor.contiguous() + rank()
    dist.broadcast(whole, 0)
    return tensor.copy_(whole)


STATE_WRITES = {  # each returns what the entry is to hold
    "scale": lambda tensor: tensor.mul_(0.5),
    "replace": lambda tensor: tensor * 2,
    "zeros": torch.zeros_like,
    "mask": lambda tensor: tensor.mul_(torch.arange(tensor.numel()).view(tensor.shape) % 3 > 0),
    "rows": zero_rows,
    "move": lambda tensor: tensor.cpu().to(tensor.device),
    "flip": lambda tensor: tensor.copy_(tensor.flip(0)),
    "broadcast": broadcast,
}


class Loop:
    def __init__(self, setup, sharded, folder=None):
        self.setup, self.sharded, self.folder = setup, sharded, folder
        self.seen, self.sent, self.fetches, self.grown = [], [], 0, False
        torch.manual_seed(0)
        self.module = Chain(Term(shape, i == 2) for i, shape in enumerate(setup.shapes))
        self.params = [term.weight for term in self.module]
        self.held = set(range(COUNT - 2))
        self.covered = set(range(COUNT)) if setup.late_covered else set(self.held)
        for i in set(range(COUNT)) - self.covered:
            self.params[i].requires_grad_(False)
        # Sets of parameters. All but the last are the same on every rank.
        self.local = set()  # whose gradients hold a pass under no_sync()
        self.edited = set()  # whose gradients were changed differently on different ranks
        self.noted, self.noted_here = set(), set()  # which DDP will take to be used
        self.fresh = False  # whether gradients have been averaged since the last step
        self.spread = False  # whether the large gradient may be an average that must be fetched
        self.by_step = False  # whether step() may have averaged it, which DDP would not
        self.keeping = False  # whether any rank may hold the large gradient
        self.kept_entries, self.keeping_state = [], False  # whether a step may fetch state
        self.hooks, self.kept, self.saved, self.position = {}, [], None, None

        self.model = self.wrap() if setup.wrap == "before" or not sharded else self.module
        count = setup.optimizers
        self.own = torch.full((3,), 1.0 + rank() / 4, requires_grad=setup.own)
        self.diverged = False  # whether the replicas may differ
        held = [self.params[i : COUNT - 2 : count] for i in range(count)]
        held[0] += [self.own] * setup.own
        self.optimizers = [self.build([params]) for params in held]
        if sharded and setup.wrap == "after":
            self.model = self.wrap()

    def wrap(self):
        return DistributedDataParallel(
            self.module,
            find_unused_parameters=self.setup.find_unused,
            gradient_as_bucket_view=self.setup.bucket_view,
        )

    def build(self, groups, **options):
        arguments = dict(CLASSES[self.setup.cls])
        cls, groups = arguments.pop("cls"), [{"params": params} for params in groups]
        if not self.sharded:
            return cls(groups, **arguments)
        optimizer = ShardedOptimizer(cls, groups, **arguments, **self.setup.options | options)
        if self.setup.overlap:
            optimizer.overlap_gather(self.module)
        return optimizer

    def run(self, actions):
        for self.position, (name, arguments) in enumerate(actions):
            getattr(self, name)(**arguments)
        self.position = len(actions)
        self.read_weights()
        self.read_gradients()
        self.read_state()
        for optimizer in self.optimizers if self.sharded else ():
            optimizer.close()
        return self

    def see(self, value):
        self.seen.append((self.position, value))

    @property
    def mode(self):
        """Who averages the large gradient, on the sharded side."""
        mode = self.setup.options["grad_sync"]
        if self.setup.wrap and (mode == "external" or self.covered - self.held):
            return "ddp"
        return "reduce_scatter" if mode == "auto" else mode

    @property
    def aliased(self):
        """Whether the loop or DDP may hold a gradient's memory, which must get the average."""
        by_ddp = self.mode == "ddp" or self.setup.late_covered
        return self.keeping or (self.setup.bucket_view and by_ddp)

    @contextlib.contextmanager
    def sends(self, *kinds):
        """Notes the bytes that this rank sends inside, and what the optimizer may spend them on."""
        start = self.sent_so_far()
        if self.fetches > 1 and "reduce_scatter" in kinds:  # which may have become a habit
            kinds += ("fetch",)
        if self.fetches and "gather" in kinds:  # what one rank has made whole, all compare
            kinds += ("fetch",)
        self.fetches += "fetch" in kinds
        yield
        if self.grown and kinds:  # the new plan, which moves the state, is made in a pass or a step
            self.grown = "gather" not in kinds
        elif self.setup.metered and not self.diverged:
            self.sent.append((self.position, kinds, self.sent_so_far() - start))

    def sent_so_far(self):
        if self.setup.metered:
            self.module.state_dict()  # which waits for weights that are under way
            dist.barrier()
            sent = bytes_sent()
            dist.barrier()  # or a peer's next action could make this rank send before it counts
            return sent

    def trainable(self):
        return {i for i, param in enumerate(self.params) if param.requires_grad}

    def with_gradients(self, bits):
        return [self.params[i] for i in members(bits) if self.params[i].grad is not None]

    # Passes and steps.

    def loss(self, used, seed, how):
        if not self.setup.find_unused:
            used = used | self.covered
        order = sorted(used | {0})
        random.Random(seed + rank() * (how == "own order")).shuffle(order)
        x = torch.tensor(seed / 100 + rank(), requires_grad=how == "recompute")
        loss = self.model(x, order, how == "recompute") * self.own.mean()
        self.see(loss.detach())
        return loss, set(order) & self.trainable()

    def used(self, seed, of_rank):
        """For an odd seed, each rank uses other parameters."""
        source = random.Random(seed + of_rank * (seed % 2))
        return members(source.choice([ALL, source.choice(SOME), source.choice(SOME)]))

    @action(2, seed=SEEDS, how=["plain", "plain", "own order", "recompute", "twice"])
    def backward(self, seed=0, how="plain"):
        lost = {i for i in self.noted_here if self.params[i].grad is None}
        used = self.used(seed, rank()) | self.edited | lost
        whole = (0, "post") in self.hooks or (self.mode == "ddp" and self.by_step)
        fetches = bool(self.aliased) + (self.spread and whole)  # after the pass, and before it
        # The bucket of a parameter that DDP does not cover travels whole.
        uncovered = self.mode == "ddp" and self.held - self.covered
        with self.sends(self.mode, *["all_reduce"] * bool(uncovered), *["fetch"] * fetches):
            loss, _ = self.loss(used, seed, how)
            if how == "twice":
                loss = loss + self.loss(used, seed + 1, how)[0]
            loss.backward()
        left_to_ddp = self.diverged and self.setup.wrap  # which does not average the others
        if not self.sharded or self.setup.options["grad_sync"] == "external" or left_to_ddp:
            by_ddp = self.covered if self.model is not self.module else set()
            if rest := sorted(self.held - by_ddp):
                average_by_hand(self.params[i] for i in rest)
        self.local, self.edited, self.noted, self.noted_here = set(), set(), set(), set()
        self.fresh, self.spread, self.by_step = True, True, False
        self.see_norm()

    @action(5, seed=SEEDS, by=["wrapper", "wrapper", "flag", "optimizer", "both"], who=WHO)
    def local_backward(self, seed=0, by="wrapper", who=None):
        if not self.setup.find_unused:  # DDP may rebuild its buckets, with a collective
            who = None
        if self.model is self.module:
            by = "optimizer"
        elif not self.sharded or (by == "optimizer" and (self.mode == "ddp" or self.diverged)):
            by = "wrapper"
        with self.sends(*["fetch"] * self.spread), contextlib.ExitStack() as stack:
            if by in ("wrapper", "both"):
                stack.enter_context(self.model.no_sync())
            if by == "flag":
                self.model.require_backward_grad_sync = False
                stack.callback(setattr, self.model, "require_backward_grad_sync", True)
            for optimizer in self.optimizers if by in ("optimizer", "both") else ():
                stack.enter_context(optimizer.no_sync())
            if here(who):
                loss, used = self.loss(self.used(seed, rank()), seed, "plain")
                loss.backward()
                self.noted_here |= used
        anywhere = {0}.union(*(self.used(seed, other) for other in range(size())))
        anywhere = (anywhere if self.setup.find_unused else members(ALL)) & self.trainable()
        self.local |= anywhere
        self.noted |= anywhere
        self.see_norm()

    def see_norm(self):
        """Shows whether a pass was averaged. Unlike other reads, it changes nothing."""
        if self.params[0].grad is not None:
            self.see(self.params[0].grad.norm())

    @action(0.5, closure=[False, False, False, True])
    def step(self, closure=False):
        if self.edited or self.local:
            self.backward()
        elif closure:
            self.optimizers[0].step(self.backward)
            self.fresh = False
        late = [self.mode] * (not self.fresh)
        # A new optimizer wakes DDP's reducer, which may then hold the gradients in its buckets.
        in_buckets = self.setup.bucket_view and not self.fresh
        whole = self.aliased or (0, "post") in self.hooks or in_buckets
        fetches = bool(late and whole) + 6 * self.keeping_state
        with self.sends("gather", *late, *["fetch"] * fetches):
            for optimizer in self.optimizers:
                optimizer.step()
        self.fresh = False
        if late:
            self.spread = self.by_step = True

    @action(0.4, how=["local step", "rate", "weights", "state", "data", "gradient"], seed=SEEDS)
    def diverge(self, how="rate", seed=0):
        """Gives the last rank another replica, and steps."""
        odd, first, large = rank() == size() - 1, self.optimizers[0], self.params[0]
        by_ddp = self.setup.wrap or self.setup.options["grad_sync"] != "external"
        if not large.is_cpu and (how in ("data", "gradient", "weights") or not by_ddp):
            return
        self.backward(seed)
        self.diverged = True
        if how == "local step":
            self.local_backward(seed + 1)
        elif how == "rate" and odd:
            first.param_groups[0]["lr"] *= 0.5
        elif how in ("weights", "data") and odd:
            with torch.no_grad():
                (large.data if how == "data" else large).mul_(0.5)
        elif how == "state" and odd:
            edit_entry(first, large, "scale", self.setup.cls)
        elif how == "gradient" and odd:
            large.grad.mul_(3)
        for optimizer in self.optimizers:
            optimizer.step()
        self.backward(seed)
        self.zero()

    @action(1, seed=SEEDS, who=WHO, with_grad=BOOL)
    def evaluate(self, seed=0, who=None, with_grad=False):
        """Neither leaves anything in ``p.grad``."""
        with self.sends(), torch.set_grad_enabled(with_grad):
            if here(who):
                loss = (self.module if with_grad else self.model)(torch.tensor(seed / 100), [1, 0])
                self.see(torch.autograd.grad(loss, self.params[0]) if with_grad else loss)

    # Gradients.

    @action(1, by_model=BOOL, to_none=[True, True, False])
    def zero(self, by_model=True, to_none=True):
        with self.sends():
            for owner in [self.module] if by_model else self.optimizers:
                owner.zero_grad(to_none)
        if to_none:
            self.forget(members(ALL) if by_model else self.held)
        self.spread = False

    def forget(self, numbers):
        self.local -= numbers
        self.edited -= numbers

    @action(3, norm_type=[2, 2, 2, 1], foreach=[None, False])
    def clip(self, norm_type=2, foreach=None):
        if self.local or self.edited:
            if self.held - self.trainable():  # DDP would never average a frozen gradient again
                return
            self.edited |= self.trainable()
        with self.sends(*["fetch"] * (norm_type != 2)):
            self.see(nn.utils.clip_grad_norm_(self.params, 0.5, norm_type, foreach=foreach))

    @action(4, bits=SOME, how=list(READS), who=WHO)
    def read_gradients(self, bits=ALL, how="clone", who=None):
        with self.sends(*["fetch"] * (how != "norm")):
            if here(who):
                grads = [self.params[i].grad for i in members(bits)]
                self.see([g if g is None else READS[how](g) for g in grads + self.kept])

    @action(4, bits=SOME, how=list(WRITES), who=WHO)
    def write_gradients(self, bits=ALL, how="scale", who=None):
        if how == "data" and self.setup.bucket_view:  # DDP would stop averaging that gradient
            how = "assign"
        if who is not None:
            bits &= sum(1 << i for i in self.trainable())
            self.edited |= members(bits)
        elif how == "none":
            self.forget(members(bits))
        with self.sends(*["fetch"] * (how not in FREE_WRITES)):
            for param in self.with_gradients(bits) if here(who) else ():
                WRITES[how](param)

    @action(1, bits=[0, *SOME[::9]], detach=BOOL)
    def keep_gradients(self, bits=ALL, detach=False):
        """They are read whenever ``p.grad`` is."""
        if not self.setup.bucket_view:  # under which every pass would overwrite them
            self.kept = [p.grad.detach() if detach else p.grad for p in self.with_gradients(bits)]
            self.keeping = 0 in members(bits)

    @action(2, number=range(COUNT), kind=["tensor", "post"], edits=BOOL)
    def toggle_hook(self, number=0, kind="tensor", edits=False):
        def on_tensor(grad):
            self.see(grad.clone())
            return grad.tanh() if edits else None

        def after_accumulation(param):
            self.see(param.grad.clone())
            if edits:
                param.grad.mul_(0.5)

        param = self.params[number]
        if (number, kind) in self.hooks:
            self.hooks.pop((number, kind)).remove()
        elif param.requires_grad and kind == "tensor":
            self.hooks[number, kind] = param.register_hook(on_tensor)
        elif param.requires_grad:
            self.hooks[number, kind] = param.register_post_accumulate_grad_hook(after_accumulation)

    # Parameters and groups.

    @action(2, number=range(1, COUNT))
    def toggle_frozen(self, number=1):
        free = self.setup.find_unused or number not in self.covered
        if free and number in self.held - self.local - self.edited - self.noted:
            self.params[number].requires_grad_(not self.params[number].requires_grad)

    @action(1.5, optimizer=[0, -1])
    def add_group(self, optimizer=0):
        new = sorted(members(ALL) - self.held)[:1]
        if self.local or self.edited or self.setup.cls == "Adagrad":  # which cannot, in torch
            return
        params = [self.params[i].requires_grad_(True) for i in new]
        self.optimizers[optimizer].add_param_group({"params": params, "lr": 0.02})
        self.held, self.grown = self.held | set(new), True
        self.saved, self.fresh = None, False

    @action(1, factor=[0.5, 1.5])
    def change_rate(self, factor=0.5):
        for optimizer in self.optimizers:
            optimizer.param_groups[-1]["lr"] *= factor

    @action(1, who=WHO)
    def read_weights(self, who=None):
        if here(who):
            self.see(copy.deepcopy([self.module.state_dict(), self.own.detach()]))

    @action(1, bits=SOME, through_data=BOOL)
    def write_weights(self, bits=ALL, through_data=False):
        self.module.state_dict()  # which waits for weights that are under way
        with torch.no_grad():
            for param in map(self.params.__getitem__, members(bits)):
                (param.data if through_data else param).clamp_(-1, 1)

    # State.

    def entries(self, optimizer, bits):
        chosen = {id(self.params[i]) for i in members(bits)}
        params = [p for group in optimizer.param_groups for p in group["params"]]
        return [p for p in params if id(p) in chosen]

    @action(1.5, who=WHO[2:])
    def fall_behind(self, who=1):
        if self.sharded and here(who):
            time.sleep(0.01)

    @action(2, who=WHO)
    def read_state(self, who=None):
        for optimizer in self.optimizers if here(who) else ():
            saved = optimizer.state_dict()
            self.see({key: shown(entry) for key, entry in saved["state"].items() if entry})
            self.see([(group["lr"], group["params"]) for group in saved["param_groups"]])

    @action(2, bits=SOME, how=list(READS), who=WHO)
    def read_entries(self, bits=ALL, how="clone", who=None):
        for optimizer in self.optimizers if here(who) else ():
            found = [optimizer.state.get(param, {}) for param in self.entries(optimizer, bits)]
            found += self.kept_entries
            self.see([shown({k: READS[how](v) for k, v in entry.items()}) for entry in found])

    @action(1, bits=[0, *SOME[::9]])
    def keep_entries(self, bits=ALL):
        """They are read whenever the state is."""
        optimizer = self.optimizers[-1]
        found = [optimizer.state.get(param, {}) for param in self.entries(optimizer, bits)]
        self.kept_entries = [dict(entry) for entry in found]
        self.keeping_state = True

    @action(3, bits=SOME, how=[*STATE_WRITES, "delete"], by_dict=[False, False, False, True])
    def write_state(self, bits=ALL, how="scale", by_dict=False):
        for optimizer in self.optimizers:
            for param in self.entries(optimizer, bits):
                edit_entry(optimizer, param, how, self.setup.cls, by_dict)
        self.keeping_state |= by_dict or how in ("flip", "broadcast")

    @action(1.5, bits=[None, *SOME[::9]], how=[None, "rows", "replace", "delete"], who=WHO)
    def full_state(self, bits=None, how=None, who=None):
        for optimizer in self.optimizers:
            params = self.entries(optimizer, bits or ALL)
            whole = optimizer.full_state if self.sharded else contextlib.nullcontext
            with whole(params if bits else None):
                if here(who):
                    self.see([shown(optimizer.state.get(param, {})) for param in params])
                for param in params if how else ():
                    edit_entry(optimizer, param, how, self.setup.cls)

    @action(1, to_disk=[False, False, False, True])
    def save(self, to_disk=False):
        self.saved_own = self.own.detach().clone()
        if to_disk and self.sharded and not self.diverged:
            self.saved = [f"{self.folder}/{number}" for number in range(len(self.optimizers))]
            for path, optimizer in zip(self.saved, self.optimizers):
                save_checkpoint(path, self.model, optimizer)
        else:
            owners = [self.module, *self.optimizers]
            self.saved = copy.deepcopy([owner.state_dict() for owner in owners])

    @action(1.5)
    def load(self):
        self.kept_entries = []  # a checkpoint is loaded in place, and a state dict is not
        if self.saved and isinstance(self.saved[0], str):
            for path, optimizer in zip(self.saved, self.optimizers):
                load_checkpoint(path, self.model, optimizer)
        elif self.saved:
            for owner, saved in zip([self.module, *self.optimizers], copy.deepcopy(self.saved)):
                owner.load_state_dict(saved)
            self.own.data.copy_(self.saved_own)

    @action(0.7, partition=["elements", "tensors"], close_first=BOOL)
    def replace_optimizer(self, partition="tensors", close_first=False):
        if self.diverged:  # it would start from the first rank's weights
            return
        old, self.kept_entries = self.optimizers[0], []
        saved, groups = copy.deepcopy(old.state_dict()), [g["params"] for g in old.param_groups]
        close = old.close if self.sharded else lambda: None
        if close_first:
            close()
        self.optimizers[0] = self.build(groups, partition=partition)
        self.optimizers[0].load_state_dict(saved)
        close()
        self.fresh = False


def shown(entry):
    """Read now, as a mere copy is fetched only when it is used."""
    return {k: copy.deepcopy(v).float().cpu() for k, v in entry.items() if k != "master_param"}


def edit_entry(optimizer, param, how, cls, by_dict=False):
    if how == "delete":
        if cls != "Adagrad":  # which makes its state only when it is built
            optimizer.state.pop(param, None)
        return
    entry = optimizer.state.get(param, {})
    if by_dict:
        params = [id(p) for group in optimizer.param_groups for p in group["params"]]
        entry = optimizer.state_dict()["state"].get(params.index(id(param)), {})
    for key in sorted(entry.keys() - {"step", "master_param"}):
        if param.dim() or how in ("scale", "replace"):
            if (new := STATE_WRITES[how](entry[key])) is not entry[key]:
                entry[key] = new
