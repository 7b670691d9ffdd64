// Every word as a symbol in a context, and fine bits. ../moves/symbols.py is the reference.

enum { SAME, ESCAPE, FIRST_MOVE };  // symbols; an escape's fine bits are the whole word
#define ZERO_CONTEXT 19  // old zeros and subnormals, which often stay put

// Below its floor a word counts in steps of a quarter to an eighth of the expected move.
INLINE i32 floor_of(Form f, int is_float, i32 scale) {
    return clamp((scale >> 2) - 2, is_float, is_float ? top_exponent(f) : (i32)f.bits - 1);
}

// Quiet contexts span an octave of the expected move, and busy ones half of one.
INLINE u32 context_of(Form f, int is_float, u32 old, i32 scale, i32 floor) {
    i32 exponent = is_float ? exponent_of(f, old) : 0;
    i32 excess = clamp(scale - 4 * most(exponent, floor), -48, 11);
    u32 context = most((excess + 48) >> 2, (excess + 26) >> 1);
    return choose(is_float & !exponent, ZERO_CONTEXT, context);
}

INLINE void describe_as(int is_float, Form f, size_t n, const u32 *restrict olds,
                        const u32 *restrict news, const i32 *restrict scales, u16 *restrict items,
                        u32 *restrict fines, u32 *restrict widths) {
    for (size_t i = 0; i < n; i++) {
        u32 old = olds[i] >> f.idle, new = news[i] >> f.idle, move, width, fine;
        i32 floor = floor_of(f, is_float, scales[i]);
        if (is_float) {
            u32 rank = rank_of(f, new, floor);
            move = rank - rank_of(f, old, floor), width = fine_width(f, rank, floor), fine = new;
        } else {
            fine = (u32)move_of(f, old, new) + (1u << floor >> 1);
            move = (i32)fine >> floor, width = floor;
        }
        u32 code = zigzag(move), is_far = code >= SYMBOLS - FIRST_MOVE;
        u32 is_changed = olds[i] != news[i];
        u32 symbol = choose(is_changed, choose(is_far, ESCAPE, FIRST_MOVE + code), SAME);
        items[i] = context_of(f, is_float, old, scales[i], floor) << 8 | symbol;
        fines[i] = choose(is_changed, choose(is_far, new, fine ^ fine >> width << width), 0);
        widths[i] = choose(is_changed, choose(is_far, f.bits, width), 0);
    }
}

APART void describe(Form f, size_t n, const u32 *restrict olds, const u32 *restrict news,
                    const i32 *restrict scales, u16 *restrict items, u32 *restrict fines,
                    u32 *restrict widths) {
    if (f.is_float) describe_as(1, f, n, olds, news, scales, items, fines, widths);
    else describe_as(0, f, n, olds, news, scales, items, fines, widths);
}

INLINE int has_any(const u32 *widths, size_t n) {
    u32 any = 0;
    for (size_t i = 0; i < n; i++) any |= widths[i];
    return any != 0;
}

APART void put_fines(Writer *writer, Form f, size_t n, const u32 *fines, const u32 *widths) {
    Writer w = *writer;
    size_t i = 0;
    if (f.bits <= 16)
        for (; i + 3 <= n; i += 3) {
            u64 three = ((u64)fines[i + 2] << widths[i + 1] | fines[i + 1]) << widths[i] | fines[i];
            put_unchecked(&w, three, widths[i] + widths[i + 1] + widths[i + 2]);
        }
    for (; i < n; i++) put_unchecked(&w, fines[i], widths[i]);
    *writer = w;
}

INLINE u8 *padded(Writer *w) {
    put(w, 0, -w->filled & 7);
    return w->at;
}

static void put_bytes(Writer *w, const void *bytes, size_t size) {
    if (w->at <= w->end && size <= (size_t)(w->end - w->at))
        memcpy(w->at, bytes, size), w->at += size;
    else
        w->at = w->end + 1;
}

// `spare` has 8 bytes for each word, and SPARE_FOR_SYMBOLS more.
#define SPARE_FOR_SYMBOLS (4 * SLOTS * CONTEXTS)
static void put_symbols(Writer *w, Block b, const Model *model, u32 *spare) {
    u32 olds[TILE], news[TILE], fines[TILE], widths[TILE], states[1 << MOST_LANE_BITS];
    i32 scales[TILE];
    u32 *table = spare;  // of counts at first
    u16 *items = (u16 *)(table + 256 * CONTEXTS), *words_end = items + 2 * b.count + 8;
    Writer fine = {.at = (u8 *)words_end};
    memset(table, 0, 4 * 256 * CONTEXTS);
    for (u32 start = 0; start < b.count; start += TILE) {
        u32 n = least(TILE, b.count - start);
        load_tile(b.old, b.form.size, start, n, olds);
        load_tile(b.new, b.form.size, start, n, news);
        tile_scales(model, b, start, n, scales);
        describe(b.form, n, olds, news, scales, items + start, fines, widths);
        if (has_any(widths, n)) put_fines(&fine, b.form, n, fines, widths);
        for (const u16 *item = items + start, *end = item + n; item < end; item++) table[*item]++;
    }
    u32 fine_bytes = fine.at - (u8 *)words_end + (fine.filled > 0), changed = b.count;
    for (u32 context = 0; context < CONTEXTS; context++) changed -= table[context << 8 | SAME];
    // A lane costs three bytes, so there is one for about 2 KiB of output.
    u32 wanted = most((fine_bytes + changed / 2) / 2048, b.count / 32768);
    u32 lane_bits = clamp(bit_length(wanted) - 1, 0, MOST_LANE_BITS);
    Weights weights;
    weigh(table, &weights);
    fill_encoding(&weights, table);
    u16 *words = encode_items(states, 1 << lane_bits, table, items, b.count, words_end);
    put_weights(w, &weights);
    put_number(w, lane_bits, 0);
    put_number(w, words_end - words, 6);
    padded(w);
    put_bytes(w, states, 4 << lane_bits);
    put_bytes(w, words, 2 * (words_end - words) + fine_bytes);
}

