// Stand-ins for cuBLAS, cuDNN and NCCL. Each has one algorithm for everything, and that needs no workspace.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define HANDLE(name) int name(void **handle) { *handle = calloc(1, 8); return OK; }

enum { OK = 0 };

HANDLE(cublasCreate_v2) HANDLE(cublasLtCreate) HANDLE(cublasLtMatmulDescCreate) HANDLE(cublasLtMatrixLayoutCreate)
HANDLE(cublasLtMatmulPreferenceCreate) HANDLE(curandCreateGenerator)
HANDLE(cudnnCreate) HANDLE(cudnnCreateFilterDescriptor) HANDLE(cudnnCreateDropoutDescriptor)
HANDLE(cudnnCreateConvolutionDescriptor) HANDLE(cudnnCreatePoolingDescriptor) HANDLE(cudnnCreateActivationDescriptor)
HANDLE(cudnnCreateReduceTensorDescriptor)

int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return OK; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return OK; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int room, void *results, int *count) {
  memset(results, 0, 96);  // one cublasLtMatmulHeuristicResult_t
  *count = 1;
  return OK;
}

size_t cudnnGetVersion(void) { return 91002; }
size_t cudnnGetCudartVersion(void) { return 12050; }
int cudnnGetProperty(int which, int *value) { *value = (int[]){9, 10, 2}[which]; return OK; }
const char *cudnnGetErrorString(int status) { return "not supported by the stub GPU"; }
void cudnnGetLastErrorString(char *text) { *text = 0; }

HANDLE(ncclCommInitRank) HANDLE(ncclCommInitRankConfig)
int ncclGetVersion(int *version) { *version = 22707; return OK; }
int ncclGetUniqueId(char *id) { memset(id, 1, 128); return OK; }

// ONNX Runtime lists its kernels only if its TensorRT provider loads too.
#define ABSENT(name) void *name(void) { return NULL; }
ABSENT(createInferBuilder_INTERNAL) ABSENT(createInferRefitter_INTERNAL) ABSENT(createInferRuntime_INTERNAL)
ABSENT(createNvOnnxParser_INTERNAL) ABSENT(createNvOnnxParserRefitter_INTERNAL)
ABSENT(getInferLibVersion) ABSENT(getPluginRegistry)

#define NO_BYTES(name, ...) int name(__VA_ARGS__, size_t *size) { *size = 0; return OK; }
NO_BYTES(cudnnDropoutGetStatesSize, void *handle)
NO_BYTES(cudnnGetReductionIndicesSize, void *handle, void *reduction, void *x, void *y)
NO_BYTES(cudnnGetReductionWorkspaceSize, void *handle, void *reduction, void *x, void *y)
NO_BYTES(cudnnGetConvolutionForwardWorkspaceSize, void *handle, void *x, void *w, void *conv, void *y, int algorithm)
NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, void *handle, int mode, int ops, void *act, void *x)
NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, void *handle, int mode, int ops, void *x, void *z,
         void *y, void *scale, void *act)
NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, void *handle, int mode, int ops, void *x, void *y,
         void *dy, void *dz, void *dx, void *scale, void *act)

// ---- cuDNN's graph interface, through which both runtimes convolve

enum { TYPE_INT64 = 3, TYPE_INT32 = 23, TYPE_CHAR = 24 };
enum { HEURISTIC_RESULTS = 202, CONFIG_ENGINE = 300, PLAN_CONFIG = 401, ENGINE_COUNT = 802 };

int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = calloc(1, 8); return OK; }
int cudnnBackendDestroyDescriptor(void *descriptor) { free(descriptor); return OK; }

// There is one engine. Its numbers, the workspace among them, are zero; its lists are empty.
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values) {
  if (count) *count = type == TYPE_INT64 || name == HEURISTIC_RESULTS || name == CONFIG_ENGINE || name == PLAN_CONFIG;
  if (values && room && type == TYPE_INT64) *(int64_t *)values = name == ENGINE_COUNT;
  if (values && room && type == TYPE_INT32) *(int32_t *)values = 0;
  if (values && room && type == TYPE_CHAR) *(char *)values = 0;
  return OK;
}
