"""Whether a checkpoint is of this model and this optimizer."""

from collections.abc import Collection

from ..engine.engine import Engine
from ..layout.parameters import Parameters
from .manifest import Manifest, describe_class
from .weights import Weights, is_outside


def check_model(manifest: Manifest, weights: Weights, with_optimizer: bool = True) -> None:
    """Buffers of another shape pass, as the model may resize them."""
    remedy = "build the model that was saved"
    wanted = {n: w for n, w in manifest.weights.items() if with_optimizer or not is_outside(n)}
    _check_names(wanted, weights.values, "model", remedy)
    for name, saved in wanted.items():
        shape, tied = weights.shape(name), weights.stored_as[name]
        if saved.shape != shape and not (saved.shape is not None and weights.is_buffer(name)):
            raise shape_mismatch(name, saved.shape, shape)
        if manifest.weights[tied].stored_as != saved.stored_as:
            raise ValueError(
                f"{tied} and {name} are tied in the model but not in the checkpoint; {remedy}"
            )


def shape_mismatch(name: str, saved: list[int] | None, here: list[int] | None) -> ValueError:
    return ValueError(
        f"{name} has {_shape(saved)} in the checkpoint but {_shape(here)} in the model; build the "
        "model that was saved"
    )


def match_parameters(
    manifest: Manifest, engine: Engine, params: Parameters, weights: Weights
) -> dict[int, int]:
    """For each saved parameter, its number in ``params``. The model must have been checked."""
    if manifest.optimizer != describe_class(engine):
        raise ValueError(
            f"the checkpoint is of {manifest.optimizer} but the optimizer is "
            f"{describe_class(engine)}; build it with the class that was saved"
        )
    remedy = "build it with the parameters and groups that were saved"
    numbers: dict[str, int] = {}
    for number, name in enumerate(weights.param_names):
        stored_as = manifest.weights[name].stored_as
        if numbers.setdefault(stored_as, number) != number:
            raise ValueError(
                f"{weights.param_names[numbers[stored_as]]} and {name} are tied in the checkpoint "
                "but not in the model; build the model that was saved"
            )
    _check_names([saved.name for saved in manifest.parameters], numbers, "optimizer", remedy)
    for saved in manifest.parameters:
        group = params.group_of[numbers[saved.name]]
        if saved.group != group:
            raise ValueError(
                f"{saved.name} is in group {saved.group} in the checkpoint but in group {group} "
                f"in the optimizer; {remedy}"
            )
    return {was: numbers[saved.name] for was, saved in enumerate(manifest.parameters)}


def _check_names(saved: Collection[str], here: Collection[str], owner: str, remedy: str) -> None:
    findings = []
    for names, others, where in (
        (saved, set(here), f"the checkpoint but not in the {owner}"),
        (here, set(saved), f"the {owner} but not in the checkpoint"),
    ):
        if only := [name for name in names if name not in others]:
            more = f" and {len(only) - 3} more" if len(only) > 3 else ""
            findings.append(f"{', '.join(only[:3])}{more}: in {where}")
    if findings:
        raise ValueError(f"{'; '.join(findings)}; {remedy}")


def _shape(shape: list[int] | None) -> str:
    return "no shape" if shape is None else f"shape {tuple(shape)}"
