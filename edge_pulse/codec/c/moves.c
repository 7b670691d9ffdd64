// One block of a patch as moves from its old words. ../moves/block.py is the reference, and gives
// the same bytes. docs/reference/patch-format.md specifies them. Calls share no state.

#include "words.h"

#include "strings.h"
#include "lists.h"
#include "ans.h"
#include "model.h"
#include "symbols.h"

#define EXPORT __attribute__((visibility("default")))

enum { UNCHANGED = 0, DOES_NOT_FIT = -1, NO_MEMORY = -2 };
enum { LISTED, MODELLED, SPLIT };  // a split block models its small floats and lists the rest

#define SPARSE_WORDS 32  // a block is sparse if fewer than one in so many changed
#define MOST_SMALL_WORDS 4096  // a list may beat the tables of so few
#ifndef LEAST_SPLIT_WORDS  // the fuzzer lowers it
#define LEAST_SPLIT_WORDS (1 << 17)
#endif

typedef struct {
    u32 *positions, *members, *spare;  // the first two have room for the block's words
    i32 *levels;
    u8 *bytes;
} Room;

static void free_room(Room room) {
    free(room.positions), free(room.members), free(room.spare), free(room.levels), free(room.bytes);
}

// Pages that a block does not use are never touched.
static int make_room(Room *room, u32 count, size_t bytes) {
    size_t each = 4 * (count + 8), spare = 4 * each + SPARE_FOR_SYMBOLS + 40 * MOST_LINES;
    *room = (Room){malloc(each), malloc(each), malloc(spare),
                   malloc(8 * MOST_LINES), malloc(bytes)};
    if (room->positions && room->members && room->spare && room->levels && room->bytes) return 1;
    free_room(*room);
    return 0;
}

static Form form_of(u32 size, u32 mantissa, u32 idle) {
    return (Form){size, mantissa > 0, idle, 8 * size - idle, mantissa - idle};
}

// Count the words that differ, and collect the bits that those have, before or after.
// Their positions are kept only while there are few enough for a list.
APART u32 find_changes(Block b, u32 *positions, u32 *used_bits) {
    u8 flags[TILE];
    u32 changed = 0, most_listed = most(b.count / SPARSE_WORDS, MOST_SMALL_WORDS);
    for (size_t start = 0; start < b.count; start += TILE) {
        size_t n = least(TILE, b.count - start);
        const u8 *olds = b.old + start * b.form.size, *news = b.new + start * b.form.size;
        u16 count = 0;
        FOR_SIZE(b.form.size, {
            Word used = 0;
            for (size_t i = 0; i < n; i++) {
                Word old = word_at(olds, SIZE, i), new = word_at(news, SIZE, i);
                Word differs = -(old != new);
                flags[i] = (u8)differs, count += differs & 1, used |= (old | new) & differs;
            }
            *used_bits |= used;
        })
        // A list is counted by what was written to it, since another thread may change the words.
        if (count && changed <= most_listed)
            changed = append_flagged(positions + changed, flags, start, n) - positions;
        else
            changed += count;
    }
    return changed;
}

// Find the old words whose magnitude is below `limit`. A decoder has all of them copied meanwhile.
INLINE u32 find_members(Block b, u32 limit, u32 *positions, int is_copying) {
    u8 flags[TILE];
    u32 *end = positions, size = b.form.size;
    for (size_t start = 0; start < b.count; start += TILE) {
        size_t n = least(TILE, b.count - start);
        const u8 *old = b.old + start * size;
        u8 *new = b.new + start * size;
        FOR_SIZE(size, for (size_t i = 0; i < n; i++) {
            Word word = word_at(old, SIZE, i);
            flags[i] = -((Word)(word << 1) < (Word)(limit << 1));
            if (is_copying) set_word(new, SIZE, i, word);
        })
        if (is_copying) prefetch(old, size);
        end = append_flagged(end, flags, start, n);
    }
    return end - positions;
}

static u8 *gather(const u8 *words, u32 size, const u32 *positions, u32 count, u32 *out) {
    FOR_SIZE(size, for (size_t i = 0; i < count; i++)
        set_word((u8 *)out, SIZE, i, word_at(words, SIZE, positions[i])))
    return (u8 *)out;
}

