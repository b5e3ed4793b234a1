"""Quantize with other tools. Each tries its ordinary settings, and the best score is kept.

All write symmetric INT8 with weights by channel, which is the only form that TensorRT reads.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.int8.cases import Case, Half, on_cpu

Settings = Iterator[tuple[str, onnx.ModelProto]]
MAX_DROP = 1.0
_PER_CHANNEL_OPSET = 13


def _source(case: Case) -> onnx.ModelProto:
    model = onnx.load(case.onnx)
    if model.opset_import[0].version >= _PER_CHANNEL_OPSET:
        return model
    return onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)


def modelopt(case: Case, given: Half) -> Settings:
    """Use FP32 scales, since TensorRT 8.5 reads no others."""
    from modelopt.onnx.quantization import quantize

    samples, model = given.calibration, _source(case)
    data = {name: np.concatenate([each[name] for each in samples]) for name in samples[0]}
    for method in ("entropy", "max"):
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(model, path := f"{folder}/model.onnx")
            quantize(
                path,
                calibration_data=data,
                calibration_method=method,
                calibration_eps=["cpu"],
                high_precision_dtype="fp32",
                opset=model.opset_import[0].version,
                output_path=f"{folder}/int8.onnx",
            )
            yield method, onnx.load(f"{folder}/int8.onnx")


def onnxruntime(case: Case, given: Half) -> Settings:
    """Use the options that its documentation gives for TensorRT."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._samples = iter(given.calibration)

        def get_next(self) -> object:
            return next(self._samples, None)

    products = ["Conv", "Gemm", "MatMul"]
    form = {"ActivationSymmetric": True, "QuantizeBias": False, "AddQDQPairToWeight": True}
    form |= {"OpTypesToExcludeOutputQuantization": products}
    for method in ("MinMax", "Percentile"):
        with tempfile.TemporaryDirectory() as folder:
            quantization.quantize_static(
                _source(case),
                f"{folder}/int8.onnx",
                Reader(),
                op_types_to_quantize=products,
                per_channel=True,
                calibrate_method=quantization.CalibrationMethod[method],
                extra_options=form,
            )
            yield method, onnx.load(f"{folder}/int8.onnx")


def _signed(given: onnx.ModelProto) -> onnx.ModelProto:
    """Turn uint8 quantizers with a zero point of 0 into int8 ones of the same range."""
    model = onnx.ModelProto.FromString(given.SerializeToString())
    weights = {each.name: each for each in model.graph.initializer}
    for node in (each for each in model.graph.node if each.op_type == "QuantizeLinear"):
        scale, zero = (weights[name] for name in node.input[1:])
        if zero.data_type == onnx.TensorProto.UINT8:
            steps = numpy_helper.to_array(scale) * np.float32(255 / 127)
            scale.CopyFrom(numpy_helper.from_array(np.asarray(steps), scale.name))
            zero.CopyFrom(numpy_helper.from_array(np.zeros(np.shape(steps), np.int8), zero.name))
    del model.graph.value_info[:]
    return model


def nncf(case: Case, given: Half) -> Settings:
    """Use its accuracy control, with the same budget and labels as precfix.

    It cannot be kept from unsigned activations, so it is scored on their signed form. By default
    it gives the inputs of depthwise Convs a scale for each channel, which TensorRT lacks.
    """
    import nncf as library
    from nncf.quantization import advanced_parameters as advanced

    def validate(model: onnx.ModelProto, indices: Iterable[int]) -> tuple[float, None]:
        return given.scorer.score(given.records(on_cpu(_signed(model)), list(indices))), None

    model = library.quantize_with_accuracy_control(
        _source(case),
        library.Dataset(given.calibration),
        library.Dataset(range(len(given.pictures)), given.pictures.get),
        validate,
        max_drop=MAX_DROP,
        subset_size=len(given.calibration),
        target_device=library.TargetDevice.GPU,
        advanced_quantization_parameters=advanced.AdvancedQuantizationParameters(
            activations_quantization_params=advanced.QuantizationParameters(per_channel=False)
        ),
        advanced_accuracy_restorer_parameters=advanced.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=1, num_ranking_workers=1
        ),
    )
    yield "accuracy control", _signed(model)


PEERS: dict[str, Callable[[Case, Half], Settings]] = {
    peer.__name__: peer for peer in (modelopt, onnxruntime, nncf)
}


def quantize_with(name: str, case: Case, given: Half, path: Path) -> str:
    """Write a peer's best model, and return its setting."""
    best = -1.0, ""
    for setting, model in PEERS[name](case, given):
        if (score := given.scorer.score(given.records(on_cpu(model)))) > best[0]:
            best = score, setting
            onnx.save(model, path)
    return best[1]
