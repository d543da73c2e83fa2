// The last failure on each thread, kept until Python raises it.
#include <stdarg.h>
#include <stdio.h>

#include "abi.h"

static __thread const char *failed_kind;
static __thread char message[1024];

int fail(const char *kind, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  failed_kind = kind;
  return -1;
}

void fail_in_parts(const char *kind, const char **parts, int32_t count) {
  size_t length = message[0] = 0;
  for (int at = 0; at < count && length < sizeof message; at++)
    length += snprintf(message + length, sizeof message - length, "%s", parts[at] ? parts[at] : "");
  failed_kind = kind;
}

const char *take_failure(const char **kind) {
  const char *text = failed_kind ? message : "the kernel failed, and gave no reason";
  *kind = failed_kind ? failed_kind : "RuntimeError";
  failed_kind = NULL;
  return text;
}
