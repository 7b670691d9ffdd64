// Interleaved rANS, with a table of frequencies for each context. ../moves/ans.py is the reference.
// Symbol i belongs to lane i % lanes, so that vector instructions take eight lanes at once.

#define CONTEXTS 20
#define SYMBOLS 129
#define BUCKETS 22
#define SLOTS 4096
#define MOST_WEIGHT_CODE 60
#define MOST_LANE_BITS 8
#define LEAST_STATE 65536

// Symbols of one bucket share a weight, so that a table is short.
static const u8 BUCKET_STARTS[BUCKETS + 1] = {
    0, 1, 2, 3, 5, 7, 9, 11, 13, 15, 17, 21, 25, 29, 33, 41, 49, 57, 65, 81, 97, 113, SYMBOLS};

typedef struct { u32 codes[CONTEXTS][BUCKETS]; } Weights;

static u32 WEIGHT_OF[MOST_WEIGHT_CODE + 1];
// By a mask of eight lanes: byte shuffles that deal words to those lanes, and collect them.
static u8 DEAL[256][16], COLLECT[256][16];

__attribute__((constructor)) static void fill_constants(void) {
    for (u32 code = 1; code <= MOST_WEIGHT_CODE; code++)
        WEIGHT_OF[code] = code <= 8 ? code * code : WEIGHT_OF[code - 1] * 5 / 4;
    for (int mask = 0; mask < 256; mask++)
        for (int lane = 0, k = 0, first = 8 - __builtin_popcount(mask); lane < 8; lane++) {
            if (!(mask >> lane & 1)) continue;
            for (int byte = 0; byte < 2; byte++) {
                DEAL[mask][2 * lane + byte] = 2 * k + byte;
                COLLECT[mask][2 * (first + k) + byte] = 2 * lane + byte;
            }
            k++;
        }
}

// `counts` has 256 entries for each context.
static void weigh(const u32 *counts, Weights *weights) {
    for (u32 context = 0; context < CONTEXTS; context++)
        for (u32 bucket = 0; bucket < BUCKETS; bucket++) {
            u32 count = 0, code = 0;
            for (u32 s = BUCKET_STARTS[bucket]; s < BUCKET_STARTS[bucket + 1]; s++)
                count += counts[context << 8 | s];
            while (2 * count > WEIGHT_OF[code] + WEIGHT_OF[code + 1]) code++;
            weights->codes[context][bucket] = code;
        }
}

// Each context's codes are sent as differences from those of the last that had any.
static void put_weights(Writer *w, const Weights *weights) {
    u32 lengths[CONTEXTS], steps[CONTEXTS * BUCKETS], last[BUCKETS] = {0}, count = 0;
    for (u32 context = 0, last_length = 0; context < CONTEXTS; context++) {
        const u32 *codes = weights->codes[context];
        u32 length = BUCKETS;
        while (length && !codes[length - 1]) length--;
        lengths[context] = zigzag(length - last_length), last_length = length;
        for (u32 i = 0; i < length; i++) steps[count++] = zigzag(codes[i] - last[i]);
        if (length) memcpy(last, codes, sizeof last);
    }
    put_numbers(w, lengths, CONTEXTS, 0);
    put_run(w, steps, count);
}

static void take_weights(Reader *r, Weights *weights) {
    u32 lengths[CONTEXTS], steps[CONTEXTS * BUCKETS], last[BUCKETS] = {0}, count = 0;
    take_numbers(r, lengths, CONTEXTS, 0, 2 * BUCKETS);
    for (u32 context = 0, length = 0; context < CONTEXTS; context++) {
        length += unzigzag(lengths[context]);
        if (length > BUCKETS) length = 0, r->is_damaged = 1;
        count += lengths[context] = length;
    }
    take_run(r, steps, count, 2 * MOST_WEIGHT_CODE);
    memset(weights, 0, sizeof *weights);
    for (u32 context = 0, *step = steps; context < CONTEXTS; context++) {
        u32 *codes = weights->codes[context];
        for (u32 i = 0; i < lengths[context]; i++) {
            codes[i] = last[i] + unzigzag(*step++);
            if (codes[i] > MOST_WEIGHT_CODE) codes[i] = 0, r->is_damaged = 1;
        }
        if (lengths[context]) memcpy(last, codes, sizeof last);
    }
}

// Share out the slots. Returns 0 for a context without weights.
static int frequencies_of(const u32 *codes, u32 *frequencies) {
    u64 weights[BUCKETS], total = 0;
    for (u32 b = 0; b < BUCKETS; b++) {
        weights[b] = 16 * WEIGHT_OF[codes[b]] / (BUCKET_STARTS[b + 1] - BUCKET_STARTS[b]);
        total += 16 * WEIGHT_OF[codes[b]];
    }
    if (!total) return 0;
    u32 shared = SLOTS, left = SLOTS, commonest = 0;
    for (u32 b = 0; b < BUCKETS; b++)
        if (weights[b] && weights[b] * (SLOTS - SYMBOLS) < total)
            shared -= BUCKET_STARTS[b + 1] - BUCKET_STARTS[b];
    for (u32 b = 0; b < BUCKETS; b++) {
        int is_rare = weights[b] * (SLOTS - SYMBOLS) < total;
        u32 each = is_rare ? weights[b] > 0 : weights[b] * shared / total;
        for (u32 s = BUCKET_STARTS[b]; s < BUCKET_STARTS[b + 1]; s++) left -= frequencies[s] = each;
        if (each > frequencies[commonest]) commonest = BUCKET_STARTS[b];
    }
    frequencies[commonest] += left;
    return 1;
}

