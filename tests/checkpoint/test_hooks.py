"""The user's code around the optimizer's state dict runs for a checkpoint as for ``torch.save``."""

import copy

import torch

from tests.harness import ranks
from tests.reference import ADAMW, compare, train
from zero1_optim import load_checkpoint, save_checkpoint


class Tagged(torch.optim.AdamW):
    tag = None

    def state_dict(self):
        return {**super().state_dict(), "tag": self.tag}

    def load_state_dict(self, state_dict):
        self.tag = state_dict["tag"]
        super().load_state_dict(state_dict)


def scale_moments(state_dict, factor):
    state = {n: {**e, "exp_avg": e["exp_avg"] * factor} for n, e in state_dict["state"].items()}
    return {**state_dict, "state": state}


@ranks(1, 2)
def test_hooks_and_overrides_run(tmp_path):
    def loop(job):
        seen = []

        def after_saving(optimizer, state_dict):
            return scale_moments(state_dict, 4) | {"norm": state_dict["state"][0]["exp_avg"].norm()}

        def before_loading(optimizer, state_dict):
            seen.append(state_dict["norm"])
            return scale_moments(state_dict, 0.5)

        job.opt.register_state_dict_pre_hook(lambda optimizer: seen.append("saving"))
        job.opt.register_state_dict_post_hook(after_saving)
        job.opt.register_load_state_dict_pre_hook(before_loading)
        job.opt.register_load_state_dict_post_hook(lambda optimizer: seen.append("loaded"))
        train(job, 2)
        job.opt.tag = "saved"
        if job.sharded:
            save_checkpoint(tmp_path, job.module, job.opt)
        else:
            saved = copy.deepcopy([job.module.state_dict(), job.opt.state_dict()])
        train(job, 1)
        job.opt.tag = "later"
        if job.sharded:
            load_checkpoint(tmp_path, job.module, job.opt)
        else:
            job.module.load_state_dict(saved[0])
            job.opt.load_state_dict(saved[1])
        train(job, 2)
        return list(seen), job.opt.tag

    compare(loop, optimizer=ADAMW(cls=Tagged))
