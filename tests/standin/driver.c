/* A stand-in for NVIDIA's driver, runtime and management libraries: one card that keeps accounts and computes nothing.
 *
 * Device memory is address space with no pages behind it, so the host crashes if it touches it, as on a GPU. Kernels
 * and copies do nothing, whatever is read back is 0, and an event holds the host's time.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <cuda.h>
#include <driver_types.h>

#define NAME "Stand-in for H100"
#define UUID "GPU-00000000-0000-0000-0000-000000000000"
#define VERSION 13000
#define CONTEXT_BYTES (512L << 20)
#define GRANULARITY (2L << 20)
#define MAX_PROCESSES 256
#define HANDLE ((void *)8) /* for objects with no state */

/* The driver and the runtime agree on these numbers. */
enum { OK = 0, INVALID = 1, FULL = 2, FORKED = 3, NO_DEVICE = 100, BAD_DEVICE = 101, NOT_SUPPORTED = 801 };

/* A function by its exact name and with only the parameters that it uses, whatever the headers declare. */
#define API(name, ...) int api_##name(__VA_ARGS__) __asm__(#name); int api_##name(__VA_ARGS__)
#define TRY(call) do { int error = (call); if (error) return last_error = error; } while (0)
#define IGNORE(name) API(name, void) { return OK; }
#define DO_NOTHING(name) API(name, void) { TRY(open_context()); return OK; }
#define ANSWER(name, type, value) API(name, type *out) { TRY(initialise()); *out = (value); return OK; }
#define CREATE(name) API(name, void **out) { TRY(open_context()); *out = HANDLE; return OK; }
#define LAUNCH(name) API(name, void) { TRY(open_context()); card->launches++; return OK; }

/* ---- The card: a file that every process maps. ---- */

static struct { _Atomic long capacity, peak, launches, held[MAX_PROCESSES]; } *card;
static int card_fd, slot = -1, initialised, forked, visible;
static __thread int last_error;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void after_fork(void) { forked = initialised; }

/* At load, so that a runner inherits the file from the template: its sandbox would not let it open it. */
__attribute__((constructor)) static void open_card(void) {
    card_fd = open(CARD_FILE, O_RDWR | O_CLOEXEC);
    card = mmap(0, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED, card_fd, 0);
    if (card == MAP_FAILED) card = 0;
    pthread_atfork(0, 0, after_fork);
}

/* A process locks its slot's byte. The kernel drops the lock when it dies, in any PID namespace. */
static struct flock lock_of(int index) { return (struct flock){.l_type = F_WRLCK, .l_start = index, .l_len = 1}; }

