"""`build`: turns a traced program into a function that runs on the service.

Invariant: a call writes to its output arrays only after the job has succeeded and every array matches its output.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from kernelpost.arrays import get_shared_array
from kernelpost.client import Client
from kernelpost.errors import UsageError
from kernelpost.result import Result
from kernelpost.te.expr import Var
from kernelpost.te.schedule import Schedule
from kernelpost.te.shape import as_tuple
from kernelpost.te.tensor import Tensor
from kernelpost.te.usage import make_missing_name_error, validate_call
from kernelpost.te.writer import find_variables, write_spec

_TARGETS = ("auto", "cuda", "opencl")
_HINT_BY_MODULE_ATTRIBUTE = {
    "time_evaluator": "call it with benchmark=True, and read the result's .benchmark",
    **dict.fromkeys(["get_source", "imported_modules"], "call it with artifacts=True, and read .artifacts.source"),
}


class Function:
    """A built program. Call it with an array or a number for each argument that was given to `build`."""

    def __init__(
        self, schedule: Schedule, arguments: Sequence[Tensor | Var], client: Client, job_fields: dict[str, Any]
    ) -> None:
        self._arguments = list(arguments)
        self._client = client
        self._job_fields = job_fields
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        self._placeholders = [tensor for tensor in tensors if tensor.body is None]
        self._outputs = [tensor for tensor in tensors if tensor.body is not None]
        if not self._outputs:
            raise UsageError("the arguments of build hold no computed tensor; list the outputs after the inputs")
        stages = schedule.stages.values()
        derived_loops = [loop for stage in stages for loop in stage.derived_loops]
        self._spec = write_spec(arguments, {stage.op: stage.directives for stage in stages}, derived_loops)
        argument_set = set(arguments)
        for named in self._spec.names:
            is_scalar = isinstance(named, Var) and named not in self._spec.sizes
            is_placeholder = isinstance(named, Tensor) and named.body is None
            if (is_scalar or is_placeholder) and named not in argument_set:
                raise UsageError(f"the input `{named.name}` is used, but is not among the arguments of build")

    @property
    def spec(self) -> str:
        """The text of the spec that each call submits."""
        return self._spec.text

    def __call__(self, *values: Any, **job_fields: Any) -> Result:
        """Run the job, fill the output arrays and return the result. On an error no array is modified."""
        names = self._spec.names
        if len(values) != len(self._arguments):
            expected = ", ".join(names[argument] for argument in self._arguments)
            raise UsageError(f"expected {len(self._arguments)} arguments ({expected}), not {len(values)}")
        # Outputs and sizes are removed from `bindings`, which leaves the inputs.
        bindings = dict(zip(self._arguments, values, strict=True))
        destinations = {
            names[output]: _get_destination(names[output], bindings.pop(output)) for output in self._outputs
        }
        sizes = {names[size]: bindings.pop(size) for size in self._spec.sizes if size in bindings}
        inputs = {names[argument]: value for argument, value in bindings.items()}
        fields = self._job_fields | job_fields
        fields["sizes"] = self._get_output_only_sizes(destinations) | sizes | fields.get("sizes", {})

        result = self._client.run(self.spec, inputs, **fields)
        if not fields.get("run", True):
            return result
        for name, destination in destinations.items():
            _check_destination(name, destination, result)
        arrays = dict(result.outputs)
        for name, destination in destinations.items():
            destination[...] = arrays[name]
        return result

    def _get_output_only_sizes(self, destinations: dict[str, np.ndarray]) -> dict[str, int]:
        """Return the sizes that appear in no input's shape, read from the shapes of the output arrays."""
        names = self._spec.names
        input_sizes = set(find_variables(extent for tensor in self._placeholders for extent in tensor.shape))
        return {
            names[size]: extent
            for tensor in self._outputs
            for size, extent in zip(tensor.shape, destinations[names[tensor]].shape, strict=False)
            if isinstance(size, Var) and size not in input_sizes
        }

    def __getattr__(self, name: str) -> NoReturn:
        raise make_missing_name_error("the module attribute", name, ["spec"], _HINT_BY_MODULE_ATTRIBUTE.get(name))


def _get_destination(name: str, value: Any) -> np.ndarray:
    """Return a writable array that shares memory with `value`, the argument for the output `name`."""
    array = get_shared_array(value)
    if array is None or not array.flags.writeable:
        raise UsageError(f"the output `{name}` needs a writable array in this machine's memory, as np.empty gives")
    return array


def _check_destination(name: str, destination: np.ndarray, result: Result) -> None:
    """Raise `UsageError` unless `destination` has the dtype and shape of the output `name`."""
    output = result.job.outputs[name]
    if destination.dtype.name != output.dtype:
        raise UsageError(
            f"the output `{name}` is {output.dtype}, but the array given for it is {destination.dtype}; "
            f'make the array {output.dtype}, or compute it with .astype("{destination.dtype.name}")'
        )
    if destination.shape != output.shape:
        message = f"the output `{name}` has shape {output.shape}, but the array given for it has {destination.shape}"
        raise UsageError(message)


@validate_call
def build(
    schedule: Schedule,
    args: Sequence[Tensor | Var],
    target: str | None = "auto",
    target_host: Any = None,
    name: str | None = None,
    *,
    client: Client | None = None,
    **job_fields: Any,
) -> Function:
    """Write the spec and return it as a function. Nothing is sent before the first call.

    TVM's `target_host` and `name` are ignored. `job_fields` are fields of the job request, such as `precision`.
    """
    target = "auto" if target is None else target
    if target not in _TARGETS:
        raise UsageError(f"the target is one of {', '.join(_TARGETS)}, not {target!r}; a CPU is an opencl device")
    arguments = as_tuple(args)
    if not isinstance(schedule, Schedule) or not all(isinstance(argument, Tensor | Var) for argument in arguments):
        raise UsageError("build takes te.create_schedule(...) and a list of tensors and te.var scalars")
    if len(set(arguments)) != len(arguments):
        raise UsageError("an argument of build is listed twice")
    return Function(schedule, arguments, client or Client(), {"target": target, **job_fields})
