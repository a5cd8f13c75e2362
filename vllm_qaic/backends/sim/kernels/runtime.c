// Offers the kernels to onnxruntime as custom operators.
//
// Its wheel ships no headers, so the little that is needed of its C interface is declared here.
// That interface is a table of functions which only ever grows at the end.
#include <stdlib.h>

#include "kernel.h"

extern const Kernel ATTENTION, CONVOLUTION, CROSS_ATTENTION, EXPERTS, LAYER_NORM,
    LINEAR, LOW_RANK, RECURRENCE, RMS_NORM, SWIGLU;
static const Kernel *const KERNELS[] = {
    &ATTENTION, &CONVOLUTION, &CROSS_ATTENTION, &EXPERTS, &LAYER_NORM,
    &LINEAR, &LOW_RANK, &RECURRENCE, &RMS_NORM, &SWIGLU};
enum { KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS };

enum { API_VERSION = 17, ANY_TYPE = 0, VARIADIC = 2 };
static void *const *api;
typedef void *Status;
#define API(place, ...) ((Status(*)(__VA_ARGS__))api[place])
#define CreateCustomOpDomain API(26, const char *, void **)
#define CustomOpDomain_Add API(27, void *, const void *)
#define AddCustomOpDomain API(28, void *, void *)
#define GetTensorMutableData API(51, void *, void **)
#define GetTensorElementType API(60, void *, int *)
#define GetDimensionsCount API(61, void *, size_t *)
#define GetDimensions API(62, void *, int64_t *, size_t)
#define GetTensorTypeAndShape API(65, void *, void **)
#define KernelInfoGetAttribute_float API(85, const void *, const char *, float *)
#define KernelContext_GetInputCount API(88, void *, size_t *)
#define KernelContext_GetInput API(90, void *, size_t, void **)
#define KernelContext_GetOutput API(91, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseTensorTypeAndShapeInfo ((void (*)(void *))api[99])
#define KernelContext_ParallelFor API(274, void *, void (*)(void *, size_t), size_t, size_t, void *)

// OrtCustomOp, and then the kernel that it stands for.
typedef struct {
    uint32_t version;
    void *create_v1, *name, *provider, *input_type, *input_count, *output_type, *output_count;
    void *compute_v1, *destroy, *input_kind, *output_kind, *input_memory;
    void *least_inputs, *inputs_alike, *least_outputs, *outputs_alike;
    void *create, *compute, *infer_shape, *first_version, *last_version;
    const Kernel *kernel;
} Operator;

typedef struct {
    const Kernel *kernel;
    float attributes[MAX_ATTRIBUTES];
} Node;

// Only a lack of memory can make these calls fail, and a kernel cannot go on without it.
static void require(bool done) {
    if (!done) abort();
}

float *output(const Call *call, int index, const Tensor *like, int64_t width) {
    Tensor result = *like;
    result.dims[result.rank - 1] = width;
    void *value;
    require(!KernelContext_GetOutput(call->context, index, result.dims, result.rank, &value));
    require(!GetTensorMutableData(value, &result.data));
    return result.data;
}

void parallel(const Call *call, void (*task)(void *, size_t), void *job, size_t count) {
    if (count == 1) task(job, 0);
    if (count > 1) require(!KernelContext_ParallelFor(call->context, task, count, 0, job));
}

void *scratch(Purpose purpose, size_t bytes) {
    static _Thread_local struct { void *data; size_t size; } held[PURPOSES];
    if (held[purpose].size < bytes) {
        free(held[purpose].data);
        held[purpose].size = CEIL_DIV(2 * bytes, 64) * 64;
        require((held[purpose].data = aligned_alloc(64, held[purpose].size)));
    }
    return held[purpose].data;
}

static void read_input(void *context, size_t index, Tensor *tensor) {
    void *value, *info;
    size_t rank;
    require(!KernelContext_GetInput(context, index, &value));
    require(!GetTensorMutableData(value, &tensor->data) && !GetTensorTypeAndShape(value, &info));
    require(!GetTensorElementType(info, &tensor->type) && !GetDimensionsCount(info, &rank));
    require(0 < rank && rank <= MAX_RANK && !GetDimensions(info, tensor->dims, rank));
    ReleaseTensorTypeAndShapeInfo(info);
    tensor->rank = rank, tensor->width = tensor->dims[rank - 1], tensor->rows = 1;
    for (size_t axis = 0; axis + 1 < rank; axis++) tensor->rows *= tensor->dims[axis];
}

static Status compute(const Node *node, void *context) {
    Call call = {.attributes = node->attributes, .context = context};
    require(!KernelContext_GetInputCount(context, &call.inputs) && call.inputs <= MAX_INPUTS);
    for (size_t index = 0; index < call.inputs; index++) read_input(context, index, &call.in[index]);
    node->kernel->run(&call);
    return NULL;
}

static Status create(const Operator *op, const void *given_api, const void *info, Node **made) {
    Node *node = *made = calloc(1, sizeof *node);
    require(node);
    node->kernel = op->kernel;
    Status status = NULL;
    for (int i = 0; i < MAX_ATTRIBUTES && op->kernel->attributes[i] && !status; i++)
        status = KernelInfoGetAttribute_float(info, op->kernel->attributes[i], &node->attributes[i]);
    return status;
}

// Every operator takes any number of inputs of any type, and gives any number of float32 outputs.
static const char *name(const Operator *op) { return op->kernel->name; }
static size_t zero(void) { return 0; }
static size_t one(void) { return 1; }
static int any_type(void) { return ANY_TYPE; }
static int float_type(void) { return FLOAT_TENSOR; }
static int variadic(void) { return VARIADIC; }

__attribute__((visibility("default"))) Status RegisterCustomOps(void *options, void *const *base) {
    static Operator operators[KERNEL_COUNT];
    api = ((void *const *(*)(uint32_t))base[0])(API_VERSION);
    void *domain;
    Status status = CreateCustomOpDomain("vllm_qaic.sim", &domain);
    for (int i = 0; i < KERNEL_COUNT && !status; i++) {
        operators[i] = (Operator){
            .version = API_VERSION, .kernel = KERNELS[i], .name = name, .provider = zero,
            .create = create, .compute = compute, .destroy = free, .input_memory = zero,
            .input_type = any_type, .input_count = one, .input_kind = variadic,
            .output_type = float_type, .output_count = one, .output_kind = variadic,
            .least_inputs = one, .inputs_alike = zero, .least_outputs = one, .outputs_alike = one,
        };
        status = CustomOpDomain_Add(domain, &operators[i]);
    }
    return status ? status : AddCustomOpDomain(options, domain);
}