static int is_alive(int index) {
    struct flock lock = lock_of(index);
    return (index == slot && !forked) || (fcntl(card_fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK);
}

long standin_used(void) {
    long used = 0;
    for (int index = 0; index < MAX_PROCESSES; index++)
        if (card->held[index] && is_alive(index)) used += card->held[index];
    return used;
}

long standin_peak(void) { return card->peak; }
long standin_launches(void) { return card->launches; }
void standin_reset(long capacity) { card->capacity = capacity; card->launches = 0; card->peak = standin_used(); }

static int take(long bytes) {
    card->held[slot] += bytes;
    long used = standin_used(), peak = card->peak;
    if (used > card->capacity) { card->held[slot] -= bytes; return FULL; }
    while (used > peak && !atomic_compare_exchange_weak(&card->peak, &peak, used)) {}
    return OK;
}

static int initialise(void) {
    if (!initialised) {
        const char *ids = getenv("CUDA_VISIBLE_DEVICES");
        size_t length = ids ? strcspn(ids, ",") : 0;
        visible = !ids || (length == 1 && *ids == '0') || (length > 4 && !strncmp(ids, UUID, length));
        initialised = 1;
    }
    return forked ? FORKED : visible && card ? OK : NO_DEVICE;
}

static int has_context;

static int open_context(void) {
    int error = initialise();
    if (error || has_context) return error;
    pthread_mutex_lock(&mutex);
    for (int index = 0; slot < 0 && index < MAX_PROCESSES; index++) {
        struct flock lock = lock_of(index);
        if (fcntl(card_fd, F_SETLK, &lock) == 0) card->held[slot = index] = 0;
    }
    has_context = has_context || (slot >= 0 && take(CONTEXT_BYTES) == OK);
    pthread_mutex_unlock(&mutex);
    return has_context ? OK : FULL;
}

/* ---- Memory ---- */

typedef struct { long size; _Atomic int users; int imported; } Memory;
typedef struct Mapping { char *start; Memory *memory; struct Mapping *next; } Mapping;
static Mapping *mappings;

static Memory *new_memory(long size, int imported) {
    Memory *memory = malloc(sizeof *memory);
    *memory = (Memory){size, 1, imported};
    return memory;
}

static Mapping **find(const char *address) {
    Mapping **at = &mappings;
    while (*at && !((*at)->start <= address && address < (*at)->start + (*at)->memory->size)) at = &(*at)->next;
    return at;
}

static long mapped_size(const void *address) {
    pthread_mutex_lock(&mutex);
    Mapping *mapping = *find(address);
    long size = mapping ? mapping->memory->size : 0;
    pthread_mutex_unlock(&mutex);
    return size;
}

API(cuMemCreate, Memory **out, long size) {
    TRY(open_context());
    int error = size % GRANULARITY ? INVALID : take(size);
    if (!error) *out = new_memory(size, 0);
    return error;
}

API(cuMemRelease, Memory *memory) {
    TRY(open_context());
    if (--memory->users) return OK;
    if (!memory->imported) card->held[slot] -= memory->size;
    free(memory);
    return OK;
}

API(cuMemExportToShareableHandle, int *fd, Memory *memory) {
    TRY(open_context());
    return ftruncate(*fd = memfd_create("standin", MFD_CLOEXEC), memory->size) ? INVALID : OK;
}

API(cuMemImportFromShareableHandle, Memory **out, long fd) {
    TRY(open_context());
    struct stat file;
    if (fstat(fd, &file) || !file.st_size || file.st_size % GRANULARITY) return INVALID;
    *out = new_memory(file.st_size, 1);
    return OK;
}

/* The real driver aligns to 2 MB, so the spare part of the reservation is given back. */
API(cuMemAddressReserve, char **out, long size) {
    TRY(open_context());
    char *start = mmap(0, size + GRANULARITY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return FULL;
    long skipped = -(long)start & (GRANULARITY - 1);
    munmap(start, skipped);
    munmap(start + skipped + size, GRANULARITY - skipped);
    *out = start + skipped;
    return OK;
}

API(cuMemAddressFree, char *start, long size) { return mapped_size(start) || munmap(start, size) ? INVALID : OK; }

API(cuMemMap, char *start, long size, long offset, Memory *memory) {
    TRY(open_context());
    if (offset || size != memory->size || mapped_size(start)) return INVALID;
    Mapping *mapping = malloc(sizeof *mapping);
    pthread_mutex_lock(&mutex);
    *mapping = (Mapping){start, memory, mappings};
    mappings = mapping;
    memory->users++;
    pthread_mutex_unlock(&mutex);
    return OK;
}

API(cuMemUnmap, char *start, long size) {
    TRY(open_context());
    for (char *end = start + size; start < end;) {
        pthread_mutex_lock(&mutex);
        Mapping **at = find(start), *mapping = *at;
        if (mapping) *at = mapping->next;
        pthread_mutex_unlock(&mutex);
        if (!mapping) return INVALID;
        start += mapping->memory->size;
        api_cuMemRelease(mapping->memory);
        free(mapping);
    }
    return OK;
}

API(cudaMalloc, char **out, long size) {
    Memory *memory;
    size = (size + GRANULARITY - 1) & -GRANULARITY;
    if (!size) return *out = 0, OK;
    TRY(api_cuMemCreate(&memory, size));
    TRY(api_cuMemAddressReserve(out, size));
    TRY(api_cuMemMap(*out, size, 0, memory));
    return api_cuMemRelease(memory);
}

API(cudaFree, char *start) {
    TRY(open_context());
    if (!start) return OK;
    long size = mapped_size(start);
    TRY(size ? api_cuMemUnmap(start, size) : INVALID);
    return api_cuMemAddressFree(start, size);
}

API(cudaMemGetInfo, long *left, long *total) {
    TRY(open_context());
    *total = card->capacity, *left = *total - standin_used();
    return OK;
}

API(cudaMemcpy, void *to, const void *from, size_t size) {
    TRY(open_context());
    if (mapped_size(to)) return OK;
    mapped_size(from) ? memset(to, 0, size) : memmove(to, from, size);
    return OK;
}

API(cudaPointerGetAttributes, struct cudaPointerAttributes *out, void *address) {
    TRY(initialise());
    *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = -2};
    if (mapped_size(address)) *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeDevice, .devicePointer = address};
    return OK;
}

