// How far each word is expected to move, in quarters of an octave. A word of exponent e moves about
// 2 ** ((scale + row level + column level) / 4 - e) values. ../moves/model.py is the reference.

#define LEAST_SCALE (-64)
#define MOST_SCALE 1200
#define MOST_PITCH 8
#define LEAST_LEVEL (-32)
#define MOST_LEVEL 24
#define STILL_LEVEL (-4096)  // stands for every level below the least: the line did not move
#define MOST_LINES 16384
#define SAMPLE 256
#define UNIT_BITS 8  // of a sum of distances, below the expected move

typedef struct {
    u32 pitch;    // 0 if the lines have no levels
    i32 *levels;  // room for MOST_LINES
} Axis;

typedef struct {
    i32 scale;
    Axis axes[2];  // rows, then columns
} Model;

INLINE i32 level_of(i32 step, u32 pitch) {
    return step * (i32)pitch < LEAST_LEVEL ? STILL_LEVEL : step * (i32)pitch;
}

static void tile_scales(const Model *m, Block b, u32 start, u32 n, i32 *restrict scales) {
    const Axis *rows = m->axes, *columns = m->axes + 1;
    u32 width = rows->pitch || columns->pitch ? b.columns : b.count;
    for (u32 row = start / width, column = start % width, run; n; n -= run, row++, column = 0) {
        i32 scale = m->scale + (rows->pitch ? rows->levels[row] : 0);
        run = least(n, width - column);
        if (columns->pitch)
            for (size_t i = 0; i < run; i++) scales[i] = scale + columns->levels[column + i];
        else
            for (size_t i = 0; i < run; i++) scales[i] = scale;
        scales += run;
    }
}

// 4 * log2(x), rounded, for x above 0.
static i32 quarters(double x) {
    union { double real; u64 bits; } value = {x};
    u32 fraction = value.bits >> 44 & 255;
    return 4 * ((i32)(value.bits >> 52) - 1023) + (fraction >= 23) + (fraction >= 76) +
           (fraction >= 139) + (fraction >= 213);
}

static double factor_of(i32 level) {
    static const double ROOTS[] = {1, 1.1892, 1.4142, 1.6818};
    return ROOTS[level & 3] * (double)(1 << ((level >> 2) + 12)) / 4096;
}

static u32 next_change(Block b, u32 at, u32 end) {
    u32 size = b.form.size, lane = 8 / size;
    while (at + lane <= end && *(any_u64 *)(b.old + at * size) == *(any_u64 *)(b.new + at * size))
        at += lane;
    while (at < end && word_at(b.old, size, at) == word_at(b.new, size, at)) at++;
    return at;
}

// Estimate the scale from the first change in each of some stretches. Changes that are mostly long
// were not thinned out by rounding, so then the unchanged words are *masked*, and say nothing.
static i32 fit_scale(Block b, u32 changed, int *is_masked) {
    u32 moves[SAMPLE], octaves[SAMPLE], lengths[256 + 33] = {0}, count = 0, long_ones = 0;
    for (u32 start = 0, step = b.count / SAMPLE + 1; start < b.count; start += step) {
        u32 end = least(start + step, b.count), at = next_change(b, start, end);
        if (at == end) continue;
        Form f = b.form;
        u32 old = word_at(b.old, f.size, at) >> f.idle, new = word_at(b.new, f.size, at) >> f.idle;
        i32 floor = f.is_float ? most(most(exponent_of(f, old), exponent_of(f, new)), 1) : 0;
        u32 move = distance(floor ? rank_move(f, old, new, floor) : move_of(f, old, new));
        moves[count] = move += !move, octaves[count++] = floor;
        lengths[bit_length(move) + floor]++, long_ones += move >= 8;
    }
    if (!count) return *is_masked = 0, LEAST_SCALE;  // another thread has undone the changes
    i32 top = 0;  // nine in ten are below 2 ** top, and 16 times that is the most that counts
    for (u32 seen = 0; 10 * seen < 9 * count; seen += lengths[top]) top++;
    u64 sum = 0;
    for (u32 i = 0; i < count; i++) {
        u64 move = (u64)moves[i] << 20 >> clamp(top + 4 - (i32)octaves[i], 0, 63);
        sum += move < 1 << 20 ? move : 1 << 20;
    }
    *is_masked = 2 * long_ones > count;
    double mean = (double)(sum + 1) / count * (*is_masked ? b.count : changed) / b.count;
    return clamp(quarters(mean) + 4 * (top - 16), LEAST_SCALE, MOST_SCALE);
}

