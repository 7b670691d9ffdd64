// A list of changes: where they are, their signs, and the sizes of those that are not 1.
// ../moves/lists.py is the reference.

INLINE u32 gap_bits(u32 listed, u32 size) {
    return most((i32)bit_length((size - listed / 2) * 25ull / (26ull * listed)) - 1, 0);
}

// Write the numbers below `size` that are not among the rising `listed`.
static void complement(const u32 *listed, u32 count, u32 size, u32 *out) {
    for (u32 at = 0, i = 0; at < size; at++) {
        if (i < count && listed[i] == at) i++;
        else *out++ = at;
    }
}

// `spare` has room for half of `size`.
static void put_positions(Writer *w, const u32 *positions, u32 count, u32 size, u32 *spare) {
    u32 is_inverted = 2 * count > size, listed = is_inverted ? size - count : count;
    put(w, is_inverted, 1);
    put_number(w, listed, 1);
    if (!listed) return;
    if (is_inverted) complement(positions, count, size, spare);
    else memcpy(spare, positions, 4 * listed);
    for (u32 i = listed - 1; i; i--) spare[i] -= spare[i - 1] + 1;
    put_numbers(w, spare, listed, gap_bits(listed, size));
}

static u32 take_positions(Reader *r, u32 *positions, u32 size, u32 *spare) {
    u32 is_inverted = take(r, 1), listed = take_number(r, 1, size / 2);
    u32 *list = is_inverted ? spare : positions;
    if (listed) take_numbers(r, list, listed, gap_bits(listed, size), size);
    for (u32 i = 0, next = 0; i < listed; next = list[i++] + 1) {
        list[i] += next;
        if (list[i] >= size) r->is_damaged = 1;
    }
    if (r->is_damaged) return 0;
    if (is_inverted) complement(list, listed, size, positions);
    return is_inverted ? size - listed : listed;
}

// `spare` has room for 2.5 times the block's words.
static void put_list(Writer *w, Block b, const u32 *positions, u32 count, u32 *spare) {
    put_positions(w, positions, count, b.count, spare);
    u32 *large = spare, *sizes = spare + count, large_count = 0;
    for (u32 i = 0; i < count; i++) {
        u32 old = word_at(b.old, b.form.size, positions[i]) >> b.form.idle;
        i32 move = move_of(b.form, old, word_at(b.new, b.form.size, positions[i]) >> b.form.idle);
        put(w, move < 0, 1);
        if (distance(move) > 1) large[large_count] = i, sizes[large_count++] = distance(move) - 2;
    }
    put_positions(w, large, large_count, count, sizes + count);
    if (large_count) put_run(w, sizes, large_count);
}

// The new words start as the old ones. `spare` has room for three times as many.
static void take_list(Reader *r, Block b, u32 *spare) {
    u32 *positions = spare, count = take_positions(r, positions, b.count, spare + b.count);
    Reader signs = *r;
    skip(r, count);
    u32 *large = positions + count, *sizes = large + count;
    u32 large_count = take_positions(r, large, count, sizes);
    if (large_count) take_run(r, sizes, large_count, UINT32_MAX);
    for (u32 i = 0, j = 0; i < count; i++) {
        u32 move = (j < large_count && large[j] == i ? sizes[j++] + 2 : 1) << b.form.idle;
        u32 old = word_at(b.old, b.form.size, positions[i]);
        set_word(b.new, b.form.size, positions[i], old + choose(take(&signs, 1), -move, move));
    }
}
