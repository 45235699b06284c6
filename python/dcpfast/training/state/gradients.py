"""The gradients of a run. One that no update has used is state, and is saved."""

from torch.optim import Optimizer

from dcpfast.training.state import trees, wrapping
from dcpfast.training.state.model.mapping import Model
from dcpfast.training.state.model.parameters import Parameter
from dcpfast.training.state.run import Run
from dcpfast.training.state.user_state import statefuls


def parameters_of(run: Run, model: Model) -> dict[str, Parameter]:
    """Returns all whose gradients are the run's, by the names under which those are saved.

    They are the model's, and any other that an optimizer in `state` or `per_rank` trains.
    """
    found = {parameter.names[0]: parameter for parameter in model.parameters}
    for path, entry in statefuls({"state": dict(run.state), "per_rank": dict(run.per_rank)}):
        within = (it for it in wrapping.all_within(entry) if isinstance(it, Optimizer))
        holders = dict.fromkeys(holder for it in within for holder in wrapping.holders_of(it))
        for number, holder in enumerate(holders):
            if not model.held_by(holder):
                name = trees.key_of((*path, number))
                found[name] = Parameter([name], holder)
    return found
