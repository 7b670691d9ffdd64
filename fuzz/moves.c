// Fuzzes the native codec; fuzz/native.py builds it. An input's first bytes describe a block, which
// must survive a round trip. The rest are edits to its coding, which may decode to anything.

#define LEAST_SPLIT_WORDS 256
#include "../edge_pulse/codec/c/moves.c"

#include <stdio.h>

static u64 next_random(u64 *state) {  // splitmix64
    u64 x = *state += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

enum { KIND, ROWS, COLUMNS, SPREAD, STEP, SHARE, LEVELS, IDLE, SEED, CUT, EDITS };

static void fill(const u8 *data, u32 size, u32 mantissa, u32 count, u32 columns, u8 *old, u8 *new) {
    u64 state = data[SEED];
    u32 idle = data[IDLE] < 64 ? data[IDLE] % (mantissa + 1) : 0, centre = (u32)next_random(&state);
    for (u32 i = 0; i < count; i++) {
        u32 word = centre + (u32)(next_random(&state) >> (32 + data[SPREAD] % 32));
        u32 level = (i / columns * 5 + i % columns * (data[LEVELS] >> 4)) % (data[LEVELS] % 16 + 1);
        u32 move = (u32)(next_random(&state) >> least(32 + data[STEP] % 32 + level, 63));
        if (next_random(&state) % (1 << data[SHARE] % 8)) move = 0;
        set_word(old, size, i, word << idle);
        set_word(new, size, i, (next_random(&state) & 1 ? word + move : word - move) << idle);
    }
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t length) {
    static const u8 KINDS[8][2] = {  // bytes in a word, and bits in a mantissa
        {1, 0}, {1, 2}, {1, 3}, {2, 0}, {2, 7}, {2, 10}, {4, 0}, {4, 23}};
    if (length < EDITS) return 0;
    u32 size = KINDS[data[KIND] % 8][0], mantissa = KINDS[data[KIND] % 8][1];
    u32 columns = data[COLUMNS] + 1, rows = data[ROWS] % 32 + 1;
    if (data[KIND] >= 248) rows *= 8;
#ifndef GUIDED  // a guided run would spend most of its time on the largest block
    if (data[KIND] >= 248 && data[ROWS] >= 248) rows = (1 << 19) / columns;
#endif
    // Exact sizes, so that the sanitizer sees a step past any end.
    u32 count = rows * columns, bytes = count * size;
    u32 odd = data[SEED] & 1;  // words need not be aligned
    u8 *old = (u8 *)malloc(odd + bytes) + odd, *new = (u8 *)malloc(odd + bytes) + odd;
    u8 *out = (u8 *)malloc(odd + bytes) + odd;
    u8 *body = calloc(bytes + 16, 1);
    fill(data, size, mantissa, count, columns, old, new);
    i64 written = write_moves(old, new, count, columns, size, mantissa, body);
    if (written > 0) {
        if (read_moves(old, out, count, columns, size, mantissa, body, written) != written) abort();
        if (memcmp(out, new, bytes)) abort();
    }
    u32 kept = written > 0 ? written : bytes;
    for (size_t i = EDITS; i + 3 <= length; i += 3) {  // most land on the tables, at the start
        u32 at = data[i] | data[i + 1] << 8;
        body[(at >> 2) % (at & 1 ? kept : least(kept, at & 2 ? 200 : 8))] ^= data[i + 2];
    }
    kept = data[CUT] < 32 ? kept * data[CUT] / 32 : data[CUT] < 128 ? kept : bytes;
    u8 *damaged = memcpy(malloc(kept + !kept), body, kept);
    if (read_moves(old, out, count, columns, size, mantissa, damaged, kept) > kept) abort();
    free(old - odd), free(new - odd), free(out - odd), free(body), free(damaged);
    return 0;
}

#ifndef GUIDED  // seeded random inputs, for a compiler without libFuzzer
int main(int count, char **arguments) {
    long inputs = count > 1 ? atol(arguments[1]) : 1000, tried = 0;
    for (u64 state = 0; tried < inputs; tried++) {
        u8 data[EDITS + 12];
        for (size_t i = 0; i < sizeof data; i++) data[i] = (u8)next_random(&state);
        LLVMFuzzerTestOneInput(data, EDITS + 3 * (tried % 5));
    }
    printf("%ld inputs\n", tried);
}
#endif
