// Launches and tensor maps, through the driver alone. The numbers are those of cuda.h.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

enum { MOST_DEVICES = 64, MOST_RANK = 5 };
enum { FUNCTION_SHARED_BYTES = 8, FUNCTION_ANY_CLUSTER = 14 };
enum { LAUNCH_COOPERATIVE = 2, LAUNCH_CLUSTER = 4, LAUNCH_DEPENDENT = 6 };

typedef struct { int32_t id, padding; uint32_t values[16]; } Attribute;
typedef struct {
  uint32_t grid[3], block[3], shared_bytes;
  void *stream;
  Attribute *attributes;
  uint32_t attribute_count;
} Launch;

static struct {
  int (*cuGetErrorName)(int, const char **);
  int (*cuGetErrorString)(int, const char **);
  int (*cuDevicePrimaryCtxRetain)(void **, int);
  int (*cuCtxGetCurrent)(void **);
  int (*cuCtxSetCurrent)(void *);
  int (*cuModuleLoadData)(void **, const void *);
  int (*cuModuleGetFunction)(void **, void *, const char *);
  int (*cuFuncSetAttribute)(void *, int, int);
  int (*cuLaunchKernelEx)(const Launch *, void *, void **, void **);
  int (*cuTensorMapEncodeTiled)(void *, int, uint32_t, void *, const uint64_t *, const uint64_t *,
                                const uint32_t *, const uint32_t *, int, int, int, int);
} driver;

typedef struct Kernel {
  Callee callee;
  struct Kernel *next;
  Cubin *cubin;
  const char *name, *arguments, *launch;  // as `cubins.DeviceKernel` spells them
  void *functions[MOST_DEVICES];
  uint32_t allowed_bytes[MOST_DEVICES];
} Kernel;

struct Cubin { const void *image; Kernel *kernels; void *modules[MOST_DEVICES]; };

static void *contexts[MOST_DEVICES];
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static __thread struct { int device; void *stream; } current;

static int checked(int status, const char *doing) {
  if (!status) return 0;
  const char *name = "unknown error", *text = "";
  driver.cuGetErrorName(status, &name);
  driver.cuGetErrorString(status, &text);
  return fail("RuntimeError", "CUDA could not %s: %s (%s)", doing, text, name);
}

int cuda_start(void) {
  if (driver.cuTensorMapEncodeTiled) return 0;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) (driver.name = dlsym(library, #name))
  if (library && FIND(cuGetErrorName) && FIND(cuGetErrorString) && FIND(cuDevicePrimaryCtxRetain) &&
      FIND(cuCtxGetCurrent) && FIND(cuCtxSetCurrent) && FIND(cuModuleLoadData) &&
      FIND(cuModuleGetFunction) && FIND(cuFuncSetAttribute) && FIND(cuLaunchKernelEx) &&
      FIND(cuTensorMapEncodeTiled))
    return 0;
  return fail("OSError", "%s", dlerror());
}

// A thread that has not used CUDA has no context, and keeps this one.
int cuda_enter(int device, void *stream, void **earlier_context) {
  if (device >= MOST_DEVICES) return fail("ValueError", "only %d GPUs can be used", MOST_DEVICES);
  current.device = device;
  current.stream = stream;
  if (!contexts[device] &&
      checked(driver.cuDevicePrimaryCtxRetain(&contexts[device], device), "open the GPU"))
    return -1;
  driver.cuCtxGetCurrent(earlier_context);
  if (*earlier_context != contexts[device])
    return checked(driver.cuCtxSetCurrent(contexts[device]), "select the GPU");
  *earlier_context = NULL;
  return 0;
}

void cuda_leave(void *earlier_context) {
  if (earlier_context) driver.cuCtxSetCurrent(earlier_context);
}

// Load a kernel on the current GPU, and let it have this much shared memory.
static int prepare(Kernel *kernel, uint32_t shared_bytes) {
  void **module = &kernel->cubin->modules[current.device], *function;
  uint32_t *allowed = &kernel->allowed_bytes[current.device];
  if (!*module && checked(driver.cuModuleLoadData(module, kernel->cubin->image), "load a cubin"))
    return -1;
  int status = driver.cuModuleGetFunction(&function, *module, kernel->name);
  if (!status && shared_bytes > *allowed)
    status = driver.cuFuncSetAttribute(function, FUNCTION_SHARED_BYTES, shared_bytes);
  if (!status && strpbrk(kernel->launch, "678"))
    status = driver.cuFuncSetAttribute(function, FUNCTION_ANY_CLUSTER, 1);
  if (checked(status, "prepare a kernel")) return -1;
  if (shared_bytes > *allowed) *allowed = shared_bytes;
  __atomic_store_n(&kernel->functions[current.device], function, __ATOMIC_RELEASE);
  return 0;
}

static int launch_kernel(Callee *self, const Value *given, int32_t count) {
  Kernel *kernel = (Kernel *)self;
  void *addresses[count];
  float narrowed[count];
  int at = 0;
  for (const char *kind = kernel->arguments; *kind; kind++, at++) {
    addresses[at] = *kind == 'm' ? given[at].pointer : (void *)&given[at].integer;
    if (*kind == 'f') narrowed[at] = given[at].real, addresses[at] = &narrowed[at];
  }
  uint32_t sizes[9] = {1, 1, 1, 1, 1, 1, 1, 1, 1}, shared_bytes = 0, used = 0, has_cluster = 0;
  Attribute attributes[3];
  for (const char *tag = kernel->launch; *tag; tag++) {
    if (*tag == 'p' || *tag == 'c') {
      attributes[used++] = (Attribute){*tag == 'p' ? LAUNCH_DEPENDENT : LAUNCH_COOPERATIVE, 0, {1}};
      continue;
    }
    int64_t size = given[at++].integer;
    if (size > INT32_MAX) return fail("ValueError", "a launch's size is over 2^31 - 1");
    if (*tag == 's') shared_bytes = size;
    else if (size > 0) sizes[*tag - '0'] = size;
    has_cluster |= *tag >= '6' && *tag <= '8';
  }
  if (has_cluster)
    attributes[used++] = (Attribute){LAUNCH_CLUSTER, 0, {sizes[6], sizes[7], sizes[8]}};
  void **function = &kernel->functions[current.device];
  if (!__atomic_load_n(function, __ATOMIC_ACQUIRE) ||
      shared_bytes > kernel->allowed_bytes[current.device]) {
    pthread_mutex_lock(&loading);
    int status = prepare(kernel, shared_bytes);
    pthread_mutex_unlock(&loading);
    if (status) return -1;
  }
  Launch launch = {{sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]}, shared_bytes,
                   current.stream, attributes, used};
  return checked(driver.cuLaunchKernelEx(&launch, *function, addresses, NULL), "launch a kernel");
}

