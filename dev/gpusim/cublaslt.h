// cuBLASLt's handle, heuristic and product, with the rules that NVIDIA documents for them. Descriptors need no GPU, so
// they stay with the real library, and are read back from it.
#pragma once

#include <cublasLt.h>

#include "gemm.h"
#include "runtime.h"

// A program that does not use cuBLASLt does not load it.
#pragma weak cublasLtMatmulDescGetAttribute
#pragma weak cublasLtMatrixLayoutGetAttribute
#pragma weak cublasLtMatmulPreferenceGetAttribute

#define ATTRIBUTE(name, Descriptor, Attribute, get)                                           \
    static u64 name(Descriptor descriptor, Attribute attribute, size_t bytes) {               \
        u64 value = 0;                                                                        \
        size_t written;                                                                       \
        if (get(descriptor, attribute, &value, bytes, &written))                              \
            fail("cuBLASLt was given a null or broken descriptor (attribute %d)", attribute); \
        return value;                                                                         \
    }
ATTRIBUTE(of_operation, cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, cublasLtMatmulDescGetAttribute)
ATTRIBUTE(of_layout, cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, cublasLtMatrixLayoutGetAttribute)
ATTRIBUTE(of_preference, cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t,
          cublasLtMatmulPreferenceGetAttribute)

typedef struct {
    s64 type, rows, columns, ld;
} Layout;

// All that an algorithm is chosen for.
typedef struct {
    Layout a, b, c, d;
    s64 transpose_a, transpose_b, compute, epilogue;
} Shape;

// What the heuristic hands out as a cublasLtMatmulAlgo_t.
typedef struct {
    u64 shape_hash, workspace_bytes;
    u32 alignments[5];  // that it assumes of A, B, C, D and the bias
} Algorithm;

static Layout read_layout(cublasLtMatrixLayout_t layout) {
    if (of_layout(layout, CUBLASLT_MATRIX_LAYOUT_ORDER, 4) != CUBLASLT_ORDER_COL ||
        of_layout(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 4) != 1)
        fail("cuBLASLt: only single matrices in column order are implemented");
    return (Layout){
        (s64)of_layout(layout, CUBLASLT_MATRIX_LAYOUT_TYPE, 4), (s64)of_layout(layout, CUBLASLT_MATRIX_LAYOUT_ROWS, 8),
        (s64)of_layout(layout, CUBLASLT_MATRIX_LAYOUT_COLS, 8), (s64)of_layout(layout, CUBLASLT_MATRIX_LAYOUT_LD, 8)};
}

static Shape read_shape(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                        cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d) {
    Shape s = {.a = read_layout(a), .b = read_layout(b), .c = read_layout(c), .d = read_layout(d)};
    s.transpose_a = of_operation(operation, CUBLASLT_MATMUL_DESC_TRANSA, 4) != CUBLAS_OP_N;
    s.transpose_b = of_operation(operation, CUBLASLT_MATMUL_DESC_TRANSB, 4) != CUBLAS_OP_N;
    s.compute = (s64)of_operation(operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, 4);
    s.epilogue = (s64)of_operation(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, 4);
    if (s.epilogue != CUBLASLT_EPILOGUE_DEFAULT && s.epilogue != CUBLASLT_EPILOGUE_BIAS)
        fail("cuBLASLt: epilogue %ld is not implemented", s.epilogue);
    if (s.compute != CUBLAS_COMPUTE_32F && s.compute != CUBLAS_COMPUTE_32F_PEDANTIC &&
        s.compute != CUBLAS_COMPUTE_32F_FAST_TF32)
        fail("cuBLASLt: compute type %ld is not implemented", s.compute);
    if (of_operation(operation, CUBLASLT_MATMUL_DESC_POINTER_MODE, 4) != CUBLASLT_POINTER_MODE_HOST)
        fail("cuBLASLt: only alpha and beta on the host are implemented");
    return s;
}

static u64 hash_of(const Shape* s) {
    u64 hash = 0;
    for (size_t i = 0; i < sizeof *s / sizeof(s64); i++) hash = next_random(&(u64){hash ^ ((const u64*)s)[i]});
    return hash;
}

static Type type_of(s64 type) {
    if (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF)
        fail("cuBLASLt: data type %ld is not implemented", type);
    return (Type){type == CUDA_R_16BF ? BFLOAT : FLOAT, type == CUDA_R_32F ? 4 : 2, false};
}

