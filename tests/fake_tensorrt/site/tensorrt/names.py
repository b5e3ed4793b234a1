"""The enums, and the logger's base."""

from .release import names as _names
from .release import within as _within

_WEAK, _FROM_10 = ((0, 0), (11, 0)), ((10, 0),)

DataType = _names("DataType", "FLOAT HALF INT8 INT32 BOOL", UINT8=((8, 5),), INT64=_FROM_10)
float32, float16, int32 = DataType.FLOAT, DataType.HALF, DataType.INT32
BuilderFlag = _names(
    "BuilderFlag",
    "DEBUG GPU_FALLBACK TF32 DIRECT_IO",
    FP16=_WEAK,
    INT8=_WEAK,
    BF16=((10, 0), (11, 0)),
    OBEY_PRECISION_CONSTRAINTS=((8, 2), (11, 0)),
    PREFER_PRECISION_CONSTRAINTS=((8, 2), (11, 0)),
)
NetworkDefinitionCreationFlag = _names(
    "NetworkDefinitionCreationFlag", "", EXPLICIT_BATCH=_WEAK, STRONGLY_TYPED=_FROM_10
)
LayerType = _names(
    "LayerType",
    "CONVOLUTION ACTIVATION POOLING SOFTMAX CONCATENATION ELEMENTWISE UNARY SHUFFLE REDUCE "
    "GATHER MATRIX_MULTIPLY CONSTANT IDENTITY SHAPE SLICE SELECT PLUGIN_V2 QUANTIZE DEQUANTIZE",
    NON_ZERO=((8, 5),),
    CAST=((8, 6),),
    NORMALIZATION=((8, 6),),
)
ActivationType = _names("ActivationType", "RELU")
DeviceType = _names("DeviceType", "GPU DLA")
LayerInformationFormat = _names("LayerInformationFormat", "ONELINE JSON")
MemoryPoolType = _names("MemoryPoolType", "WORKSPACE")
ProfilingVerbosity = _names("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED")
TensorIOMode = _names("TensorIOMode", "NONE INPUT OUTPUT")
TensorLocation = _names("TensorLocation", "DEVICE HOST")

_INDEX = DataType.INT64 if _within((10, 0)) else DataType.INT32
_NUMPY = {"FLOAT": "f4", "HALF": "f2", "INT32": "i4", "INT64": "i8", "BOOL": "?", "UINT8": "u1"}
_NUMPY["INT8"] = "i1"


class ILogger:
    Severity = _names("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")


class _Memory(bytes):
    nbytes = property(len)


def _refuse(logger, message, result=None):
    """TensorRT reports most mistakes to the logger, and returns nothing."""
    logger.log(ILogger.Severity.ERROR, message)
    return result
