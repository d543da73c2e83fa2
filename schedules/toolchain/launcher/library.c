// Point a loaded kernel file at this launcher, in place of TVM's runtime.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include "abi.h"

static int call_callee(Callee *callee, const Value *arguments, int32_t count, Value *result) {
  return callee->call(callee, arguments, count);
}

// Threads that race here find the same callee.
static int find_once(void **found, int (*find)(void **)) {
  void *callee = __atomic_load_n(found, __ATOMIC_ACQUIRE);
  if (callee) return 0;
  if (find(&callee)) return -1;
  __atomic_store_n(found, callee, __ATOMIC_RELEASE);
  return 0;
}

// Host code reports errors through a function that it imports by name. Exporting that name would
// take it from any FFI that the process has loaded, so the file's own slot for it is filled.
static void import_error_function(void *handle) {
  struct link_map *file;
  dlinfo(handle, RTLD_DI_LINKMAP, &file);
  ElfW(Addr) tables[DT_NUM] = {0};
  for (ElfW(Dyn) *entry = file->l_ld; entry->d_tag != DT_NULL; entry++)
    if (entry->d_tag < DT_NUM) tables[entry->d_tag] = entry->d_un.d_ptr;
  const ElfW(Rela) *slots = (void *)tables[DT_JMPREL];
  const ElfW(Sym) *symbols = (void *)tables[DT_SYMTAB];
  for (size_t at = 0; at < tables[DT_PLTRELSZ] / sizeof *slots; at++) {
    const char *name = (char *)tables[DT_STRTAB] + symbols[ELF64_R_SYM(slots[at].r_info)].st_name;
    if (!strcmp(name, "TVMFFIErrorSetRaisedFromCStrParts"))
      *(void **)(file->l_addr + slots[at].r_offset) = fail_in_parts;
  }
}

void link_library(void *handle, void *kernels) {
  const struct { const char *name; void *value; } pointers[] = {
      {"__tvm_ffi__library_ctx", kernels},
      {"__TVMFFIEnvModLookupFromImports", cuda_find},
      {"__TVMFFIFunctionCall", call_callee},
      {"__TVMFFIHandleInitOnce", find_once},
      {"__TVMBackendParallelLaunch", cpu_parallel},
      {"__TVMBackendAllocWorkspace", cpu_allocate},
      {"__TVMBackendFreeWorkspace", cpu_free},
  };
  for (size_t at = 0; at < sizeof pointers / sizeof *pointers; at++) {
    void **pointer = dlsym(handle, pointers[at].name);
    if (pointer) *pointer = pointers[at].value;
  }
  import_error_function(handle);
}