static Matrix matrix_of(const void* pointer, Layout l, bool transposed) {
    if (transposed) return (Matrix){pointer, {0}, type_of(l.type), l.columns, l.rows, l.ld, 1};
    return (Matrix){pointer, {0}, type_of(l.type), l.rows, l.columns, 1, l.ld};
}

static const void* bias_of(cublasLtMatmulDesc_t operation) {
    return as_pointer(of_operation(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8));
}

// The real library only returns the status. The reason saves a search.
#define REFUSE_IF(condition, status, ...) \
    if (condition) return say("cuBLASLt refuses: " __VA_ARGS__), CUBLAS_STATUS_##status

static cublasStatus_t check_types(const Shape* s, cublasLtMatmulDesc_t operation) {
    s32 bias_type = (s32)of_operation(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, 4);
    bool biased = s->epilogue == CUBLASLT_EPILOGUE_BIAS;
    REFUSE_IF(s->a.type != s->b.type, NOT_SUPPORTED, "A and B differ in type");
    REFUSE_IF(s->c.type != s->d.type, NOT_SUPPORTED, "C and D differ in type");
    REFUSE_IF(s->d.type != s->a.type && s->d.type != CUDA_R_32F, NOT_SUPPORTED, "D must have A's type, or fp32");
    REFUSE_IF(s->a.type == CUDA_R_16BF && settings.arch < 80, NOT_SUPPORTED, "bf16 needs sm_80");
    REFUSE_IF(s->compute == CUBLAS_COMPUTE_32F_FAST_TF32 && s->a.type != CUDA_R_32F, NOT_SUPPORTED,
              "TF32 needs fp32 inputs");
    REFUSE_IF(of_operation(operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE, 4) != CUDA_R_32F, NOT_SUPPORTED,
              "the scale type must be fp32");
    REFUSE_IF(biased && bias_type >= 0 && bias_type != 255 && bias_type != s->d.type, NOT_SUPPORTED,
              "the bias must have D's type");
    REFUSE_IF(biased != (bias_of(operation) != NULL), INVALID_VALUE,
              "a bias pointer and the BIAS epilogue need each other");
    for (int scale = CUBLASLT_MATMUL_DESC_A_SCALE_POINTER; scale <= CUBLASLT_MATMUL_DESC_D_SCALE_POINTER; scale++)
        REFUSE_IF(of_operation(operation, scale, 8), INVALID_VALUE, "scale pointers are for FP8");
    return CUBLAS_STATUS_SUCCESS;
}

static cublasStatus_t check_shape(const Shape* s, cublasLtMatmulDesc_t operation) {
    for (int i = 0; i < 4; i++) {
        Layout l = (Layout[]){s->a, s->b, s->c, s->d}[i];
        REFUSE_IF(l.rows < 1 || l.columns < 1 || l.rows > INT32_MAX || l.columns > INT32_MAX, INVALID_VALUE,
                  "%c is %ld x %ld", 'A' + i, l.rows, l.columns);
        REFUSE_IF(l.ld < l.rows && (i != 2 || l.ld), INVALID_VALUE, "%c has %ld rows and a leading dimension of %ld",
                  'A' + i, l.rows, l.ld);
    }
    Matrix a = matrix_of(NULL, s->a, s->transpose_a), b = matrix_of(NULL, s->b, s->transpose_b);
    REFUSE_IF(a.columns != b.rows || a.rows != s->d.rows || b.columns != s->d.columns, INVALID_VALUE,
              "%ld x %ld times %ld x %ld is not %ld x %ld", a.rows, a.columns, b.rows, b.columns, s->d.rows,
              s->d.columns);
    REFUSE_IF(s->c.rows != s->d.rows || s->c.columns != s->d.columns, INVALID_VALUE, "C and D differ in shape");
    return check_types(s, operation);
}

static u64 span_of(const Matrix* m) {
    return ((m->rows - 1) * m->down + (m->columns - 1) * m->across + 1) * m->type.bytes;
}

static bool spans_meet(const void* a, u64 a_bytes, const void* b, u64 b_bytes) {
    return a && b && (u64)a < (u64)b + b_bytes && (u64)b < (u64)a + a_bytes;
}

