// Bit strings and runs of numbers. ../moves/strings.py is the reference.

#define UNARY_QUOTIENTS 4  // beyond these, each further zero doubles the quotient's range
#define MOST_ZEROS (UNARY_QUOTIENTS + 32)

// A writer that is past its end stays there, so its buffer needs 16 spare bytes.
typedef struct { u8 *at, *end; u64 pending; u32 filled; } Writer;

INLINE void put_unchecked(Writer *w, u64 value, u32 width) {  // up to 56 bits
    w->pending |= value << w->filled;
    w->filled += width;
    *(any_u64 *)w->at = w->pending;
    w->at += w->filled >> 3;
    w->pending >>= w->filled & 56;
    w->filled &= 7;
}

INLINE void put(Writer *w, u64 value, u32 width) {
    if (w->at <= w->end) put_unchecked(w, value, width);
}

INLINE u32 zeros_of(u32 value, u32 low_bits) {
    u32 quotient = value >> low_bits;
    return quotient < UNARY_QUOTIENTS
        ? quotient : UNARY_QUOTIENTS - 1 + bit_length(quotient - UNARY_QUOTIENTS + 1ull);
}

INLINE u32 extra_bits(u32 zeros) { return most((i32)zeros - UNARY_QUOTIENTS, 0); }

INLINE u64 first_quotient(u32 zeros) {
    return least(zeros, UNARY_QUOTIENTS) + (1ull << extra_bits(zeros)) - 1;
}

static void put_numbers(Writer *writer, const u32 *values, u32 count, u32 low_bits) {
    Writer w = *writer;
    for (u32 i = 0; i < count; i++) {
        u32 zeros = zeros_of(values[i], low_bits);
        put(&w, 1ull << zeros, zeros + 1);
    }
    for (u32 i = 0; i < count; i++) {
        u32 zeros = zeros_of(values[i], low_bits);
        put(&w, values[i] - (first_quotient(zeros) << low_bits), low_bits + extra_bits(zeros));
    }
    *writer = w;
}

static void put_number(Writer *w, u32 value, u32 low_bits) { put_numbers(w, &value, 1, low_bits); }

// The low bits that suit a run: one less than its median's length.
static u32 low_bits_for(const u32 *values, u32 count) {
    u32 lengths[33] = {0}, length = 0;
    for (u32 i = 0; i < count; i++) lengths[bit_length(values[i])]++;
    for (u32 seen = lengths[0]; 2 * seen < count; seen += lengths[length]) length++;
    return most((i32)length - 1, 0);
}

static void put_run(Writer *w, const u32 *values, u32 count) {
    u32 low_bits = low_bits_for(values, count);
    put_number(w, low_bits, 0);
    put_numbers(w, values, count, low_bits);
}

// A reader's bytes are a copy with READER_PADDING zeros after them. A read may start anywhere up to
// the end, and take as much as a tile can. After a fault, reads give numbers that are in range.
#define READER_PADDING (4 * TILE + 64)
typedef struct { const u8 *bytes; u64 at, end; int is_damaged; } Reader;  // counted in bits

INLINE u64 bits_at(const u8 *bytes, u64 at) { return *(any_u64 *)(bytes + (at >> 3)) >> (at & 7); }

INLINE void skip(Reader *r, u64 width) {
    r->at += width;
    if (r->at > r->end) r->at = r->end, r->is_damaged = 1;
}

INLINE u64 take(Reader *r, u32 width) {  // up to 56 bits
    u64 value = bits_at(r->bytes, r->at) & ((1ull << width) - 1);
    skip(r, width);
    return value;
}

static void take_numbers(Reader *reader, u32 *values, u32 count, u32 low_bits, u32 highest) {
    Reader r = *reader;
    for (u32 i = 0; i < count; i++) {
        values[i] = __builtin_ctzll(bits_at(r.bytes, r.at) | 1ull << (MOST_ZEROS + 1));
        skip(&r, values[i] + 1);
    }
    for (u32 i = 0; i < count; i++) {
        u32 width = low_bits + extra_bits(values[i]);
        u64 value = width > 32 ? ~0ull : (first_quotient(values[i]) << low_bits) + take(&r, width);
        if (value > highest) value = 0, r.is_damaged = 1;
        values[i] = (u32)value;
    }
    *reader = r;
}

static u32 take_number(Reader *r, u32 low_bits, u32 highest) {
    u32 value;
    take_numbers(r, &value, 1, low_bits, highest);
    return value;
}

static void take_run(Reader *r, u32 *values, u32 count, u32 highest) {
    take_numbers(r, values, count, take_number(r, 0, 31), highest);
}