// By 256 * context + symbol: the first slot, and above it the frequency.
static void fill_encoding(const Weights *weights, u32 *table) {
    for (u32 context = 0, frequencies[SYMBOLS]; context < CONTEXTS; context++)
        if (frequencies_of(weights->codes[context], frequencies))
            for (u32 s = 0, start = 0; s < SYMBOLS; start += frequencies[s++])
                table[context << 8 | s] = start | frequencies[s] << 16;
}

// By SLOTS * context + slot: the slot's place in its symbol, the frequency - 1, and the symbol.
static void fill_decoding(const Weights *weights, u32 *table) {
    for (u32 context = 0; context < CONTEXTS; context++) {
        u32 frequencies[SYMBOLS] = {SLOTS};  // these stay in a context without weights
        frequencies_of(weights->codes[context], frequencies);
        for (u32 s = 0, *end = table + SLOTS; table < end; table += frequencies[s++]) {
            u32 entry = (frequencies[s] - 1) << 12 | s << 24;
            for (size_t i = 0, n = frequencies[s]; i < n; i++) table[i] = entry++;
        }
    }
}

INLINE u16 *encode_one(u32 *state, u32 entry, u16 *out) {
    u32 x = *state, frequency = entry >> 16;
    if (x >> 20 >= frequency) *--out = (u16)x, x >>= 16;
    *state = (x / frequency << 12) + x % frequency + (entry & 65535);
    return out;
}

INLINE const any_u16 *decode_one(u32 *state, const u32 *table, u32 *item, const any_u16 *in) {
    u32 entry = table[*item * SLOTS + *state % SLOTS];
    u32 x = ((entry >> 12 & 4095) + 1) * (*state >> 12) + (entry & 4095);
    *state = x < LEAST_STATE ? x << 16 | *in++ : x;
    *item = entry >> 24;
    return in;
}

// Eight lanes at once. A quotient from floats is off by one at most, which is then mended.
#if defined(__AVX2__)
#define LOAD(p) _mm256_loadu_si256((const __m256i *)(p))
#define HALF(p) _mm_loadu_si128((const __m128i *)(p))
#define ALL _mm256_set1_epi32

INLINE u16 *encode_eight(u32 *states, const u32 *table, const u16 *items, u16 *out) {
    __m256i item = _mm256_cvtepu16_epi32(HALF(items));
    __m256i entry = _mm256_i32gather_epi32((const int *)table, item, 4);
    __m256i x = LOAD(states), frequency = _mm256_srli_epi32(entry, 16);
    __m256i fits = _mm256_cmpgt_epi32(frequency, _mm256_srli_epi32(x, 20)), low = x & ALL(65535);
    u32 mask = _mm256_movemask_ps((__m256)fits) ^ 255;
    __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    _mm_storeu_si128((__m128i *)(out - 8), _mm_shuffle_epi8(words, HALF(COLLECT[mask])));
    x = _mm256_srlv_epi32(x, ~fits & ALL(16));
    __m256 half = _mm256_cvtepi32_ps(_mm256_srli_epi32(x, 1));
    __m256i quotient = _mm256_cvttps_epi32((half + half) / _mm256_cvtepi32_ps(frequency));
    __m256i rest = _mm256_sub_epi32(x, _mm256_mullo_epi32(quotient, frequency));
    quotient = _mm256_add_epi32(quotient, _mm256_srai_epi32(rest, 31));
    quotient = _mm256_sub_epi32(quotient, ~_mm256_cmpgt_epi32(frequency, rest));
    x = _mm256_add_epi32(x, _mm256_mullo_epi32(quotient, _mm256_sub_epi32(ALL(SLOTS), frequency)));
    _mm256_storeu_si256((__m256i *)states, _mm256_add_epi32(x, entry & ALL(65535)));
    return out - __builtin_popcount(mask);
}

INLINE const any_u16 *decode_eight(u32 *states, const u32 *table, u32 *items, const any_u16 *in) {
    __m256i x = LOAD(states), slot = _mm256_slli_epi32(LOAD(items), 12) | (x & ALL(4095));
    __m256i entry = _mm256_i32gather_epi32((const int *)table, slot, 4);
    __m256i high = _mm256_srli_epi32(x, 12), rest = _mm256_add_epi32(high, entry & ALL(4095));
    x = _mm256_add_epi32(_mm256_mullo_epi32(_mm256_srli_epi32(entry, 12) & ALL(4095), high), rest);
    __m256i is_low = _mm256_cmpeq_epi32(_mm256_srli_epi32(x, 16), ALL(0));
    u32 mask = _mm256_movemask_ps((__m256)is_low);
    __m256i words = _mm256_cvtepu16_epi32(_mm_shuffle_epi8(HALF(in), HALF(DEAL[mask])));
    x = _mm256_blendv_epi8(x, _mm256_slli_epi32(x, 16) | words, is_low);
    _mm256_storeu_si256((__m256i *)states, x);
    _mm256_storeu_si256((__m256i *)items, _mm256_srli_epi32(entry, 24));
    return in + __builtin_popcount(mask);
}

