// A stand-in for the CUDA driver and runtime: like cards, whose memory is counted and whose kernels do nothing.
// Every call finishes before it returns. run.py adds a function that returns success for each name not here.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define ALSO(name, original) extern __typeof__(original) name __attribute__((alias(#original)));
#define ANSWER(name, type, value) int name(type *answer) { *answer = (type)(value); return OK; }
#define HANDLE(name) ANSWER(name, void *, calloc(1, 8))

enum { OK = 0, OUT_OF_MEMORY = 2, DEVICE_TO_HOST = 2, PAGE = 4096, LARGEST_COPY = 1 << 20, MOST_CARDS = 8 };
enum { LOGGED = 1 << 20 };

static size_t setting(const char *name) { return strtoull(getenv(name), NULL, 10); }

// ---- The card. The numbers are those of CUdevice_attribute, which cudaDeviceAttr shares.

enum { THREADS_PER_BLOCK = 1, SHARED_PER_BLOCK = 8, WARP = 10, REGISTERS = 12, PROCESSORS = 16, L2 = 38,
       THREADS_PER_PROCESSOR = 39, MAJOR = 75, MINOR = 76, SHARED_PER_PROCESSOR = 81, SHARED_OPT_IN = 97 };

static int attribute(int which) {
  int ampere = setting("STUB_GPU_CAPABILITY") >= 80;
  switch (which) {
    case THREADS_PER_BLOCK: case 2: case 3: return 1024;  // and the limits of a block
    case 4: return 64;
    case 5: return INT32_MAX;  // the limits of a grid
    case 6: case 7: return 65535;
    case SHARED_PER_BLOCK: return 48 << 10;
    case WARP: return 32;
    case REGISTERS: case 82: return 65536;
    case 13: case 36: return 1500000;  // clocks, in kHz
    case PROCESSORS: return setting("STUB_GPU_PROCESSORS");
    case 37: return 256;  // the memory bus
    case L2: return 4 << 20;
    case THREADS_PER_PROCESSOR: return ampere ? 2048 : 1024;
    case 41: case 102: return 1;  // unified addressing, virtual memory management
    case MAJOR: return setting("STUB_GPU_CAPABILITY") / 10;
    case MINOR: return setting("STUB_GPU_CAPABILITY") % 10;
    case SHARED_PER_PROCESSOR: case SHARED_OPT_IN: return (ampere ? 163 : 64) << 10;
    case 106: return 16;  // blocks on a processor
    default: return 0;
  }
}

int cuDeviceGetAttribute(int *answer, int which) { *answer = attribute(which); return OK; }
ALSO(cudaDeviceGetAttribute, cuDeviceGetAttribute)
int cuDeviceGetName(char *name, int room) { snprintf(name, room, "%s", getenv("STUB_GPU_NAME")); return OK; }
int cuDeviceGetPCIBusId(char *name, int room, int card) { snprintf(name, room, "0000:00:%02x.0", 4 + card); return OK; }
ALSO(cudaDeviceGetPCIBusId, cuDeviceGetPCIBusId)

// Where cudaDeviceProp keeps the fields that moved between CUDA 12 and 13.
typedef struct { int size, processors, l2, threads, shared, shared_opt_in; } Layout;

static int describe(char *card, Layout at) {
  memset(card, 0, at.size);
  cuDeviceGetName(card, 256);
  *(size_t *)(card + 288) = setting("STUB_GPU_BYTES");
  *(size_t *)(card + 296) = attribute(SHARED_PER_BLOCK);
  *(int *)(card + 304) = attribute(REGISTERS);
  *(int *)(card + 308) = attribute(WARP);
  for (int limit = 0; limit < 7; limit++) ((int *)(card + 320))[limit] = attribute(THREADS_PER_BLOCK + limit);
  *(int *)(card + 360) = attribute(MAJOR);
  *(int *)(card + 364) = attribute(MINOR);
  *(int *)(card + at.processors) = attribute(PROCESSORS);
  *(int *)(card + at.l2) = attribute(L2);
  *(int *)(card + at.threads) = attribute(THREADS_PER_PROCESSOR);
  *(size_t *)(card + at.shared) = attribute(SHARED_PER_PROCESSOR);
  *(size_t *)(card + at.shared_opt_in) = attribute(SHARED_OPT_IN);
  return OK;
}

int cudaGetDeviceProperties_v2(char *card) { return describe(card, (Layout){1032, 388, 616, 624, 640, 696}); }
int cudaGetDeviceProperties(char *card) { return describe(card, (Layout){1008, 384, 596, 604, 624, 672}); }

static __thread int current;  // the card that this thread works on

