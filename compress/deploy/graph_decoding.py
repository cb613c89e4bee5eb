"""A detector's decoding, appended to an exported graph as the further output `boxes`.

It is built apart and joined to the finished network. So int8 never rounds a box's place, and the network is checked on
its maps, where a near tie between two peaks cannot look like a fault.
"""

from pathlib import Path
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compress.card import card_of
from compress.deploy.description import describe
from compress.errors import UserError
from compress.runtimes.base import Job
from compress.tasks.answers import BOX_CHANNELS, STRIDE
from compress.tasks.centres import MAX_DETECTIONS

BOXES = "boxes"
NO_PEAK = -1e4  # a logit


class Decoder(nn.Module):
    """`answers.peaks` in operators that every runtime has: N × 100 × 6, with rows of zeros after the last peak."""

    def __init__(self, shape: tuple[int, ...], one_label: bool) -> None:
        super().__init__()
        channels, height, self.width = shape
        self.cells, self.one_label = height * self.width, one_label
        self.limit = min(MAX_DETECTIONS, self.cells * (1 if one_label else channels - BOX_CHANNELS))

    def forward(self, maps: Tensor) -> dict[str, Tensor]:
        every = maps[:, :-BOX_CHANNELS]
        logits = every.amax(dim=1, keepdim=True) if self.one_label else every
        is_peak = logits >= F.max_pool2d(logits, 3, 1, 1)
        best, place = torch.where(is_peak, logits, NO_PEAK).flatten(1).topk(self.limit)
        label = place // self.cells
        cell = place - label * self.cells
        row = cell // self.width
        if self.one_label:
            label = every.argmax(dim=1).flatten(1).gather(1, cell)
        width, height, right, down = (maps[:, at].flatten(1).gather(1, cell) for at in range(-BOX_CHANNELS, 0))
        x, y = (cell - row * self.width).float() + right, row.float() + down
        corners = x - width.abs() / 2, y - height.abs() / 2, x + width.abs() / 2, y + height.abs() / 2
        rows = torch.stack([*(edge * STRIDE for edge in corners), best.sigmoid(), label.float()], dim=2)
        return {BOXES: rows * (best > NO_PEAK).float()[:, :, None]}


def decoder_job(job: Job) -> Job:
    if describe(job)["task"] != "detect":
        raise UserError("--decode is for a TCPD detector, and this model is not one. Drop it.")
    (shape,) = job.output_shapes
    maps = torch.randn(len(job.example), *shape, generator=torch.Generator().manual_seed(0))
    return Job(Decoder(shape, card_of(job.model).one_label_per_box), maps, job.folder, portable=True)


def join_onnx(network: onnx.ModelProto, decoder: onnx.ModelProto) -> None:
    (version,) = (opset.version for opset in network.opset_import if opset.domain in ("", "ai.onnx"))
    if version != decoder.opset_import[0].version:
        decoder = onnx.version_converter.convert_version(decoder, version)
    graph = onnx.compose.add_prefix_graph(decoder.graph, "decoding/", rename_inputs=False, rename_outputs=False)
    for node in graph.node:
        node.input[:] = [network.graph.output[0].name if name == graph.input[0].name else name for name in node.input]
    network.graph.node.extend(graph.node)
    network.graph.initializer.extend(graph.initializer)
    network.graph.output.extend(graph.output)


def join_openvino(network: Any, decoder: Any) -> None:
    maps = network.get_results()[0].input_value(0)
    for port in decoder.input(0).get_target_inputs():
        port.replace_source_output(maps)
    network.add_results(decoder.get_results())
    network.validate_nodes_and_infer_types()


def join_litert(network: Any, decoder_file: Path) -> None:
    """`network` is a flatbuffer's object, in which everything refers to everything else by its place in a list."""
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.tools import flatbuffer_utils

    decoder = flatbuffer_utils.read_model_from_bytearray(decoder_file.read_bytes())
    (graph,), (appended,) = network.subgraphs, decoder.subgraphs
    maps, source, first_tensor = int(graph.outputs[0]), int(appended.inputs[0]), len(graph.tensors)
    places = {place: first_tensor + place for place in range(len(appended.tensors))} | {-1: -1}  # -1: left out
    if graph.tensors[maps].type == schema.TensorType.FLOAT32:
        places[source] = maps
    else:
        kind = schema.BuiltinOperator.DEQUANTIZE
        graph.operators.append(schema.OperatorT(len(network.operatorCodes), [maps], [places[source]]))
        network.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=kind, version=2, builtinCode=kind))
    for tensor in appended.tensors:
        tensor.name, tensor.buffer = b"decoding/" + tensor.name, tensor.buffer + len(network.buffers)
    for operator in appended.operators:
        operator.opcodeIndex += len(network.operatorCodes)
        operator.inputs, operator.outputs = (
            [places[at] for at in each] for each in (operator.inputs, operator.outputs)
        )
    graph.tensors += appended.tensors
    graph.operators += appended.operators
    network.buffers += decoder.buffers
    network.operatorCodes += decoder.operatorCodes
    graph.outputs = [maps, places[appended.outputs[0]]]
    network.signatureDefs[0].outputs.append(schema.TensorMapT(BOXES, graph.outputs[1]))