static void put_start(Writer *w, u32 style, Form f) {
    put(w, style, 2);
    put_number(w, f.idle, 0);
}

static void put_split(Writer *w, Block b, u32 changed, i32 scale, Room room) {
    // Words that change more often than about one time in 16 are modelled.
    u32 exponent = clamp((scale >> 2) + 4, 1, top_exponent(b.form));
    u32 limit = exponent << (b.form.mantissa + b.form.idle), size = b.form.size;
    put_start(w, SPLIT, b.form);
    put(w, scale - LEAST_SCALE, 11);
    put(w, exponent, 8);
    u32 listed = 0;
    for (u32 i = 0; i < changed; i++) {
        u32 at = room.positions[listed] = room.positions[i];
        listed += magnitude_of(form_of(size, 0, 0), word_at(b.old, size, at)) >= limit;
    }
    put_list(w, b, room.positions, listed, room.spare);
    u32 count = find_members(b, limit, room.members, 0);
    Block members = {gather(b.old, size, room.members, count, room.spare),
                     gather(b.new, size, room.members, count, room.spare + count),
                     count, 1, b.form};
    if (count) put_symbols(w, members, &(Model){.scale = scale}, room.spare + 2 * count);
}

// `steps` gets each axis's codes, MOST_LINES apart.
static void fit_levels(Block b, u32 changed, int is_masked, Model *model, u32 *steps, u32 *spare) {
    u32 lines[2] = {b.count / b.columns, b.columns};
    if (lines[0] < 2 || lines[1] < 2 || changed < 128) return;
    Sums sums[2];
    u64 *next = (u64 *)spare;
    for (int axis = 0; axis < 2; axis++) {
        u32 count = lines[axis] <= MOST_LINES ? lines[axis] : 0;
        sums[axis] = (Sums){memset(next, 0, 16 * count), next + count, count};
        next += 2 * count;
    }
    sum_lines(b, model->scale, is_masked, sums[0], sums[1]);
    i32 shifts[2], is_dense = is_masked || 2 * changed > b.count;
    for (int axis = 0; axis < 2; axis++)
        shifts[axis] = fit_axis(sums[axis], lines[!axis], is_dense, is_masked, model->axes + axis,
                                steps + axis * MOST_LINES);
    if (!model->axes[0].pitch && !model->axes[1].pitch) return;
    i32 scale = (model->scale & ~3) + shifts[!model->axes[0].pitch];
    model->scale = clamp(scale, LEAST_SCALE, MOST_SCALE);
}

static void put_modelled(Writer *w, Block b, const Model *model, const u32 *steps, Room room) {
    put_start(w, MODELLED, b.form);
    put(w, model->scale - LEAST_SCALE, 11);
    for (int axis = 0; axis < 2; axis++) {
        put_number(w, model->axes[axis].pitch, 1);
        if (model->axes[axis].pitch)
            put_run(w, steps + axis * MOST_LINES, axis ? b.columns : b.count / b.columns);
    }
    put_symbols(w, b, model, room.spare);
}

