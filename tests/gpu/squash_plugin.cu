// A TensorRT 8 plugin for y = x / sqrt(x * x + c), whose FP16 path is wrong for large inputs: it
// squares them in FP16, which overflows beyond 255. The attribute `slow_bits` slows one path down,
// so that a test decides which one the builder prefers.
#include <NvInfer.h>
#include <cuda_fp16.h>

#include <cstring>

using namespace nvinfer1;

constexpr char kName[] = "Squash", kVersion[] = "1";

template <typename T>
__global__ void squash(T const* x, T* y, int count, long long cycles) {
    for (long long const start = clock64(); clock64() - start < cycles;) {}
    int const i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = T(float(x[i]) * rsqrtf(float(x[i] * x[i] + T(1000.f))));
}

class Squash : public IPluginV2DynamicExt {
public:
    explicit Squash(int slowBits) : mSlowBits(slowBits) {}

    int enqueue(PluginTensorDesc const* inputs, PluginTensorDesc const*, void const* const* x,
                void* const* y, void*, cudaStream_t stream) noexcept override {
        int count = 1;
        for (int axis = 0; axis < inputs[0].dims.nbDims; ++axis) count *= inputs[0].dims.d[axis];
        if (inputs[0].type == DataType::kHALF) launch<__half>(x[0], y[0], count, stream);
        else launch<float>(x[0], y[0], count, stream);
        return cudaGetLastError();
    }

    bool supportsFormatCombination(int at, PluginTensorDesc const* all, int, int) noexcept override {
        bool const isFloat = all[at].type == DataType::kFLOAT || all[at].type == DataType::kHALF;
        return isFloat && all[at].type == all[0].type && all[at].format == TensorFormat::kLINEAR;
    }

    DimsExprs getOutputDimensions(int, DimsExprs const* x, int, IExprBuilder&) noexcept override {
        return x[0];
    }
    DataType getOutputDataType(int, DataType const* x, int) const noexcept override { return x[0]; }
    int getNbOutputs() const noexcept override { return 1; }
    void configurePlugin(DynamicPluginTensorDesc const*, int, DynamicPluginTensorDesc const*,
                         int) noexcept override {}
    size_t getWorkspaceSize(PluginTensorDesc const*, int, PluginTensorDesc const*,
                            int) const noexcept override { return 0; }
    size_t getSerializationSize() const noexcept override { return sizeof mSlowBits; }
    void serialize(void* to) const noexcept override { std::memcpy(to, &mSlowBits, sizeof(int)); }
    IPluginV2DynamicExt* clone() const noexcept override { return new Squash(*this); }
    int initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    char const* getPluginType() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    void setPluginNamespace(char const*) noexcept override {}
    char const* getPluginNamespace() const noexcept override { return ""; }

private:
    template <typename T>
    void launch(void const* x, void* y, int count, cudaStream_t stream) const {
        long long const cycles = 8 * sizeof(T) == mSlowBits ? 400000 : 0;
        squash<<<(count + 255) / 256, 256, 0, stream>>>(static_cast<T const*>(x),
                                                        static_cast<T*>(y), count, cycles);
    }

    int mSlowBits;
};

class SquashCreator : public IPluginCreator {
public:
    IPluginV2* createPlugin(char const*, PluginFieldCollection const* given) noexcept override {
        return new Squash(*static_cast<int const*>(given->fields[0].data));
    }
    IPluginV2* deserializePlugin(char const*, void const* from, size_t) noexcept override {
        int slowBits;
        std::memcpy(&slowBits, from, sizeof slowBits);
        return new Squash(slowBits);
    }
    PluginFieldCollection const* getFieldNames() noexcept override { return &mFields; }
    char const* getPluginName() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    void setPluginNamespace(char const*) noexcept override {}
    char const* getPluginNamespace() const noexcept override { return ""; }

private:
    PluginField mSlowBits{"slow_bits", nullptr, PluginFieldType::kINT32, 1};
    PluginFieldCollection mFields{1, &mSlowBits};
};

REGISTER_TENSORRT_PLUGIN(SquashCreator);