// Matrices with one leading dimension may lie in each other's gaps, as slices of one wider matrix do.
static bool overlaps(const Matrix* x, const Matrix* d) {
    if (!spans_meet(x->pointer, span_of(x), d->pointer, span_of(d))) return false;
    s64 pitch = d->across * d->type.bytes, run = (x->down == 1 ? x->rows : x->columns) * x->type.bytes;
    s64 start = (((const u8*)x->pointer - (const u8*)d->pointer) % pitch + pitch) % pitch;
    return MAX(x->down, x->across) * x->type.bytes != pitch || start < d->rows * d->type.bytes || start + run > pitch;
}

typedef struct {
    Product product;
    void* workspace;
    size_t workspace_bytes;
} Matmul;

static Range device_range(const void* pointer, u64 bytes, const char* name) {
    if (!allocation_near((u64)pointer))
        fail("%s is not device memory\n  %s", name, describe_address((u64)pointer).text);
    return range_at(pointer, bytes, name);
}

// Finds a matrix's bytes, and checks that those of an input have been written.
static void open_matrix(const Product* p, Matrix* m, const char* letter) {
    if (!m->pointer) return;
    Phrase name =
        phrase("cublasLtMatmul with m = %ld, n = %ld, k = %ld: %s", p->d.rows, p->d.columns, p->a.columns, letter);
    m->memory = device_range(m->pointer, span_of(m), name.text);
    if (m == &p->d || !m->memory.written) return;
    s64 runs = !m->across ? 1 : m->down == 1 ? m->columns : m->rows;
    s64 bytes = (m->down == 1 ? m->rows : m->columns) * m->type.bytes;
    for (s64 run = 0; run < runs; run++) {
        s64 start = run * MAX(m->down, m->across) * m->type.bytes;
        const u8* gap = memchr(m->memory.written + start, 0, bytes);
        if (gap && !settings.ignore_unwritten)
            fail("%s holds memory that was never written\n  %s", name.text,
                 describe_address((u64)m->pointer + (gap - m->memory.written)).text);
        for (s64 at = start; gap && at < start + bytes; at++) m->memory.data[at] |= ~m->memory.written[at];
    }
}

static void run_matmul(void* argument) {
    Matmul* call = argument;
    Product* p = &call->product;
    // What the workspace held is lost. Marking its ends shows that, for less than the cost of marking all of it.
    Range workspace = call->workspace_bytes
                          ? device_range(call->workspace, call->workspace_bytes, "cublasLtMatmul: the workspace")
                          : (Range){0};
    size_t end = MIN(call->workspace_bytes, 4096);
    if (workspace.written) memset(workspace.written, 0, end);
    if (workspace.written) memset(workspace.written + call->workspace_bytes - end, 0, end);
    open_matrix(p, &p->a, "A");
    open_matrix(p, &p->b, "B");
    open_matrix(p, &p->c, "C");
    open_matrix(p, &p->d, "D");
    open_matrix(p, &p->bias, "the bias");
    multiply(p);
}

static cublasStatus_t check_pointers(const Matmul* call, const Algorithm* algorithm) {
    const Product* p = &call->product;
    const Matrix* matrices[] = {&p->a, &p->b, &p->c, &p->d, &p->bias};
    const char* names[] = {"A", "B", "C", "D", "the bias"};
    REFUSE_IF((u64)call->workspace % 256, INVALID_VALUE, "the workspace is not aligned to 256 bytes");
    REFUSE_IF(call->workspace_bytes && !call->workspace, INVALID_VALUE, "the workspace has a size and no pointer");
    REFUSE_IF(call->workspace_bytes < algorithm->workspace_bytes, INVALID_VALUE,
              "the algorithm was promised a workspace of %lu bytes", algorithm->workspace_bytes);
    for (int i = 0; i < COUNT(matrices); i++) {
        const Matrix* m = matrices[i];
        u32 alignment = MAX(algorithm->alignments[i], m->type.bytes);
        bool in_place = m == &p->d || (m == &p->c && m->pointer == p->d.pointer && m->across == p->d.across);
        REFUSE_IF((u64)m->pointer % alignment, NOT_SUPPORTED,
                  "%s is not aligned to the %u bytes that the algorithm assumes", names[i], alignment);
        REFUSE_IF(!in_place && overlaps(m, &p->d), INVALID_VALUE, "D overlaps %s", names[i]);
        REFUSE_IF(spans_meet(m->pointer, span_of(m), call->workspace, call->workspace_bytes), INVALID_VALUE,
                  "the workspace overlaps %s", names[i]);
    }
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) {
    LOCK();
    if (!start_error) *lightHandle = zeroed(1);
    return start_error ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) {
    free(lightHandle);
    return CUBLAS_STATUS_SUCCESS;
}

