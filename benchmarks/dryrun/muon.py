"""Muon and AdamW in one class, as most Muon packages offer them."""

import torch
from torch import Tensor
from torch.optim import Optimizer

_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # torch's


class MuonWithAdamW(Optimizer):
    def __init__(self, params: list[dict], lr: float = 1e-3) -> None:
        super().__init__(params, {"lr": lr, "use_muon": True})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    update = self._muon if group["use_muon"] else self._adam
                    param.mul_(1 - group["lr"] / 100)
                    param.sub_(update(param.grad, self.state[param]), alpha=group["lr"])

    @staticmethod
    def _muon(grad: Tensor, state: dict) -> Tensor:
        if not state:
            state["momentum"] = torch.zeros_like(grad)
        x = state["momentum"].lerp_(grad, 0.05).bfloat16()
        x = x.T if (tall := len(x) > x.size(1)) else x
        x = x / x.norm().clamp(min=1e-7)
        a, b, c = _COEFFICIENTS
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x.T if tall else x

    @staticmethod
    def _adam(grad: Tensor, state: dict) -> Tensor:
        if not state:
            state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        step = state["step"] = state["step"] + 1
        state["mean"].lerp_(grad, 0.1)
        state["square"].mul_(0.95).addcmul_(grad, grad, value=0.05)
        scale = state["square"].div(1 - 0.95**step).sqrt_().add_(1e-8).mul_(1 - 0.9**step)
        return torch.div(state["mean"], scale, out=scale)
