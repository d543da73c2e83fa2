// AMX's instructions in plain C, as Intel's manual describes them, for full tiles.
#include <assert.h>
#include <stdint.h>
#include <string.h>

typedef union { float f; int32_t i; int8_t bytes[4]; uint16_t halves[2]; } Word;
static __thread Word tiles[8][16][16];
static __thread int is_configured;

void ldtilecfg(const uint8_t *palette) {
  for (int at = 0; at < 64; at++) {
    int is_width = at >= 16 && at < 32 && at % 2 == 0, is_height = at >= 48 && at < 56;
    assert(palette[at] == (at == 0 ? 1 : is_width ? 64 : is_height ? 16 : 0));
  }
  is_configured = 1;
}

void tilerelease(void) { is_configured = 0; }

void tilezero(int8_t to) { memset(tiles[to], 0, sizeof tiles[to]); }

void tileloadd64(int8_t to, const char *first, int64_t stride) {
  assert(is_configured);
  for (int row = 0; row < 16; row++) memcpy(tiles[to][row], first + row * stride, 64);
}

void tileloaddt164(int8_t to, const char *first, int64_t stride) { tileloadd64(to, first, stride); }

void tilestored64(int8_t from, char *first, int64_t stride) {
  for (int row = 0; row < 16; row++) memcpy(first + row * stride, tiles[from][row], 64);
}

static float widened(uint16_t half) { return (Word){.i = (uint32_t)half << 16}.f; }

#define EACH(parts)                                                                  \
  for (int m = 0; m < 16; m++) for (int k = 0; k < 16; k++) for (int at = 0; at < parts; at++) \
    for (int n = 0; n < 16; n++)

void tdpbf16ps(int8_t c, int8_t a, int8_t b) {
  EACH(2) tiles[c][m][n].f += widened(tiles[a][m][k].halves[at]) * widened(tiles[b][k][n].halves[at]);
}

void tdpbssd(int8_t c, int8_t a, int8_t b) {
  EACH(4) tiles[c][m][n].i += tiles[a][m][k].bytes[at] * tiles[b][k][n].bytes[at];
}