INLINE void foresee_as(int is_float, Form f, size_t n, const u32 *restrict olds,
                       i32 *restrict scales, u32 *restrict items) {
    for (size_t i = 0; i < n; i++) {
        i32 floor = floor_of(f, is_float, scales[i]);
        items[i] = context_of(f, is_float, olds[i] >> f.idle, scales[i], floor);
        scales[i] = floor;
    }
}

// Find the contexts, and turn the scales into floors.
APART void foresee(Form f, size_t n, const u32 *restrict olds, i32 *restrict scales,
                   u32 *restrict items) {
    if (f.is_float) foresee_as(1, f, n, olds, scales, items);
    else foresee_as(0, f, n, olds, scales, items);
}

// Find the new ranks, and the widths of their fine bits.
APART void place(Form f, size_t n, const u32 *restrict olds, const i32 *restrict floors,
                 const u32 *restrict symbols, u32 *restrict ranks, u32 *restrict widths) {
#define EACH(OLD_RANK, WIDTH) \
    for (size_t i = 0; i < n; i++) { \
        u32 rank = ranks[i] = (OLD_RANK) + unzigzag(symbols[i] - FIRST_MOVE); \
        (void)rank; \
        widths[i] = choose(symbols[i] == SAME, 0, choose(symbols[i] == ESCAPE, f.bits, WIDTH)); \
    }
    if (f.is_float) EACH(rank_of(f, olds[i] >> f.idle, floors[i]), fine_width(f, rank, floors[i]))
    else EACH(0u, floors[i])
#undef EACH
}

// Each field is left with the bits that follow it on top.
APART void take_fines(Reader *r, Form f, size_t n, const u32 *restrict widths,
                      u32 *restrict fines) {
    u64 at = r->at;
    const u8 *bytes = r->bytes;
    size_t i = 0;
    if (f.bits <= 16)
        for (; i + 3 <= n; i += 3) {
            u64 three = bits_at(bytes, at), first = widths[i], both = first + widths[i + 1];
            fines[i] = (u32)three, fines[i + 1] = (u32)(three >> first);
            fines[i + 2] = (u32)(three >> both);
            at += both + widths[i + 2];
        }
    for (; i < n; at += widths[i++]) fines[i] = (u32)bits_at(bytes, at);
    skip(r, at - r->at);
}

// Turn the old words into the new ones.
APART void rebuild(Form f, size_t n, u32 *restrict words, const i32 *restrict floors,
                   const u32 *restrict symbols, const u32 *restrict ranks,
                   const u32 *restrict widths, const u32 *restrict fines) {
#define EACH(MOVED) \
    for (size_t i = 0; i < n; i++) { \
        u32 width = widths[i] & 31, fine = fines[i] ^ fines[i] >> width << width; \
        u32 word = choose(symbols[i] == ESCAPE, fines[i], MOVED); \
        words[i] = choose(symbols[i] == SAME, words[i], word << f.idle); \
    }
    if (f.is_float) EACH(float_of(f, ranks[i], floors[i], width, fine))
    else EACH((words[i] >> f.idle) + (ranks[i] << width) + fine - (1u << width >> 1))
#undef EACH
}

// `spare` has SPARE_FOR_SYMBOLS bytes. The old and the new words may be the same memory.
static void take_symbols(Reader *r, Block b, const Model *model, u32 *spare) {
    u32 words[TILE], symbols[TILE], ranks[TILE], widths[TILE], fines[TILE] = {0};
    u32 states[1 << MOST_LANE_BITS];
    i32 floors[TILE];
    Weights weights;
    take_weights(r, &weights);
    u32 lanes = 1 << take_number(r, 0, MOST_LANE_BITS), word_count = take_number(r, 6, b.count);
    skip(r, -r->at & 7);
    memcpy(states, r->bytes + r->at / 8, 4 * lanes);
    skip(r, 32 * lanes);
    const any_u16 *in = (const any_u16 *)(r->bytes + r->at / 8);
    skip(r, 16 * word_count);
    const any_u16 *in_end = (const any_u16 *)(r->bytes + r->at / 8);
    fill_decoding(&weights, spare);
    for (u32 start = 0; start < b.count && !r->is_damaged; start += TILE) {
        u32 n = least(TILE, b.count - start);
        load_tile(b.old, b.form.size, start, n, words);
        tile_scales(model, b, start, n, floors);
        foresee(b.form, n, words, floors, symbols);
        in = decode_items(states, lanes, spare, symbols, n, in);
        r->is_damaged |= in > in_end;
        place(b.form, n, words, floors, symbols, ranks, widths);
        if (has_any(widths, n)) take_fines(r, b.form, n, widths, fines);
        rebuild(b.form, n, words, floors, symbols, ranks, widths, fines);
        store_tile(b.new, b.form.size, start, n, words);
    }
}