ANSWER(cuDeviceGetCount, int, setting("STUB_GPU_CARDS")) ALSO(cudaGetDeviceCount, cuDeviceGetCount)
ANSWER(cudaGetDevice, int, current) ALSO(cuCtxGetDevice, cudaGetDevice)
int cudaSetDevice(int card) { current = card; return OK; }
int cuDeviceGet(int *answer, int card) { *answer = card; return OK; }
ANSWER(cuDeviceCanAccessPeer, int, 0) ALSO(cudaDeviceCanAccessPeer, cuDeviceCanAccessPeer)
ANSWER(cuDriverGetVersion, int, 13000) ANSWER(cudaDriverGetVersion, int, 13000)
ANSWER(cudaRuntimeGetVersion, int, 12050)
ANSWER(cuDeviceTotalMem_v2, size_t, setting("STUB_GPU_BYTES"))

int nvmlSystemGetDriverVersion(char *text, unsigned room) { snprintf(text, room, "580.65.06"); return OK; }
int nvmlDeviceGetFieldValues(void *card, int count, unsigned *field) {  // the number of NVLinks: an unsigned zero
  field[6] = 1;
  field[7] = field[8] = 0;
  return OK;
}

const char *cudaGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : "stub GPU error"; }
ALSO(cudaGetErrorName, cudaGetErrorString)
int cuGetErrorString(int status, const char **text) { *text = cudaGetErrorString(status); return OK; }
int cuGetErrorName(int status, const char **name) {
  *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN";
  return OK;
}

// ---- Contexts, streams and events

static char contexts[MOST_CARDS];
ANSWER(cuCtxGetCurrent, void *, contexts + current)
int cuDevicePrimaryCtxRetain(char **context, int card) { *context = contexts + card; return OK; }
int cuCtxSetCurrent(char *context) { return context ? cudaSetDevice(context - contexts) : OK; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = *active = 0; return OK; }
HANDLE(cuStreamCreate) HANDLE(cuStreamCreateWithPriority) HANDLE(cuEventCreate)
HANDLE(cudaStreamCreate) HANDLE(cudaStreamCreateWithFlags) HANDLE(cudaStreamCreateWithPriority)
HANDLE(cudaEventCreate) HANDLE(cudaEventCreateWithFlags)
ANSWER(cuEventElapsedTime, float, 1) ANSWER(cudaEventElapsedTime, float, 1)
int cuStreamIsCapturing(void *stream, int *capturing) { *capturing = 0; return OK; }
ALSO(cudaStreamIsCapturing, cuStreamIsCapturing)
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { function(data); return OK; }
ALSO(cudaLaunchHostFunc, cuLaunchHostFunc)

// ---- Memory. A block is its own mapping, which takes no RAM until it is written; a page in front describes it.

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
typedef struct { size_t size; int card; } Header;
size_t stub_gpu_held[MOST_CARDS], stub_gpu_peak[MOST_CARDS];
long stub_gpu_log[LOGGED], stub_gpu_logged;  // the first card's requests, and as negative sizes its releases

int cuMemHostAlloc(char **block, size_t size) {
  char *start = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return OUT_OF_MEMORY;
  madvise(start, PAGE + size, MADV_NOHUGEPAGE);
  *(Header *)start = (Header){size, current};
  *block = start + PAGE;
  return OK;
}

int cuMemFreeHost(char *block) {
  if (block) munmap(block - PAGE, PAGE + ((Header *)(block - PAGE))->size);
  return OK;
}

static int change(int card, long size) {
  pthread_mutex_lock(&lock);
  int fits = size <= (long)(setting("STUB_GPU_FREE_BYTES") - stub_gpu_held[card]);
  if (fits) stub_gpu_held[card] += size;
  if (fits && !card && stub_gpu_logged < LOGGED) stub_gpu_log[stub_gpu_logged++] = size;
  if (stub_gpu_held[card] > stub_gpu_peak[card]) stub_gpu_peak[card] = stub_gpu_held[card];
  pthread_mutex_unlock(&lock);
  return fits ? OK : OUT_OF_MEMORY;
}

int cuMemAlloc_v2(char **block, size_t size) { return change(current, size) ?: cuMemHostAlloc(block, size); }

int cuMemFree_v2(char *block) {
  if (block) change(((Header *)(block - PAGE))->card, -((Header *)(block - PAGE))->size);
  return cuMemFreeHost(block);
}