// Write at most `count * size` bytes to `out`, which has 16 more. Returns how many, or a code.
EXPORT i64 write_moves(const u8 *old, const u8 *new, u32 count, u32 columns, u32 size,
                       u32 mantissa, u8 *out) {
    Block b = {old, (u8 *)new, count, columns, form_of(size, mantissa, 0)};
    u32 used_bits = 0, most_bytes = count * size;
    Room room;
    if (!make_room(&room, count, most_bytes + 16)) return NO_MEMORY;
    u32 changed = find_changes(b, room.positions, &used_bits);
    if (!changed) return free_room(room), UNCHANGED;
    b.form = form_of(size, mantissa, __builtin_ctz(used_bits | 1u << mantissa));
    Writer best = {.at = out, .end = out + most_bytes};
    int is_masked, is_sparse = SPARSE_WORDS * changed < count, has_body = 0;
    int may_list = is_sparse || count <= MOST_SMALL_WORDS;
    if (count >= 64 && changed >= 24) {
        Model model = {fit_scale(b, changed, &is_masked),
                       {{0, room.levels}, {0, room.levels + MOST_LINES}}};
        if (is_sparse && mantissa && !is_masked && count >= LEAST_SPLIT_WORDS) {
            put_split(&best, b, changed, model.scale, room);
            may_list = 0, has_body = 1;
        } else {
            u32 *steps = room.spare + 8 * MOST_LINES;
            fit_levels(b, changed, is_masked, &model, steps, room.spare);
            has_body = mantissa || !is_sparse || model.axes[0].pitch || model.axes[1].pitch;
            if (has_body) put_modelled(&best, b, &model, steps, room);
        }
    }
    i64 length = has_body ? padded(&best) - out : most_bytes + 1;
    if (!has_body || may_list) {
        Writer listed = {.at = room.bytes, .end = room.bytes + most_bytes};
        put_start(&listed, LISTED, b.form);
        put_list(&listed, b, room.positions, changed, room.spare);
        i64 listed_length = padded(&listed) - room.bytes;
        if (listed_length < length) memcpy(out, room.bytes, length = listed_length);
    }
    free_room(room);
    return length <= most_bytes ? length : DOES_NOT_FIT;
}

static void take_split(Reader *r, Block b, Model *model, Room room) {
    u32 exponent = take(r, 8), size = b.form.size;
    if (!b.form.is_float || exponent > (u32)top_exponent(b.form)) r->is_damaged = 1;
    if (r->is_damaged) return;
    u32 count = find_members(b, exponent << (b.form.mantissa + b.form.idle), room.members, 1);
    take_list(r, b, room.spare);
    u8 *words = gather(b.old, size, room.members, count, room.positions);
    if (count) take_symbols(r, (Block){words, words, count, 1, b.form}, model, room.spare);
    FOR_SIZE(size, for (size_t i = 0; i < count; i++)
        set_word(b.new, SIZE, room.members[i], word_at(words, SIZE, i)))
}

static void take_modelled(Reader *r, Block b, Model *model, Room room) {
    for (int axis = 0; axis < 2; axis++) {
        u32 pitch = take_number(r, 1, MOST_PITCH), lines = axis ? b.columns : b.count / b.columns;
        if (!pitch) continue;
        if (lines > MOST_LINES) r->is_damaged = 1;
        if (r->is_damaged) return;
        model->axes[axis] = (Axis){pitch, room.levels + axis * MOST_LINES};
        take_run(r, room.spare, lines, 2 * (1 - LEAST_LEVEL));
        for (u32 i = 0; i < lines; i++)
            model->axes[axis].levels[i] = level_of(unzigzag(room.spare[i]), pitch);
    }
    take_symbols(r, b, model, room.spare);
}

// Fill `new` from bytes that nobody vouches for. Returns how many it took, or a code.
EXPORT i64 read_moves(const u8 *old, u8 *new, u32 count, u32 columns, u32 size, u32 mantissa,
                      const u8 *body, u32 body_bytes) {
    Room room;
    if (!make_room(&room, count, body_bytes + READER_PADDING)) return NO_MEMORY;
    memcpy(room.bytes, body, body_bytes);
    memset(room.bytes + body_bytes, 0, READER_PADDING);
    Reader r = {room.bytes, 0, 8ull * body_bytes, 0};
    u32 style = take(&r, 2), idle = take_number(&r, 0, mantissa);
    Block b = {old, new, count, columns, form_of(size, mantissa, idle)};
    Model model = {.scale = style == LISTED ? 0 : (i32)take(&r, 11) + LEAST_SCALE};
    if (style == LISTED) memcpy(new, old, count * size), take_list(&r, b, room.spare);
    else if (style == MODELLED) take_modelled(&r, b, &model, room);
    else if (style == SPLIT) take_split(&r, b, &model, room);
    else r.is_damaged = 1;
    free_room(room);
    return r.is_damaged ? DOES_NOT_FIT : (i64)(r.at + 7) / 8;
}

#if defined(__x86_64__)
EXPORT int has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
}
#endif
