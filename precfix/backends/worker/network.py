"""Create a TensorRT network and a builder configuration from build settings.

The settings always have `typing`, `profile` and `workspace`. These keys are optional:

    flags            the builder flags that weak typing needs
    tf32             whether FP32 Conv and GEMM layers may use TF32
    nodes            the output tensors of each ONNX node
    precisions       the nodes to constrain to "float32" and to "float16", under weak typing
    loose_constants  the "float32" nodes whose constants are left unconstrained
    ranges           the dynamic range of each INT8 tensor, if the model has no Q/DQ nodes
    obey             whether the build fails if a precision constraint cannot be met
    dla_core         the DLA core to build for
    gpu_nodes        the nodes to keep off DLA
    required         the nodes for which the parser must have created layers
"""

import re
from typing import Any, Dict, List, Optional

from .layers import LayerMap, inputs_of, outputs_of
from .trt import SetupError, TensorRT, WorkerError

# TensorRT-RTX 1.4 to 1.6 stop with this assertion on every Conv or ConvTranspose that has Q/DQ.
_INT8_CONV_ASSERTION = r"cudnn_impl\.cpp:\d+: CHECK\(dtype == myelinTypeFloat"
# Layer types for which a precision constraint has no meaning, or a different one.
_UNTYPED = ("SHAPE", "QUANTIZE", "DEQUANTIZE", "ASSERTION")
# Layer types with data-dependent output shapes. TensorRT 8.5 needs an optimization profile for
# them, even an empty one.
_DATA_DEPENDENT = ("NON_ZERO", "NMS")


