"""Finding the fastest forms of a model's layers that stay within a budget."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from leanstep.qat._calibrate.forms import Form, Layer, take
from leanstep.qat._calibrate.harm import Trials

Choices = dict[Layer, Form]
_SECOND_THOUGHTS = 6  # How many of the dearest steps are tried without, once the budget is met.


@dataclass
class Search:
    """A greedy search, which runs one batch twice for each layer and takes about 15 losses.

    Attributes:
        trials: Makes the runs that rank the layers. They all start in their first forms.
        loss: Measures the model as it stands.
        reason: What the summary says of a quantizer that is left in float.
        progress: Called with the number of layers ranked so far.
        least: The least loss so far.
    """

    layers: list[Layer]
    trials: Callable[[], Trials]
    loss: Callable[[], float]
    budget: float
    reason: str
    progress: Callable[[int], None] = lambda _: None
    least: float = math.inf

    def run(self) -> bool:
        """Leave the layers in the forms found. Tell whether they meet the budget."""
        fastest = {layer: layer.forms[0] for layer in self.layers}
        if self._meets(fastest):
            return True
        path = self._path(fastest)
        end = bisect.bisect_left(path, True, 1, key=self._meets)
        if end == len(path):
            return False
        chosen = path[end]
        # The last step was needed, but it may have made earlier ones needless.
        slowed = [layer for layer in self.layers if fastest[layer] != chosen[layer]]
        slowed.sort(key=lambda layer: fastest[layer].cost - chosen[layer].cost)
        for layer in slowed[:_SECOND_THOUGHTS]:
            before = [each[layer] for each in path[:end] if each[layer] != chosen[layer]][-1]
            if (other := chosen | {layer: before}) != path[end - 1] and self._meets(other):
                chosen = other
        take(chosen, self.reason)
        return True

    def _meets(self, choices: Choices) -> bool:
        take(choices, self.reason)
        loss = self.loss()
        self.least = min(self.least, loss)  # NaN neither counts nor meets the budget.
        return loss <= self.budget

    def _path(self, choices: Choices) -> list[Choices]:
        """Change a layer at a time, by most harm spared for its cost, while any weights round."""
        trials, steps = self.trials(), []
        for count, layer in enumerate(self.layers, 1):
            steps += [(worth, layer, form) for worth, form in _steps(layer, trials)]
            self.progress(count)
        path = [choices]
        for _, layer, form in sorted(steps, key=lambda step: -step[0]):
            after = path[-1] | {layer: form}
            if any(each.weights - after[each].in_float for each in self.layers):
                path.append(after)
        return path


def _steps(layer: Layer, trials: Trials) -> list[tuple[float, Form]]:
    """Return a layer's forms worth taking, in order, each with the harm spared for its cost."""
    harms = layer.harms(lambda quantizers: min(trials.error(quantizers), 1e6))
    now, bound, steps = layer.forms[0], math.inf, []
    while now != layer.forms[-1]:
        worths = {
            form: (harms[now] - harms[form]) / (form.cost - now.cost + 1e-9)
            for form in layer.forms
            if (form.cost, len(form.in_float)) > (now.cost, len(now.in_float))
        }
        now = max(worths, key=worths.__getitem__)
        steps.append((bound := min(bound, worths[now]), now))
    return steps
