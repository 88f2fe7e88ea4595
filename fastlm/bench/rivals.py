"""Rivals that are built at their first call: torch.compile and, where it is installed, OpenVINO."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastlm.bench.case import Contender, Setting

OPENVINO_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.bool: "boolean"}


def compiled(setting: Setting, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def build() -> Callable[..., Any]:
        # Every case compiles the same function, and past dynamo's limit on recompiles it would run eagerly.
        torch.compiler.reset()
        return torch.compile(function, backend=setting.compiler, dynamic=False, fullgraph=True)

    return lambda *arguments, **keywords: build()(*arguments, **keywords)


def compiled_rival(setting: Setting, eager: Callable[..., Any]) -> dict[str, Contender]:
    if setting.table != "sweep" or not setting.compile:
        return {}
    return {"compiled": Contender(compiled(setting, eager))}


def openvino_rival(
    setting: Setting, graph: Callable[..., Any], extra: Callable[[], tuple[Tensor, ...]] = tuple
) -> dict[str, Contender]:
    """`graph` gets OpenVINO's operations, and a node for each input and for each `extra` tensor."""
    if setting.table != "sweep" or importlib.util.find_spec("openvino") is None:
        return {}
    model = _OpenVinoModel(graph, setting.dtype)
    return {"OpenVINO": Contender(lambda *inputs: model(*inputs, *extra()))}


class _OpenVinoModel:
    """Reads torch's memory in place, and reuses its own for the results."""

    def __init__(self, graph: Callable[..., Any], dtype: torch.dtype) -> None:
        self._graph = graph
        self._dtype = dtype
        self._request: Any = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        import openvino

        inputs = tuple(tensor.contiguous() for tensor in inputs)
        shared = [
            openvino.Tensor(
                tensor.view(torch.uint8).numpy(),
                openvino.Shape(list(tensor.shape)),
                getattr(openvino.Type, OPENVINO_TYPES[tensor.dtype]),
            )
            for tensor in inputs
        ]
        if self._request is None:
            self._request = self._build(shared)
        self._request.infer(shared, share_inputs=True, share_outputs=True)
        return tuple(
            torch.from_numpy(result.data).view(self._dtype) for result in self._request.output_tensors
        )

    def _build(self, inputs: list[Any]) -> Any:
        import openvino
        from openvino import opset14 as operations

        parameters = [operations.parameter(tensor.shape, tensor.element_type) for tensor in inputs]
        results = self._graph(operations, *parameters)
        model = openvino.Model(list(results) if isinstance(results, tuple) else [results], parameters)
        options = {
            "INFERENCE_PRECISION_HINT": OPENVINO_TYPES[self._dtype],
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # it would pin the thread that calls the other contenders too
        }
        return openvino.Core().compile_model(model, "CPU", options).create_infer_request()
