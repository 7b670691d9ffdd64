// Words of 1, 2 or 4 bytes, and floats as ranks. ../moves/words.py is the reference.
// Loops over a tile have no branch, so that the compiler turns them into vector instructions.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the native codec is for little-endian processors"
#endif

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))  // inlining would lose `restrict`
#define TILE 1024  // words that are handled at once, and stay in the first cache

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int32_t i32;
typedef int64_t i64;
// A tensor in a mapped file need not be aligned.
typedef u16 __attribute__((aligned(1), may_alias)) any_u16;
typedef u32 __attribute__((aligned(1), may_alias)) any_u32;
typedef u64 __attribute__((aligned(1), may_alias)) any_u64;

typedef struct {
    u32 size;      // bytes in a stored word
    u32 is_float;
    u32 idle;      // low bits that are zero in every word that changed, before and after
    u32 bits;      // in a word, without the idle ones
    u32 mantissa;  // likewise
} Form;

typedef struct {
    const u8 *old;
    u8 *new;  // only a decoder writes to it
    u32 count, columns;
    Form form;
} Block;

INLINE i32 least(i32 a, i32 b) { return a < b ? a : b; }
INLINE i32 most(i32 a, i32 b) { return a > b ? a : b; }
INLINE i32 clamp(i32 x, i32 low, i32 high) { return least(most(x, low), high); }
INLINE u32 bit_length(u64 x) { return x ? 64 - __builtin_clzll(x) : 0; }
INLINE u32 zigzag(i32 x) { return (u32)x << 1 ^ (u32)(x >> 31); }
INLINE i32 unzigzag(u32 x) { return (i32)(x >> 1 ^ -(x & 1)); }
INLINE u32 distance(i32 x) { return x < 0 ? -(u32)x : (u32)x; }
INLINE u32 choose(u32 condition, u32 a, u32 b) { return b ^ ((a ^ b) & -condition); }

INLINE u32 word_at(const u8 *words, u32 size, size_t i) {
    return size == 1 ? words[i] : size == 2 ? ((any_u16 *)words)[i] : ((any_u32 *)words)[i];
}

INLINE void set_word(u8 *words, u32 size, size_t i, u32 word) {
    if (size == 1) words[i] = (u8)word;
    else if (size == 2) ((any_u16 *)words)[i] = (u16)word;
    else ((any_u32 *)words)[i] = word;
}

// Compile a statement once for each size, with `Word` and `SIZE` fixed.
#define FOR_SIZE(size, ...) \
    if ((size) == 1) { typedef u8 Word; enum { SIZE = sizeof(Word) }; __VA_ARGS__; } \
    else if ((size) == 2) { typedef u16 Word; enum { SIZE = sizeof(Word) }; __VA_ARGS__; } \
    else { typedef u32 Word; enum { SIZE = sizeof(Word) }; __VA_ARGS__; }

// Memory then works on a later tile while the processor works on this one.
INLINE void prefetch(const u8 *words, size_t size) {
    for (size_t at = 0; at < TILE * size; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)words + 2 * TILE * size + at));
}

APART void load_tile(const u8 *restrict words, u32 size, size_t start, size_t n,
                     u32 *restrict out) {
    words += start * size;
    prefetch(words, size);
    FOR_SIZE(size, for (size_t i = 0; i < n; i++) out[i] = word_at(words, SIZE, i))
}

APART void store_tile(u8 *restrict words, u32 size, size_t start, size_t n,
                      const u32 *restrict in) {
    words += start * size;
    FOR_SIZE(size, for (size_t i = 0; i < n; i++) set_word(words, SIZE, i, in[i]))
}

// A bit for each of 64 flags that are 0 or 255.
INLINE u64 mask_of(const u8 *flags) {
#if defined(__AVX2__)
    u32 low = _mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)flags));
    u32 high = _mm256_movemask_epi8(_mm256_loadu_si256((const __m256i *)flags + 1));
    return low | (u64)high << 32;
#else
    u64 mask = 0;
    for (int i = 0; i < 8; i++)
        mask |= (((any_u64 *)flags)[i] & 0x8040201008040201) * 0x0101010101010101 >> 56 << 8 * i;
    return mask;
#endif
}

// Append the positions of a tile's set flags. It may write up to 4 entries past the end.
INLINE u32 *append_flagged(u32 *out, u8 *flags, u32 start, u32 n) {
    memset(flags + n, 0, -n % 64);
    for (u32 i = 0; i < n; i += 64) {
        u64 mask = mask_of(flags + i);
        u32 *end = out + __builtin_popcountll(mask);
        do {  // four at a time, since a mispredicted branch costs more
            for (int k = 0; k < 4; k++, mask &= mask - 1)
                out[k] = start + i + __builtin_ctzll(mask | 1ull << 63);
            out += 4;
        } while (mask);
        out = end;
    }
    return out;
}

INLINE u32 magnitude_of(Form f, u32 word) { return word & ((1u << (f.bits - 1)) - 1); }
INLINE i32 exponent_of(Form f, u32 word) { return magnitude_of(f, word) >> f.mantissa; }
INLINE i32 top_exponent(Form f) { return (1 << (f.bits - 1 - f.mantissa)) - 1; }

// The difference of two integers, wrapping at their width.
INLINE i32 move_of(Form f, u32 old, u32 new) {
    return (i32)((new - old) << (32 - f.bits)) >> (32 - f.bits);
}

INLINE u32 rank_of(Form f, u32 word, i32 floor) {
    i32 exponent = clamp(exponent_of(f, word), 1, floor);
    u32 count = magnitude_of(f, word) - ((u32)(exponent - 1) << f.mantissa);
    return count >> least(floor - exponent, 31) ^ -(word >> (f.bits - 1));
}

INLINE i32 rank_move(Form f, u32 old, u32 new, i32 floor) {
    return (i32)(rank_of(f, new, floor) - rank_of(f, old, floor));
}

INLINE u32 count_of(u32 rank) { return rank ^ (u32)((i32)rank >> 31); }

INLINE u32 fine_width(Form f, u32 rank, i32 floor) {
    // Vector units convert to float, but do not count leading zeros.
    union { float real; i32 bits; } count = {(float)least(count_of(rank), 1 << f.mantissa)};
    i32 width = least((i32)f.mantissa + 127 - (count.bits >> 23), floor - 1);
    return choose(width > (i32)f.mantissa, f.bits - 1, width);
}

INLINE u32 float_of(Form f, u32 rank, i32 floor, u32 width, u32 fine) {
    u32 count = count_of(rank);
    u32 coarse = (count << (width & 31)) + ((floor - 1 - width) << f.mantissa);
    return choose(count != 0, coarse, 0) | fine | rank >> 31 << (f.bits - 1);
}