/* Triton's launcher asks this of every pointer, and so refuses a CPU tensor. */
API(cuPointerGetAttribute, void **out, int attribute, void *address) {
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return NOT_SUPPORTED;
    return mapped_size(*out = address) ? OK : INVALID;
}

API(cudaMemcpyAsync, void *to, const void *from, size_t size) { return api_cudaMemcpy(to, from, size); }
API(cuMemGetInfo_v2, long *left, long *total) { return api_cudaMemGetInfo(left, total); }
API(cudaHostAlloc, void **out, size_t size) { TRY(open_context()); return posix_memalign(out, 4096, size) ? FULL : OK; }
API(cudaFreeHost, void *start) { return free(start), OK; }
ANSWER(cuMemGetAllocationGranularity, long, GRANULARITY)
DO_NOTHING(cuMemSetAccess) DO_NOTHING(cudaMemset) DO_NOTHING(cudaMemsetAsync) DO_NOTHING(cudaMemcpy2DAsync)
DO_NOTHING(cudaHostRegister) DO_NOTHING(cudaHostUnregister)

/* ---- The device, with an H100's figures ---- */

API(cudaGetDeviceProperties, struct cudaDeviceProp *out, int device) {
    TRY(initialise());
    TRY(device ? BAD_DEVICE : OK);
    *out = (struct cudaDeviceProp){
        .name = NAME, .totalGlobalMem = card->capacity, .major = 9, .multiProcessorCount = 132, .warpSize = 32,
        .sharedMemPerBlock = 48 << 10, .sharedMemPerBlockOptin = 227 << 10, .sharedMemPerMultiprocessor = 228 << 10,
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}, .unifiedAddressing = 1,
    };
    return OK;
}

API(cuDeviceGetAttribute, int *out, int attribute, int device) {
    struct cudaDeviceProp p;
    TRY(api_cudaGetDeviceProperties(&p, device));
#define IS(name, value) attribute == CU_DEVICE_ATTRIBUTE_##name ? (int)(value):
    *out = IS(COMPUTE_CAPABILITY_MAJOR, p.major) IS(MULTIPROCESSOR_COUNT, p.multiProcessorCount) IS(WARP_SIZE, p.warpSize)
        IS(MAX_SHARED_MEMORY_PER_BLOCK, p.sharedMemPerBlock) IS(MAX_REGISTERS_PER_BLOCK, p.regsPerBlock)
        IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, p.sharedMemPerBlockOptin) IS(L2_CACHE_SIZE, p.l2CacheSize)
        IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, p.sharedMemPerMultiprocessor) IS(MAX_GRID_DIM_X, p.maxGridSize[0])
        IS(MAX_THREADS_PER_BLOCK, p.maxThreadsPerBlock) IS(MAX_THREADS_PER_MULTIPROCESSOR, p.maxThreadsPerMultiProcessor)
        IS(GLOBAL_MEMORY_BUS_WIDTH, p.memoryBusWidth) IS(CLOCK_RATE, 1980000) IS(MEMORY_CLOCK_RATE, 2619000)
        IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1) IS(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1) 0;
    return OK;
}

API(cudaDeviceGetAttribute, int *out, int attribute, int device) { return api_cuDeviceGetAttribute(out, attribute, device); }
API(cuDeviceGetUuid_v2, char *out) { TRY(initialise()); return memset(out, 0, 16), OK; }
API(cuInit, void) { return initialise(); }
API(cudaSetDevice, int device) { TRY(device ? BAD_DEVICE : open_context()); return OK; }
API(cuDevicePrimaryCtxGetState, int device, int *flags, int *active) { return *flags = 0, *active = has_context, OK; }
API(cuDriverGetVersion, int *out) { return *out = VERSION, OK; }
API(cudaDriverGetVersion, int *out) { return *out = VERSION, OK; }
API(cudaRuntimeGetVersion, int *out) { return *out = VERSION, OK; }
ANSWER(cudaGetDeviceCount, int, 1) ANSWER(cuDeviceGetCount, int, 1) ANSWER(cudaGetDevice, int, 0)
ANSWER(cuDeviceGet, int, 0) ANSWER(cuCtxGetDevice, int, 0) ANSWER(cuCtxGetCurrent, void *, has_context ? HANDLE : 0)
CREATE(cuDevicePrimaryCtxRetain) DO_NOTHING(cuCtxSetCurrent) DO_NOTHING(cuCtxSynchronize) DO_NOTHING(cudaDeviceSynchronize)
ANSWER(cuCtxGetLimit, long, 0) DO_NOTHING(cuCtxSetLimit)

