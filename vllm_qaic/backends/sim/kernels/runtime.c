// Offers the kernels to onnxruntime as custom operators.
#include <stdlib.h>

#include "kernel.h"
#include "ort_api.h"

extern const Kernel ATTENTION, CONVOLUTION, CROSS_ATTENTION, RING_ATTENTION, PAGED_ATTENTION,
    EXPERTS, LAYER_NORM,
    LINEAR, LOW_RANK, RECURRENCE, RMS_NORM, SELECTIVE_SCAN, SWIGLU;
static const Kernel *const KERNELS[] = {
    &ATTENTION, &CONVOLUTION, &CROSS_ATTENTION, &RING_ATTENTION, &PAGED_ATTENTION,
    &EXPERTS, &LAYER_NORM,
    &LINEAR, &LOW_RANK, &RECURRENCE, &RMS_NORM, &SELECTIVE_SCAN, &SWIGLU};
enum { KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS };

static const OrtApi *api;

// A custom operator. `op` comes first, so onnxruntime's pointer to it is a pointer to the whole.
typedef struct {
    OrtCustomOp op;
    const Kernel *kernel;
} Operator;

// One node of a graph, with the values of its attributes.
typedef struct {
    const Kernel *kernel;
    float attributes[MAX_ATTRIBUTES];
} Node;

// Only a lack of memory can make these calls fail, and a kernel cannot go on without it.
static void require(bool done) {
    if (!done) abort();
}

static void check(OrtStatus *status) { require(!status); }

float *output(const Call *call, int index, const Tensor *like, int64_t width) {
    Tensor result = *like;
    result.dims[result.rank - 1] = width;
    OrtValue *value;
    check(api->KernelContext_GetOutput(call->context, index, result.dims, result.rank, &value));
    check(api->GetTensorMutableData(value, &result.data));
    return result.data;
}

void parallel(const Call *call, void (*task)(void *, size_t), void *job, size_t count) {
    if (count == 1) task(job, 0);
    if (count > 1) check(api->KernelContext_ParallelFor(call->context, task, count, 0, job));
}

void *scratch(Purpose purpose, size_t bytes) {
    static _Thread_local struct { void *data; size_t size; } held[PURPOSES];
    if (held[purpose].size < bytes) {
        free(held[purpose].data);
        held[purpose].size = CEIL_DIV(2 * bytes, 64) * 64;
        held[purpose].data = aligned_alloc(64, held[purpose].size);
        require(held[purpose].data);
    }
    return held[purpose].data;
}

static void read_input(OrtKernelContext *context, size_t index, Tensor *tensor) {
    const OrtValue *value;
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    size_t rank;
    check(api->KernelContext_GetInput(context, index, &value));
    // State is an input that kernels update in place.
    check(api->GetTensorMutableData((OrtValue *)value, &tensor->data));
    check(api->GetTensorTypeAndShape(value, &info));
    check(api->GetTensorElementType(info, &type));
    check(api->GetDimensionsCount(info, &rank));
    require(0 < rank && rank <= MAX_RANK);
    check(api->GetDimensions(info, tensor->dims, rank));
    api->ReleaseTensorTypeAndShapeInfo(info);
    tensor->type = type;
    tensor->rank = rank;
    tensor->width = tensor->dims[rank - 1];
    tensor->rows = 1;
    for (size_t axis = 0; axis + 1 < rank; axis++) tensor->rows *= tensor->dims[axis];
}

static OrtStatus *compute(void *created, OrtKernelContext *context) {
    const Node *node = created;
    Call call = {.attributes = node->attributes, .context = context};
    check(api->KernelContext_GetInputCount(context, &call.inputs));
    require(call.inputs <= MAX_INPUTS);
    for (size_t index = 0; index < call.inputs; index++) read_input(context, index, &call.in[index]);
    node->kernel->run(&call);
    return NULL;
}

static const Kernel *kernel_of(const OrtCustomOp *op) { return ((const Operator *)op)->kernel; }

static OrtStatus *create(const OrtCustomOp *op, const OrtApi *same_api, const OrtKernelInfo *info,
                         void **created) {
    Node *node = calloc(1, sizeof *node);
    require(node);
    node->kernel = kernel_of(op);
    *created = node;
    const char *const *names = node->kernel->attributes;
    for (int i = 0; i < MAX_ATTRIBUTES && names[i]; i++) {
        // The programs of earlier releases lack the newer attributes, for which 0 means off.
        OrtStatus *absent = api->KernelInfoGetAttribute_float(info, names[i], &node->attributes[i]);
        if (absent) api->ReleaseStatus(absent);
    }
    return NULL;
}

static const char *name(const OrtCustomOp *op) { return kernel_of(op)->name; }
static const char *cpu_provider(const OrtCustomOp *op) { return NULL; }
static size_t one_parameter(const OrtCustomOp *op) { return 1; }
static int at_least_one(const OrtCustomOp *op) { return 1; }
static int types_may_differ(const OrtCustomOp *op) { return false; }
static int types_are_alike(const OrtCustomOp *op) { return true; }
static OrtMemType default_memory(const OrtCustomOp *op, size_t index) { return OrtMemTypeDefault; }
static ONNXTensorElementDataType any_type(const OrtCustomOp *op, size_t index) {
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}
static ONNXTensorElementDataType float_type(const OrtCustomOp *op, size_t index) {
    return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
}
static OrtCustomOpInputOutputCharacteristic variadic(const OrtCustomOp *op, size_t index) {
    return INPUT_OUTPUT_VARIADIC;
}

// Every operator takes any number of inputs of any type, and gives any number of float32 outputs.
static const OrtCustomOp CUSTOM_OP = {
    .version = ORT_API_VERSION,
    .GetName = name,
    .GetExecutionProviderType = cpu_provider,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
    .KernelDestroy = free,
    .GetInputType = any_type,
    .GetInputTypeCount = one_parameter,
    .GetInputCharacteristic = variadic,
    .GetInputMemoryType = default_memory,
    .GetVariadicInputMinArity = at_least_one,
    .GetVariadicInputHomogeneity = types_may_differ,
    .GetOutputType = float_type,
    .GetOutputTypeCount = one_parameter,
    .GetOutputCharacteristic = variadic,
    .GetVariadicOutputMinArity = at_least_one,
    .GetVariadicOutputHomogeneity = types_are_alike,
};

// onnxruntime calls this when it loads the library.
__attribute__((visibility("default")))
OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static Operator operators[KERNEL_COUNT];
    api = base->GetApi(ORT_API_VERSION);
    OrtCustomOpDomain *domain;
    OrtStatus *status = api->CreateCustomOpDomain("vllm_qaic.sim", &domain);
    for (int i = 0; i < KERNEL_COUNT && !status; i++) {
        operators[i] = (Operator){CUSTOM_OP, KERNELS[i]};
        status = api->CustomOpDomain_Add(domain, &operators[i].op);
    }
    return status ? status : api->AddCustomOpDomain(options, domain);
}