// Virtual memory management: the addresses are the mapping, and a handle describes the memory behind them.
ANSWER(cuMemGetAllocationGranularity, size_t, 2 << 20)
ALSO(cuMemAddressReserve, cuMemHostAlloc) ALSO(cuMemAddressFree, cuMemFreeHost)
int cuMemCreate(Header **handle, size_t size, int *properties) {
  *(*handle = malloc(sizeof(Header))) = (Header){size, properties[3]};  // location.id
  return change((*handle)->card, size);
}
int cuMemRelease(Header *handle) { return change(handle->card, -handle->size); }

int cuMemGetInfo_v2(size_t *available, size_t *total) {
  *available = setting("STUB_GPU_FREE_BYTES") - stub_gpu_held[current];
  return cuDeviceTotalMem_v2(total);
}

int cuPointerGetAttribute(void *answer, int which) {
  enum { CONTEXT = 1, DEVICE_ORDINAL = 9 };
  if (which == CONTEXT) *(void **)answer = contexts + current;
  if (which == DEVICE_ORDINAL) *(int *)answer = current;
  return OK;
}

// With cudaFree, the pair that ONNX Runtime takes in place of its arena.
void *stub_gpu_allocate(size_t size) {
  char *block = NULL;
  cuMemAlloc_v2(&block, size);
  return block;
}

ALSO(cudaMalloc, cuMemAlloc_v2) ALSO(cudaFree, cuMemFree_v2) ALSO(cudaMemGetInfo, cuMemGetInfo_v2)
ALSO(cudaHostAlloc, cuMemHostAlloc) ALSO(cudaMallocHost, cuMemHostAlloc) ALSO(cudaFreeHost, cuMemFreeHost)

// Shapes and flags must arrive. Weights and activations need not, and would fill the RAM.
static int copy(void *to, const void *from, size_t size) {
  if (size <= LARGEST_COPY) memmove(to, from, size);
  return OK;
}

// What the host reads back is stale unless it was only copied there, so the meters report how often that happens.
_Atomic long stub_gpu_reads;

int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) {
  stub_gpu_reads++;
  return copy(to, from, size);
}

int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
  return (direction == DEVICE_TO_HOST ? cuMemcpyDtoH_v2 : copy)(to, from, size);
}

int cudaMemset(void *to, int value, size_t size) {
  if (size <= LARGEST_COPY) memset(to, value, size);
  return OK;
}

ALSO(cudaMemcpyAsync, cudaMemcpy) ALSO(cuMemcpyDtoHAsync_v2, cuMemcpyDtoH_v2) ALSO(cuMemcpyAsync, copy)
ALSO(cuMemcpyHtoD_v2, copy) ALSO(cuMemcpyHtoDAsync_v2, copy)
ALSO(cuMemcpyDtoD_v2, copy) ALSO(cuMemcpyDtoDAsync_v2, copy)
int cuMemcpyPeerAsync(void *to, void *there, void *from, void *here, size_t size) { return copy(to, from, size); }
ALSO(cudaMemsetAsync, cudaMemset) ALSO(cuMemsetD8_v2, cudaMemset) ALSO(cuMemsetD8Async, cudaMemset)

// ---- Kernels

HANDLE(cuModuleLoadData) HANDLE(cuModuleLoadDataEx) HANDLE(cuModuleLoadFatBinary)
HANDLE(cudaGetFuncBySymbol) HANDLE(__cudaGetKernel)
void *__cudaRegisterFatBinary(void) { return contexts; }
int cuModuleGetFunction(void **kernel, void *module) { *kernel = module; return OK; }

ANSWER(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWER(cuFuncGetAttribute, int, 32)

int cudaFuncGetAttributes(char *kernel) {
  memset(kernel, 0, 56);
  *(int *)(kernel + 24) = attribute(THREADS_PER_BLOCK);
  *(int *)(kernel + 32) = *(int *)(kernel + 36) = setting("STUB_GPU_CAPABILITY");  // CUB picks its tiles by these
  return OK;
}

// One kernel does compute: TensorFlow's LogicalAnd of two scalars, which decides whether a while loop goes on.
// It has no name of its own, so the caller sets this flag and then runs it once.
int stub_gpu_next_is_and;

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared, void *stream, char ***arguments) {
  enum { COUNT = 0, LEFT = 2, RIGHT = 5, RESULT = 10 };
  static void *logical_and[MOST_CARDS];
  if (stub_gpu_next_is_and) logical_and[current] = kernel;
  stub_gpu_next_is_and = 0;
  if (kernel == logical_and[current] && *(int64_t *)arguments[COUNT] == 1) {
    **arguments[RESULT] = **arguments[LEFT] && **arguments[RIGHT];
    stub_gpu_reads--;  // this result is true to life
  }
  return OK;
}