API(cudaGetLastError, void) { int error = last_error; return last_error = OK, error; }
API(cudaPeekAtLastError, void) { return last_error; }

const char *cudaGetErrorString(int error) {
    return error == FULL ? "out of memory" : error == FORKED ? "initialization error" : error == INVALID ? "invalid argument"
        : error == NO_DEVICE ? "no CUDA-capable device is detected" : error == BAD_DEVICE ? "invalid device ordinal"
        : error ? "the stand-in driver lacks this call" : "no error";
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
API(cuGetErrorString, int error, const char **out) { return *out = cudaGetErrorString(error), OK; }

/* ---- Streams and events ---- */

API(cudaStreamCreateWithPriority, void **out) { TRY(open_context()); return *out = malloc(1), OK; }
API(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) { return *least = 0, *greatest = -5, OK; }
API(cudaStreamGetPriority, void *stream, int *out) { return *out = 0, OK; }
API(cudaStreamIsCapturing, void *stream, int *out) { return *out = cudaStreamCaptureStatusNone, OK; }
API(cudaStreamGetCaptureInfo, void *stream, int *out) { return *out = cudaStreamCaptureStatusNone, OK; }
API(cudaStreamBeginCapture, void) { return last_error = NOT_SUPPORTED; }
API(cudaEventCreateWithFlags, double **out) { TRY(open_context()); return *out = calloc(1, sizeof **out), OK; }
API(cudaEventCreate, double **out) { return api_cudaEventCreateWithFlags(out); }
API(cudaEventDestroy, double *event) { return free(event), OK; }
API(cudaEventElapsedTime, float *out, double *start, double *end) { return *out = *end - *start, OK; }

API(cudaEventRecord, double *event) {
    TRY(open_context());
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6, OK;
}

API(cudaEventRecordWithFlags, double *event) { return api_cudaEventRecord(event); }
DO_NOTHING(cudaEventQuery) DO_NOTHING(cudaEventSynchronize) DO_NOTHING(cudaStreamQuery) DO_NOTHING(cudaStreamWaitEvent)
DO_NOTHING(cudaStreamSynchronize) IGNORE(cudaThreadExchangeStreamCaptureMode)

/* ---- Kernels ---- */

API(cuFuncGetAttribute, int *out, int attribute) {
    *out = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
    return OK;
}

API(cudaFuncGetAttributes, struct cudaFuncAttributes *out) {
    *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
    return OK;
}

LAUNCH(__cudaLaunchKernel) LAUNCH(cudaLaunchKernel) LAUNCH(cudaLaunchKernelExC) LAUNCH(cuLaunchKernel) LAUNCH(cuLaunchKernelEx)
IGNORE(__cudaPushCallConfiguration) IGNORE(__cudaPopCallConfiguration) IGNORE(__cudaGetKernel)
IGNORE(__cudaRegisterFatBinary) IGNORE(__cudaRegisterFatBinaryEnd) IGNORE(__cudaUnregisterFatBinary)
IGNORE(__cudaRegisterFunction) IGNORE(__cudaRegisterVar)
CREATE(cuModuleLoad) CREATE(cuModuleLoadData) CREATE(cuModuleLoadDataEx) CREATE(cuModuleGetFunction) IGNORE(cuModuleUnload)
DO_NOTHING(cuFuncSetAttribute) DO_NOTHING(cudaFuncSetAttribute) DO_NOTHING(cuFuncSetCacheConfig)
DO_NOTHING(cuTensorMapEncodeTiled) ANSWER(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

/* ---- cuBLAS ---- */

API(cublasLtMatmulAlgoGetHeuristic, void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
    int wanted, void *results, int *found) { return *found = 1, OK; }
API(cublasGetMathMode, void *handle, int *out) { return *out = 0, OK; }
API(cublasGetPointerMode_v2, void *handle, int *out) { return *out = 0, OK; }
CREATE(cublasCreate_v2) IGNORE(cublasDestroy_v2) IGNORE(cublasSetStream_v2) IGNORE(cublasSetWorkspace_v2)
IGNORE(cublasSetMathMode) IGNORE(cublasSetPointerMode_v2)
#define BLAS(type) LAUNCH(cublas##type##gemm_v2) LAUNCH(cublas##type##gemmStridedBatched) \
    LAUNCH(cublas##type##gemv_v2) LAUNCH(cublas##type##dot_v2)
BLAS(S) BLAS(D) LAUNCH(cublasSgemmEx) LAUNCH(cublasGemmEx) LAUNCH(cublasGemmStridedBatchedEx) LAUNCH(cublasDotEx)
#define DESCRIPTOR(name) CREATE(name##Create) IGNORE(name##SetAttribute) IGNORE(name##Destroy)
DESCRIPTOR(cublasLtMatmulDesc) DESCRIPTOR(cublasLtMatmulPreference) DESCRIPTOR(cublasLtMatrixLayout) LAUNCH(cublasLtMatmul)

/* ---- cuDNN: one engine for every convolution, which needs no workspace ---- */

API(cudnnBackendGetAttribute, void *descriptor, int attribute, int type, long wanted, long *count, long *values) {
    enum { TYPE_INT64 = 3, ENGINEHEUR_RESULTS = 202 };
    if (type == TYPE_INT64 && wanted && values) *values = 0;
    if (count) *count = attribute == ENGINEHEUR_RESULTS;
    return OK;
}

API(cudnnBackendCreateDescriptor, int type, void **out) { return *out = HANDLE, OK; }
#define NO_SPACE(name, ...) API(name, __VA_ARGS__, long *out) { return *out = 0, OK; }
NO_SPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, long a, long b, long c, long d, long e, long f, long g, long h)
NO_SPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, long a, long b, long c, long d, long e)
CREATE(cudnnCreate) IGNORE(cudnnSetStream) IGNORE(cudnnBackendSetAttribute) IGNORE(cudnnBackendFinalize)
IGNORE(cudnnBackendDestroyDescriptor) LAUNCH(cudnnBackendExecute)
LAUNCH(cudnnBatchNormalizationForwardInference) LAUNCH(cudnnBatchNormalizationForwardTrainingEx)
API(cudnnCreateDropoutDescriptor, void) { return 3000; } /* not supported: a recurrent layer's first call */

/* ---- NVML, which does not initialise CUDA ---- */

#define NVML_NOT_SUPPORTED(name) API(name, void) { return 3; }
API(nvmlDeviceGetCount_v2, int *out) { return *out = 1, OK; }
API(nvmlDeviceGetHandleByIndex_v2, int index, void **out) { return *out = HANDLE, index ? 2 : OK; }
API(nvmlDeviceGetHandleByPciBusId_v2, const char *id, void **out) { return *out = HANDLE, OK; }
API(nvmlDeviceGetUUID, void *device, char *out, int size) { return snprintf(out, size, UUID), OK; }
API(nvmlDeviceGetComputeRunningProcesses, void *device, int *count) { return *count = 0, OK; }
API(nvmlSystemGetCudaDriverVersion_v2, int *out) { return *out = VERSION, OK; }
IGNORE(nvmlInit) IGNORE(nvmlInit_v2) IGNORE(nvmlInitWithFlags) IGNORE(nvmlShutdown)
NVML_NOT_SUPPORTED(nvmlDeviceGetNvLinkRemoteDeviceType) NVML_NOT_SUPPORTED(nvmlDeviceGetNvLinkRemotePciInfo_v2)

/* ---- Looking a call up by its name. One that is not above fails when it is made. ---- */

static int not_supported(void) { return NOT_SUPPORTED; }
API(cuGetExportTable, void) { return NOT_SUPPORTED; } /* NVRTC asks for the driver's private calls, and can do without */

API(cuGetProcAddress_v2, const char *name, void **out, int version, long flags, int *status) {
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    *out = dlsym(self, second) ?: dlsym(self, name) ?: (void *)not_supported;
    if (status) *status = CU_GET_PROC_ADDRESS_SUCCESS;
    return OK;
}

API(cudaGetDriverEntryPointByVersion, const char *name, void **out, int version, long flags, int *status) {
    return api_cuGetProcAddress_v2(name, out, version, flags, status);
}
