"""Networks, layers and tensors."""

from .kernels import OPERATORS
from .names import DataType, LayerType
from .release import Strict, only, within

FLOATS = (DataType.FLOAT, DataType.HALF)
_ALWAYS = ((0, 0),)


class ITensor(Strict):
    _writable = {"name": _ALWAYS, "dtype": ((0, 0), (11, 0))}  # noqa: RUF012

    def __init__(self, name, dtype, shape=()):
        self._offer(name=name, dtype=dtype, shape=shape, is_shape_tensor=False)
        self._data_dependent, self._dequantized, self._range = False, False, None

    @only(until=(11, 0))
    def set_dynamic_range(self, min, max):
        assert min == -max
        self._range = max
        return True


class ILayer(Strict):
    _writable = {  # noqa: RUF012
        "name": _ALWAYS,
        "metadata": ((8, 6),),
        "precision": ((0, 0), (11, 0)),
    }

    def __init__(self, index, op, inputs, dtype, attributes):
        kind = OPERATORS[op][0] if op in OPERATORS else "PLUGIN_V2"
        kind = "IDENTITY" if kind == "CAST" and not within((8, 6)) else kind
        name = f"(Unnamed Layer* {index}) [{kind.title().replace('wise', 'Wise')}]"
        self._offer(name=name, type=LayerType[kind], num_inputs=len(inputs), num_outputs=1)
        if within((8, 6)):
            self.metadata = ""
        self._op, self._inputs, self._attributes = op, inputs, attributes
        self._output = ITensor(f"{name}_output", dtype)
        self._output._data_dependent = op == "NonZero" or any(t._data_dependent for t in inputs)
        # What follows a DQ runs in its INT8 kernel, up to the next change of type.
        self._fused = op != "Cast" and any(tensor._dequantized for tensor in inputs)
        self._output._dequantized = self._fused or op == "DequantizeLinear"
        self._precision = self._output_type = None

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        assert index == 0
        return self._output

    precision = only(until=(11, 0))(
        property(
            lambda self: self._precision or DataType.FLOAT,
            lambda self, dtype: setattr(self, "_precision", DataType(dtype)),
        )
    )

    @only(until=(11, 0))
    def set_output_type(self, index, dtype):
        assert index == 0
        self._output_type = DataType(dtype)


class INetworkDefinition(Strict):
    def __init__(self, strong):
        self._strong, self._inputs, self._layers, self._outputs = strong, [], [], []

    num_inputs = property(lambda self: len(self._inputs))
    num_layers = property(lambda self: len(self._layers))
    _tensors = property(lambda self: self._inputs + [layer._output for layer in self._layers])
    _constants = property(lambda self: [x._output for x in self._layers if not x._inputs])

    def get_input(self, index):
        return self._inputs[index]

    def get_layer(self, index):
        return self._layers[index]

    def add_input(self, name, dtype, shape):
        self._inputs.append(ITensor(name, dtype, tuple(shape)))
        return self._inputs[-1]

    def add_activation(self, input, type):
        layer = self._add(type.name.title(), [input], input.dtype)
        layer._output._offer(shape=input.shape)
        return layer

    def mark_output(self, tensor):
        self._outputs.append(tensor)

    def _add(self, op, inputs, dtype, **attributes):
        self._layers.append(ILayer(len(self._layers), op, inputs, dtype, attributes))
        return self._layers[-1]
