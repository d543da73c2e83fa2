// Threads and working memory for a CPU's kernels.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

// Parallel loops run on torch's own OpenMP team, and so follow torch.set_num_threads. A second
// pool would spin against that one: alternating calls then took 20 times as long.
static void (*omp_parallel)(void (*)(void *), void *, unsigned, unsigned);
static int (*omp_threads)(void), (*omp_thread)(void), (*omp_most_threads)(void);

// Each thread keeps its blocks between calls, since fresh pages would fault at every one.
typedef struct Block { struct Block *next; void *memory; size_t bytes; int is_used; } Block;
static pthread_key_t own_blocks;
enum { PAGE = 4096 };

static void free_blocks(void *first) {
  for (Block *block = first, *next; block; block = next) {
    next = block->next;
    free(block->memory);
    free(block);
  }
}

int cpu_start(void) {
  if (omp_parallel) return 0;
  void *library = dlopen("libgomp.so.1", RTLD_NOW);  // torch has loaded its copy under this name
  if (!library) return fail("OSError", "%s", dlerror());
  pthread_key_create(&own_blocks, free_blocks);
  omp_threads = dlsym(library, "omp_get_num_threads");
  omp_thread = dlsym(library, "omp_get_thread_num");
  omp_most_threads = dlsym(library, "omp_get_max_threads");
  omp_parallel = dlsym(library, "GOMP_parallel");
  return 0;
}

typedef struct { Task body; void *data; const char *kind, *failure; } Job;

static void work(void *argument) {
  Job *job = argument;
  Team team = {NULL, omp_threads()};
  if (!job->body(omp_thread(), &team, job->data)) return;
  const char *kind, *failure = take_failure(&kind), *none = NULL;
  if (__atomic_compare_exchange_n(&job->kind, &none, kind, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    job->failure = strdup(failure);
}

int cpu_parallel(Task body, void *data, int tasks) {
  if (omp_most_threads() == 1) return body(0, &(Team){NULL, 1}, data);  // a team costs 0.3 us
  Job job = {body, data, NULL, NULL};
  omp_parallel(work, &job, tasks, 0);
  if (!job.kind) return 0;
  fail_in_parts(job.kind, &job.failure, 1);
  free((void *)job.failure);
  return -1;
}

// The smallest free block that is large enough, or else the largest, which then grows.
static Block *best_block(size_t bytes) {
  Block *first = pthread_getspecific(own_blocks), *best = NULL;
  for (Block *block = first; block; block = block->next) {
    if (block->is_used) continue;
    int is_nearer = best && (best->bytes < bytes ? block->bytes > best->bytes
                                                 : block->bytes >= bytes && block->bytes < best->bytes);
    if (!best || is_nearer) best = block;
  }
  if (!best && (best = calloc(1, sizeof *best))) {
    best->next = first;
    pthread_setspecific(own_blocks, best);
  }
  return best;
}

void *cpu_allocate(int device_type, int device, uint64_t bytes, int code, int bits) {
  if (device_type != DEVICE_CPU) {
    fail("ValueError", "a GPU's kernel cannot allocate; it must ask for scratch_bytes");
    return NULL;
  }
  size_t rounded = (bytes / PAGE + 1) * PAGE;
  Block *block = best_block(rounded);
  if (block && block->bytes < rounded) {
    free(block->memory);
    block->memory = aligned_alloc(PAGE, rounded);
    block->bytes = block->memory ? rounded : 0;
  }
  if (!block || !block->memory) {
    fail("MemoryError", "a kernel could not allocate memory: %zu bytes", rounded);
    return NULL;
  }
  block->is_used = 1;
  return block->memory;
}

int cpu_free(int device_type, int device, void *memory) {
  for (Block *block = pthread_getspecific(own_blocks); block; block = block->next)
    if (block->memory == memory) block->is_used = 0;
  return 0;
}
