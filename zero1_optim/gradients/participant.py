"""One optimizer's share in one backward pass: what the pass has reached, and its round."""

import torch

from .. import ddp
from .averager import Averager, Origin
from .hooks import watched
from .round import Round
from .stand_in import ShardedGradient


class Participant:
    def __init__(self, averager: Averager) -> None:
        averager.check_finished()
        self.averager = averager
        self.intents = ddp.Intents({})
        self.touched: set[int] = set()  # the parameters whose hooks have run, by id()
        self.round: Round | None = None  # None under no_sync(), or where DDP averages
        self._opened = self._averaged = False
        averager.tied.begin(averager.hooks.params, averager.hooks)
        averager.in_pass = True

    def reached(self) -> ddp.Intents:
        return self.intents.holding(self.touched)

    def check_ranks(self) -> None:
        averager = self.averager
        assert averager.reducer is not None
        ranks = averager.reducer.channel.ranks
        self.intents.check_ranks(averager.params.numbers, ranks, not averager.takes_over)

    def open_round(self) -> None:
        averager, hooks = self.averager, self.averager.hooks
        if not (ours := averager.to_average(self.intents)):
            return
        held = ours & self.intents.may_be_written()
        if not averager.has_averaged and watched([hooks.params[key] for key in ours]):
            held = ours  # such a hook may call step(), which must find them
        averager.has_averaged = self._opened = True
        # Under create_graph the loop may differentiate them.
        self.round = averager.open_round(ours, held, whole=torch.is_grad_enabled())
        pairs = zip(averager.params.tensors, averager.params.locals)
        carried = [param for param, holder in pairs if type(holder.grad) is ShardedGradient]
        hooks.add_before([param for param in carried if id(param) in hooks.params])

    def fill_undefined(self) -> None:
        """Puts zeros where DDP would, for a hook that has run without a gradient."""
        if (round_ := self.round) is not None:
            due, params = self.intents.zero_if_undefined() & self.touched, round_.params
            for number in round_.ours - round_.present if due else ():
                holder = params.locals[number]
                if id(params.tensors[number]) in due and holder.grad is None:
                    holder.grad = torch.zeros_like(holder)
                    round_.present.add(number)

    def take_round(self) -> Round | None:
        round_, self.round = self.round, None
        return round_

    def note_averaged(self) -> None:
        """Before the averager hears which of the gradients were."""
        self.averager.note(self.touched, Origin.LOCAL)
        self._averaged = True

    def end(self) -> None:
        averager = self.averager
        averager.tied.end()
        averager.hooks.end_pass()
        if not self._averaged:
            averager.note(self.touched, Origin.LOCAL)
        averager.note(self.reached().averaged_by_ddp(), Origin.AVERAGED)
        averager.may_have_lost_gradients = self._opened and not self._averaged
        if self.round is not None:
            averager.broken = self.take_round()
        averager.in_pass = averager.stepped_in_pass = False