#elif defined(__aarch64__)
INLINE uint16x8_t narrowed(const uint32x4_t *halves) {
    return vcombine_u16(vmovn_u32(halves[0]), vmovn_u32(halves[1]));
}

INLINE u32 lane_mask(const uint32x4_t *flags) {
    return vaddvq_u16(narrowed(flags) & (uint16x8_t){1, 2, 4, 8, 16, 32, 64, 128});
}

INLINE u16 *encode_eight(u32 *states, const u32 *table, const u16 *items, u16 *out) {
    uint32x4_t before[2], is_full[2];
    for (int h = 0; h < 2; h++, states += 4, items += 4) {
        uint32x4_t entry = {table[items[0]], table[items[1]], table[items[2]], table[items[3]]};
        uint32x4_t x = before[h] = vld1q_u32(states), frequency = entry >> 16;
        is_full[h] = vcgeq_u32(x >> 20, frequency);
        x = vbslq_u32(is_full[h], x >> 16, x);
        uint32x4_t quotient = vcvtq_u32_f32(vcvtq_f32_u32(x) / vcvtq_f32_u32(frequency));
        int32x4_t rest = (int32x4_t)(x - quotient * frequency);
        quotient += vcltzq_s32(rest) - vcgeq_s32(rest, (int32x4_t)frequency);
        vst1q_u32(states, x + quotient * (SLOTS - frequency) + (entry & 65535));
    }
    u32 mask = lane_mask(is_full);
    vst1q_u8((u8 *)(out - 8), vqtbl1q_u8((uint8x16_t)narrowed(before), vld1q_u8(COLLECT[mask])));
    return out - __builtin_popcount(mask);
}

INLINE const any_u16 *decode_eight(u32 *states, const u32 *table, u32 *items, const any_u16 *in) {
    uint32x4_t x[2], is_low[2];
    for (int h = 0; h < 2; h++, items += 4) {
        x[h] = vld1q_u32(states + 4 * h);
        uint32x4_t slot = vld1q_u32(items) << 12 | (x[h] & 4095);
        uint32x4_t entry = {table[slot[0]], table[slot[1]], table[slot[2]], table[slot[3]]};
        x[h] = ((entry >> 12 & 4095) + 1) * (x[h] >> 12) + (entry & 4095);
        is_low[h] = vceqzq_u32(x[h] >> 16);
        vst1q_u32(items, entry >> 24);
    }
    u32 mask = lane_mask(is_low);
    uint16x8_t words = (uint16x8_t)vqtbl1q_u8(vld1q_u8((const u8 *)in), vld1q_u8(DEAL[mask]));
    uint32x4_t dealt[2] = {vmovl_u16(vget_low_u16(words)), vmovl_high_u16(words)};
    for (int h = 0; h < 2; h++)
        vst1q_u32(states + 4 * h, vbslq_u32(is_low[h], x[h] << 16 | dealt[h], x[h]));
    return in + __builtin_popcount(mask);
}

#else
INLINE u16 *encode_eight(u32 *states, const u32 *table, const u16 *items, u16 *out) {
    for (int i = 8; i--;) out = encode_one(states + i, table[items[i]], out);
    return out;
}

INLINE const any_u16 *decode_eight(u32 *states, const u32 *table, u32 *items, const any_u16 *in) {
    for (int i = 0; i < 8; i++) in = decode_one(states + i, table, items + i, in);
    return in;
}
#endif

// Write words downwards from `out`, which has room for one an item and 8 more. Returns the first.
APART u16 *encode_items(u32 *restrict states, u32 lanes, const u32 *restrict table,
                        const u16 *restrict items, u32 count, u16 *restrict out) {
    for (u32 lane = 0; lane < lanes; lane++) states[lane] = LEAST_STATE;
    for (; count && (lanes < 8 || count % 8); count--)
        out = encode_one(states + ((count - 1) & (lanes - 1)), table[items[count - 1]], out);
    for (; count; count -= 8)
        out = encode_eight(states + ((count - 8) & (lanes - 1)), table, items + count - 8, out);
    return out;
}

// Turn a tile's contexts into its symbols. It reads one word an item at most, and 8 more.
APART const any_u16 *decode_items(u32 *restrict states, u32 lanes, const u32 *restrict table,
                                  u32 *restrict items, u32 count, const any_u16 *in) {
    u32 i = 0;
    for (; lanes >= 8 && i + 8 <= count; i += 8)
        in = decode_eight(states + (i & (lanes - 1)), table, items + i, in);
    for (; i < count; i++) in = decode_one(states + (i & (lanes - 1)), table, items + i, in);
    return in;
}