// Each word's distance, and how much it tells: a word that rarely changes tells little.
APART void tile_distances(Form f, i32 scale, int is_masked, size_t n, const u32 *restrict olds,
                          const u32 *restrict news, u32 *restrict moved, u32 *restrict expected) {
    i32 octave = scale >> 2, muted = is_masked ? 6 : 0;
    i32 floor = f.is_float ? clamp(octave - UNIT_BITS, 1, top_exponent(f))
                           : most(octave - UNIT_BITS, 0);
#define EACH(MOVE, EXPONENT) \
    for (size_t i = 0; i < n; i++) { \
        u32 old = olds[i] >> f.idle, new = news[i] >> f.idle, is_changed = olds[i] != news[i]; \
        i32 quiet = (EXPONENT) - octave; \
        u32 move = distance(MOVE); \
        move = (move < 1 << 14 ? move : 1 << 14) << clamp(quiet + UNIT_BITS, 0, UNIT_BITS); \
        moved[i] = clamp(move, is_changed, 1 << 14); \
        expected[i] = 65536u >> (clamp(quiet, 0, 16) + choose(is_changed, 0, muted)); \
    }
    if (f.is_float) EACH(rank_move(f, old, new, floor), most(exponent_of(f, old), floor))
    else EACH(move_of(f, old, new) >> floor, floor)
#undef EACH
}

typedef struct { u64 *moved, *expected; u32 count; } Sums;  // by line

static void sum_lines(Block b, i32 scale, int is_masked, Sums rows, Sums columns) {
    u32 olds[TILE], news[TILE], moved[TILE], expected[TILE];
    for (u32 start = 0, row = 0, column = 0; start < b.count; start += TILE) {
        u32 n = least(TILE, b.count - start);
        load_tile(b.old, b.form.size, start, n, olds);
        load_tile(b.new, b.form.size, start, n, news);
        tile_distances(b.form, scale, is_masked, n, olds, news, moved, expected);
        for (size_t at = 0, run; at < n; at += run) {
            run = least(n - at, b.columns - column);
            u32 row_moved = 0, row_expected = 0;
            for (size_t i = at; i < at + run; i++)
                row_moved += moved[i], row_expected += expected[i];
            if (rows.count) rows.moved[row] += row_moved, rows.expected[row] += row_expected;
            if (columns.count) {
                for (size_t i = 0; i < run; i++) columns.moved[column + i] += moved[at + i];
                for (size_t i = 0; i < run; i++) columns.expected[column + i] += expected[at + i];
            }
            if ((column += run) == b.columns) column = 0, row++;
        }
    }
}

// Distances are about exponential where most words move, and changes about Poisson elsewhere.
static double nats_of(double moved, double expected, i32 level, int is_dense) {
    double log = level * 0.1733;
    return is_dense ? expected * log + moved * factor_of(-level)
                    : expected * factor_of(level) - moved * log;
}

// Give the lines levels if those save more than they cost. `steps` gets their zigzag codes.
// Returns the level of all lines together.
static i32 fit_axis(Sums s, u32 length, int is_dense, int is_masked, Axis *axis, u32 *steps) {
    u64 all_moved = 0, all_expected = 0;
    for (u32 i = 0; i < s.count; i++) all_moved += s.moved[i], all_expected += s.expected[i];
    if (!all_moved || !all_expected) return 0;
    // Both are brought to one total: that of the words for distances, or of the changes.
    double total = is_dense ? all_expected / 65536.0 : all_moved / (double)(1 << UNIT_BITS);
    double per_moved = total / all_moved, per_expected = total / all_expected;
    if (total < s.count) return 0;
    u32 pitch = 1;
    while (pitch < MOST_PITCH && (pitch + 0.5) * (pitch + 0.5) * total < 128 * s.count) pitch++;
    i32 lowest = LEAST_LEVEL / (i32)pitch, highest = MOST_LEVEL / (i32)pitch;
    i64 gain = 0;  // in sixteenths of a nat
    for (u32 i = 0; i < s.count; i++) {
        double moved = s.moved[i] * per_moved, expected = s.expected[i] * per_expected;
        i32 guess = quarters((moved + 0.0625) / (expected + 0.0625)) / (i32)pitch, best = 0;
        double even = nats_of(moved, expected, 0, is_dense), least_cost = even, saved = 0;
        for (i32 near = guess - 1; near <= guess + 1; near++) {
            i32 step = clamp(near, lowest, highest);
            double nats = nats_of(moved, expected, step * (i32)pitch, is_dense);
            double cost = nats + 0.69 * zeros_of(zigzag(step), 0);
            if (cost < least_cost) least_cost = cost, best = step, saved = even - nats;
        }
        if (!s.moved[i] && (is_masked || expected >= 16))
            best = lowest - 1, saved = is_masked ? length / 2.0 : expected;
        axis->levels[i] = level_of(best, pitch), steps[i] = zigzag(best), gain += (i64)(16 * saved);
    }
    u32 low_bits = low_bits_for(steps, s.count);
    for (u32 i = 0; i < s.count; i++) {
        u32 zeros = zeros_of(steps[i], low_bits);
        gain -= 11 * (zeros + 1 + low_bits + extra_bits(zeros));
    }
    if (gain <= 16 * 60) return 0;  // more contexts need more weights
    axis->pitch = pitch;
    return quarters((double)all_moved * (65536 >> UNIT_BITS) / all_expected);
}