class Setup:
    """A parsed network with its builder and builder configuration, ready to build.

    `choices` lists the layers whose precision or device was set, by their original names.
    """

    def __init__(self, trt: TensorRT, model: str, settings: Dict[str, Any]) -> None:
        self._trt = trt
        self.builder = trt.start(trt.api.Builder)
        self.network = create_network(trt, self.builder, settings["typing"])
        self.parser = trt.api.OnnxParser(self.network, trt.logger)  # it owns the weights
        if not self.parser.parse_from_file(model):
            raise self._parse_failure()
        self.config = create_config(trt, self.builder, settings)
        self.choices: Dict[str, List[str]] = {
            "shape_inputs": self._add_profile(settings["profile"]),
            "precisions": [],
            "output_types": [],
            "on_gpu": [],
        }
        self.map: Optional[LayerMap] = None
        self.pinned: List[int] = []
        self.off_dla: List[int] = []
        if settings["typing"] == "weak" or settings.get("dla_core") is not None:
            self.map = LayerMap(self.network, settings["nodes"])
            self.map.require(settings["required"])
            if settings["typing"] == "weak":
                self._constrain(self.map, settings)
            if settings.get("dla_core") is not None:
                self._use_dla(self.map, settings)

    def use_timings(self, stored: bytes) -> Any:
        """Attach a timing cache and return it.

        Return None if TensorRT rejects `stored`, because it is from another GPU or release.
        """
        self._timings = self.config.create_timing_cache(stored)  # it must outlive the build
        taken = self._timings is not None and self.config.set_timing_cache(self._timings, False)
        del self._trt.errors[:]
        return self._timings if taken else None

    def build(self) -> Any:
        engine = self.builder.build_serialized_network(self.network, self.config)
        if engine is not None:
            return engine
        if any(re.search(_INT8_CONV_ASSERTION, error) for error in self._trt.errors):
            raise WorkerError(
                f"{self._trt.name} has no INT8 kernels for Convs. Install TensorRT-RTX 1.7 or later"
            )
        raise self._trt.failure("TensorRT cannot build the engine")

    def _parse_failure(self) -> WorkerError:
        errors = [str(self.parser.get_error(i)) for i in range(min(self.parser.num_errors, 2))]
        reason = " ".join(errors or self._trt.errors)
        if "not supported in TensorRT-RTX" in reason and self._trt.plugins:
            reason += " TensorRT-RTX cannot load custom operators, so plugins need classic TensorRT"
        elif "lugin not found" in reason or "could not find plugin" in reason:
            if self._trt.plugins:
                reason += " No library given with --plugin registers it with this TensorRT"
            else:
                reason += " If the operator is a plugin, give its library with --plugin"
        return WorkerError(f"TensorRT cannot parse the model: {reason}")

    def _add_profile(self, ranges: Dict[str, Any]) -> List[str]:
        """Add an optimization profile if one is needed, and return the names of the shape inputs.

        `ranges` has each input's min, opt and max shapes, and also the values of small inputs.
        """
        profile, shape_inputs = self.builder.create_optimization_profile(), []
        layers = map(self.network.get_layer, range(self.network.num_layers))
        needed = any(layer.type.name in _DATA_DEPENDENT for layer in layers)
        for index in range(self.network.num_inputs):
            tensor = self.network.get_input(index)
            known = ranges.get(tensor.name, {})
            if tensor.is_shape_tensor:
                if not known.get("values"):
                    raise WorkerError(
                        f"the input '{tensor.name}' is a shape tensor, so the optimization "
                        "profile needs its values. Give samples that include it"
                    )
                profile.set_shape_input(tensor.name, *known["values"])
                shape_inputs.append(tensor.name)
                needed = True
            elif any(size < 0 for size in tensor.shape):
                profile.set_shape(tensor.name, *known["shapes"])
                needed = True
        if needed:
            self.config.add_optimization_profile(profile)
        return shape_inputs

    def _constrain(self, layers: LayerMap, settings: Dict[str, Any]) -> None:
        api = self._trt.api
        for name in settings["flags"]:
            if not hasattr(api.BuilderFlag, name):
                raise SetupError(f"{self._trt.name} does not support {name}. Use TensorRT 10")
            self.config.set_flag(getattr(api.BuilderFlag, name))
        self._set_ranges(layers, settings.get("ranges", {}))
        wide, loose = settings["precisions"].get("float32", ()), settings.get("loose_constants", ())
        constants = set(layers.select(loose)) - layers.varying
        self.pinned = [
            index
            for index in layers.select(wide)
            if index not in constants and self._pin(layers, index, api.float32)
        ]
        for index in layers.select(settings["precisions"].get("float16", ())):
            self._pin(layers, index, api.float16)
        if self.choices["precisions"] or self.choices["output_types"]:
            how = "OBEY" if settings["obey"] else "PREFER"
            self.config.set_flag(getattr(api.BuilderFlag, f"{how}_PRECISION_CONSTRAINTS"))

    def _set_ranges(self, layers: LayerMap, ranges: Dict[str, float]) -> None:
        """Set the INT8 dynamic ranges.

        The builder can only use INT8 for a layer if all of its tensors have a range.
        """
        given = [self.network.get_input(i) for i in range(self.network.num_inputs)]
        for tensor in given + [tensor for layer in layers.layers for tensor in outputs_of(layer)]:
            if tensor.name in ranges:
                tensor.set_dynamic_range(-ranges[tensor.name], ranges[tensor.name])

    def _pin(self, layers: LayerMap, index: int, dtype: Any) -> bool:
        """Constrain a layer's precision and output types, and return whether the precision was set.

        Shape, integer and boolean tensors keep their types.
        """
        layer, floats = layers.layers[index], (self._trt.api.float32, dtype)
        if layer.type.name in _UNTYPED:
            return False

        def is_data(tensor: Any) -> bool:
            return tensor.dtype in floats and not tensor.is_shape_tensor

        inputs, outputs = inputs_of(layer), outputs_of(layer)
        computes = any(map(is_data, inputs or outputs))
        computes = computes and not (inputs and inputs[0].is_shape_tensor)
        if computes:
            layer.precision = dtype
            self.choices["precisions"].append(f"{layers.names[index]}:{dtype.name}")
        if any(map(is_data, outputs)):
            # Set every output's type. Otherwise an integer output, such as a plugin's indices,
            # would take the layer's precision.
            kinds = [dtype if is_data(tensor) else tensor.dtype for tensor in outputs]
            for position, kind in enumerate(kinds):
                layer.set_output_type(position, kind)
            listed = "+".join(kind.name for kind in kinds)
            self.choices["output_types"].append(f"{layers.names[index]}:{listed}")
        return computes

    def _use_dla(self, layers: LayerMap, settings: Dict[str, Any]) -> None:
        api, config, cores = self._trt.api, self.config, self.builder.num_DLA_cores
        if settings["dla_core"] >= cores:
            raise WorkerError(
                f"the engine is for DLA core {settings['dla_core']}, but {self._trt.name} finds "
                f"{cores} here. Build it on a Jetson that has DLA"
            )
        config.default_device_type = api.DeviceType.DLA
        config.DLA_core = settings["dla_core"]
        config.set_flag(api.BuilderFlag.GPU_FALLBACK)
        moved = layers.select(settings["gpu_nodes"])
        for index in moved:
            config.set_device_type(layers.layers[index], api.DeviceType.GPU)
        self.choices["on_gpu"] = [layers.names[index] for index in moved]
        refused = [i for i, layer in enumerate(layers.layers) if not config.can_run_on_DLA(layer)]
        self.off_dla = moved + refused


def create_network(trt: TensorRT, builder: Any, typing: Optional[str] = None) -> Any:
    """Create an empty network. Without `typing`, it is strongly typed if the release allows."""
    flags = trt.api.NetworkDefinitionCreationFlag
    if (typing or trt.typings[0]) == "weak":
        return builder.create_network(1 << int(flags.EXPLICIT_BATCH) if trt.before(10, 0) else 0)
    strong = getattr(flags, "STRONGLY_TYPED", None)  # without this flag, it is the default
    return builder.create_network(0 if strong is None else 1 << int(strong))


def create_config(trt: TensorRT, builder: Any, settings: Dict[str, Any]) -> Any:
    config = builder.create_builder_config()
    if not settings.get("tf32"):
        config.clear_flag(trt.api.BuilderFlag.TF32)
    if trt.before(8, 4):  # the default workspace is 0, which rules out many kernels
        config.max_workspace_size = settings.get("workspace") or 1 << 30
    elif settings.get("workspace"):
        config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, settings["workspace"])
    return config