// The algorithm that comes back is the most demanding that the preference allows.
EXPORT cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t operationDesc,
                                                     cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                                     cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                                     cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                                     cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                                     int* returnAlgoCount) {
    LOCK();
    REFUSE_IF(start_error || !lightHandle, NOT_INITIALIZED, "there is no handle");
    REFUSE_IF(requestedAlgoCount < 1, INVALID_VALUE, "no algorithm was asked for");
    log_event("\"type\": \"heuristic\"");
    *returnAlgoCount = 0;
    Shape s = read_shape(operationDesc, Adesc, Bdesc, Cdesc, Ddesc);
    cublasStatus_t status = check_shape(&s, operationDesc);
    if (status) return status;
    Algorithm algorithm = {hash_of(&s), of_preference(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8), {0}};
    for (int i = 0; i < 4; i++)
        algorithm.alignments[i] = of_preference(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i, 4);
    algorithm.alignments[4] = 1U << __builtin_ctzll((u64)bias_of(operationDesc) | 256);
    heuristicResultsArray[0] =
        (cublasLtMatmulHeuristicResult_t){.workspaceSize = algorithm.workspace_bytes, .wavesCount = 1};
    memcpy(&heuristicResultsArray[0].algo, &algorithm, sizeof algorithm);
    *returnAlgoCount = 1;
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasLtMatmul(cublasLtHandle_t lightHandle, cublasLtMatmulDesc_t computeDesc, const void* alpha,
                                     const void* A, cublasLtMatrixLayout_t Adesc, const void* B,
                                     cublasLtMatrixLayout_t Bdesc, const void* beta, const void* C,
                                     cublasLtMatrixLayout_t Cdesc, void* D, cublasLtMatrixLayout_t Ddesc,
                                     const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspaceSizeInBytes,
                                     cudaStream_t stream) {
    LOCK();
    REFUSE_IF(start_error || !lightHandle, NOT_INITIALIZED, "there is no handle");
    Shape s = read_shape(computeDesc, Adesc, Bdesc, Cdesc, Ddesc);
    cublasStatus_t status = check_shape(&s, computeDesc);
    if (status) return status;
    REFUSE_IF(!alpha || !beta || !A || !B || !D || (!C && *(const f32*)beta != 0), INVALID_VALUE, "a pointer is null");
    Algorithm algorithm = {.shape_hash = hash_of(&s)};
    if (algo) memcpy(&algorithm, algo, sizeof algorithm);
    REFUSE_IF(algorithm.shape_hash != hash_of(&s), NOT_SUPPORTED, "the algorithm was chosen for another shape");
    Matmul call = {.workspace = workspace, .workspace_bytes = workspaceSizeInBytes};
    Product* p = &call.product;
    *p = (Product){.a = matrix_of(A, s.a, s.transpose_a),
                   .b = matrix_of(B, s.b, !s.transpose_b),
                   .alpha = *(const f32*)alpha,
                   .beta = *(const f32*)beta};
    p->c = matrix_of(p->beta != 0 ? C : NULL, s.c, false);
    p->d = matrix_of(D, s.d, false);
    p->bias = matrix_of(bias_of(computeDesc), (Layout){s.d.type, s.d.rows, s.d.columns, 0}, false);
    status = check_pointers(&call, &algorithm);
    if (status) return status;
    s64 m = s.d.rows, n = s.d.columns, k = p->a.columns;
    s64 bytes =
        (m + n) * k * p->a.type.bytes + (m * n * (p->c.pointer ? 2 : 1) + (p->bias.pointer ? m : 0)) * p->d.type.bytes;
    log_event("\"type\": \"matmul\", \"m\": %ld, \"n\": %ld, \"k\": %ld, \"bytes\": %ld", m, n, k, bytes);
    enqueue(stream_of(stream), run_matmul, &call, sizeof call);
    return CUBLAS_STATUS_SUCCESS;
}
