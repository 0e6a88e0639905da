"""Build a network without drawing its random weights, which is most of the time of building it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

RANDOM_INITIALIZERS = ("normal_", "uniform_", "kaiming_uniform_", "erfinv_")


class SkipRandomInit(TorchFunctionMode):
    """A context manager for networks whose weights are then loaded, or whose values do not matter.

    Unlike the meta device, it keeps the buffers that a checkpoint does not hold.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function.__name__ not in RANDOM_INITIALIZERS:
            return function(*args, **kwargs)
        tensor = args[0] if args else kwargs["tensor"]
        tensor.detach().zero_()
        return tensor
