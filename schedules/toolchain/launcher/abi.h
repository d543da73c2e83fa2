// What a kernel file expects of its caller. The layouts are those of DLPack 1.3 and TVM's FFI,
// which both promise to keep them.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { DEVICE_CPU = 1, DEVICE_CUDA = 2 };
enum { TYPE_INT, TYPE_UINT, TYPE_FLOAT, TYPE_HANDLE, TYPE_FIRST_NARROW_FLOAT = 7 };
enum { VALUE_NONE, VALUE_INT, VALUE_FLOAT = 3, VALUE_TENSOR = 7 };

typedef struct { uint8_t code, bits; uint16_t lanes; } Dtype;

typedef struct {
  void *data;
  int32_t device_type, device;
  int32_t rank;
  Dtype dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;

typedef struct {
  int32_t kind, padding;
  union { int64_t integer; double real; void *pointer; };
} Value;

// Every function returns 0, or else -1 after calling `fail`.
typedef int (*Entry)(void *self, const Value *arguments, int32_t count, Value *result);

// What a kernel's host code calls by name: a launch, or a service such as encoding a tensor map.
typedef struct Callee {
  int (*call)(struct Callee *self, const Value *arguments, int32_t count);
} Callee;

// errors.c. `kind` names one of Python's built-in exceptions.
int fail(const char *kind, const char *format, ...) __attribute__((format(printf, 2, 3)));
void fail_in_parts(const char *kind, const char **parts, int32_t count);
const char *take_failure(const char **kind);

// library.c
void link_library(void *handle, void *kernels);

// cpu.c
typedef struct { void *barrier; int32_t tasks; } Team;
typedef int (*Task)(int task, Team *team, void *data);
int cpu_start(void);
int cpu_parallel(Task body, void *data, int tasks);
void *cpu_allocate(int device_type, int device, uint64_t bytes, int code, int bits);
int cpu_free(int device_type, int device, void *memory);

// cuda.c
typedef struct Cubin Cubin;
int cuda_start(void);
Cubin *cuda_cubin(const void *image);
void cuda_add_kernel(Cubin *cubin, const char *name, const char *arguments, const char *launch);
int cuda_find(void *cubin, const char *name, Callee **found);
int cuda_enter(int device, void *stream, void **earlier_context);
void cuda_leave(void *earlier_context);