// A copy does not read its elements, so most types go by their width alone.
static int element_type(const char *name) {
  static const struct { const char *name; int type; } types[] = {
      {"uint8", 0}, {"int8", 0}, {"uint16", 1}, {"int16", 1}, {"uint32", 2}, {"int32", 3},
      {"uint64", 4}, {"int64", 5}, {"float16", 6}, {"float32", 7}, {"float64", 8}, {"bfloat16", 9},
  };
  for (size_t at = 0; at < sizeof types / sizeof *types; at++)
    if (!strcmp(name, types[at].name)) return types[at].type;
  return strncmp(name, "float8", 6) ? fail("TypeError", "a tensor map cannot hold %s", name) : 0;
}

// After the map, its type, its rank and its memory come the sizes, the strides but the first, the
// box, the steps, four settings and perhaps a type that overrides the first.
static int encode_tensor_map(Callee *self, const Value *given, int32_t count) {
  int rank = given[2].integer, settings = 3 + 4 * rank;
  if (rank > MOST_RANK) return fail("ValueError", "a tensor map has at most 5 dimensions");
  int type = count > settings + 4 ? given[settings + 4].integer : element_type(given[1].pointer);
  uint64_t sizes[MOST_RANK], strides[MOST_RANK];
  uint32_t box[MOST_RANK], steps[MOST_RANK];
  for (int axis = 0; axis < rank; axis++) {
    sizes[axis] = given[4 + axis].integer;
    strides[axis] = axis + 1 < rank ? given[4 + rank + axis].integer : 0;
    box[axis] = given[3 + 2 * rank + axis].integer;
    steps[axis] = given[3 + 3 * rank + axis].integer;
  }
  const Value *last = given + settings;
  if (type < 0) return -1;
  return checked(driver.cuTensorMapEncodeTiled(given[0].pointer, type, rank, given[3].pointer, sizes,
                                               strides, box, steps, last[0].integer, last[1].integer,
                                               last[2].integer, last[3].integer),
                 "encode a tensor map");
}

static int keep_device(Callee *self, const Value *given, int32_t count) {
  return 0;  // `cuda_enter` has selected it
}

Cubin *cuda_cubin(const void *image) {
  Cubin *cubin = calloc(1, sizeof *cubin);
  cubin->image = image;
  return cubin;
}

void cuda_add_kernel(Cubin *cubin, const char *name, const char *arguments, const char *launch) {
  Kernel *kernel = malloc(sizeof *kernel);
  *kernel = (Kernel){{launch_kernel}, cubin->kernels, cubin, strdup(name), strdup(arguments),
                     strdup(launch)};
  cubin->kernels = kernel;
}

int cuda_find(void *cubin, const char *name, Callee **found) {
  static Callee set_device = {keep_device}, encode = {encode_tensor_map};
  *found = !strcmp(name, "__tvm_set_device")                 ? &set_device
           : !strcmp(name, "runtime.cuTensorMapEncodeTiled") ? &encode
                                                             : NULL;
  for (Kernel *kernel = cubin ? ((Cubin *)cubin)->kernels : NULL; kernel; kernel = kernel->next)
    if (!strcmp(name, kernel->name)) *found = &kernel->callee;
  return *found ? 0 : fail("RuntimeError", "the kernel calls %s, which only TVM's runtime has", name);
}
