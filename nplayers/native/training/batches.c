/* What a step starts from: its batch, cropped, flipped and shrunk, and its random words. */

#include "team.h"

/* A sample has four axes, of which the first `4 - moved` are never shifted. Steps are in bytes. */
typedef struct { isize count, item, moved, reflect, step, sizes[4], steps[4]; } sampling;

typedef struct {
    const sampling *s;
    const char *samples, *picks;
    const isize *rows;
    char *out;
    isize each;
} gathering;

/* Where the place `at` of a padded axis is read, or -1 for a zero. */
INLINE isize source_of(isize at, isize size, isize reflect)
{
    if (at >= 0 && at < size) return at;
    return !reflect ? -1 : at < 0 ? -at : 2 * (size - 1) - at;
}

INLINE void take_line(const sampling *s, const char *from, isize shift, int mirrored, char *to,
                      const isize item)
{
    const isize size = s->sizes[3], step = s->steps[3];
    const isize first = most(-shift, 0), end = least(size - shift, size);
    const isize origin = mirrored ? size - 1 : 0, way = mirrored ? -1 : 1;
    if (!mirrored && step == item)
        memcpy(to + first * item, from + (first + shift) * item, (size_t)((end - first) * item));
    else
        for (isize i = first; i < end; i++)
            memcpy(to + (origin + way * i) * item, from + (i + shift) * step, (size_t)item);
    for (isize i = shift < 0 ? 0 : end; i < (shift < 0 ? first : size); i++) {
        const isize at = source_of(i + shift, size, s->reflect);
        if (at < 0) memset(to + (origin + way * i) * item, 0, (size_t)item);
        else memcpy(to + (origin + way * i) * item, from + at * step, (size_t)item);
    }
}

/* A pick is a packed record: the row, a shift for each moved axis, and a byte for the flip. */
static void take_sample(const gathering *g, isize number)
{
    const sampling *s = g->s;
    const isize word = sizeof(isize), line = s->sizes[3] * s->item;
    const char *pick = g->picks + number * ((1 + s->moved) * word + 1);
    isize row, shifts[4] = {0}, at[3];
    memcpy(&row, pick, (size_t)word);
    memcpy(shifts + 4 - s->moved, pick + word, (size_t)(s->moved * word));
    const int mirrored = pick[(1 + s->moved) * word];
    const char *sample = g->samples + (g->rows ? g->rows[row] : row) * s->step;
    char *to = g->out + number * s->sizes[0] * s->sizes[1] * s->sizes[2] * line;
    for (at[0] = 0; at[0] < s->sizes[0]; at[0]++)
        for (at[1] = 0; at[1] < s->sizes[1]; at[1]++)
            for (at[2] = 0; at[2] < s->sizes[2]; at[2]++, to += line) {
                const isize z = source_of(at[1] + shifts[1], s->sizes[1], s->reflect);
                const isize y = source_of(at[2] + shifts[2], s->sizes[2], s->reflect);
                if (z < 0 || y < 0) {
                    memset(to, 0, (size_t)line);
                    continue;
                }
                const char *from = sample + at[0] * s->steps[0] + z * s->steps[1] + y * s->steps[2];
                if (s->item == 1) take_line(s, from, shifts[3], mirrored, to, 1);
                else if (s->item == 4) take_line(s, from, shifts[3], mirrored, to, 4);
                else take_line(s, from, shifts[3], mirrored, to, s->item);
            }
}

static void gather_task(const void *job, isize index, float *scratch UNUSED)
{
    const gathering *g = job;
    const isize end = least((index + 1) * g->each, g->s->count);
    for (isize number = index * g->each; number < end; number++) take_sample(g, number);
}

EXPORT void take_batch(resources *call, const sampling *s, const char *samples, const isize *rows,
                       const char *picks, char *out)
{
    const isize size = s->sizes[0] * s->sizes[1] * s->sizes[2] * s->sizes[3];
    gathering g = {s, samples, picks, rows, out, parts_of(STREAM, size)};
    if (reserved(call, 0)) share(call, gather_task, &g, parts_of(s->count, g.each));
}

typedef struct { isize size; const unsigned char *pixels; float *out; } converting;

static void pixels_task(const void *job, isize index, float *scratch UNUSED)
{
    const converting c = *(const converting *)job;
    const isize end = least((index + 1) * STREAM, c.size);
    INDEPENDENT for (isize i = index * STREAM; i < end; i++) c.out[i] = c.pixels[i] / 255.0f;
}

EXPORT void from_pixels(resources *call, isize size, const unsigned char *pixels, float *out)
{
    converting c = {size, pixels, out};
    if (reserved(call, 0)) share(call, pixels_task, &c, parts_of(size, STREAM));
}

/* Planes of (height, width) become (rows, columns). For each axis, `spans` has the first and the
 * end of the old pixels under each new one, and `means` a row of their fractions. */
typedef struct { isize planes, height, width, rows, columns, is_pixels; } shrinking;

typedef struct {
    const shrinking *s;
    const void *x;
    const isize *spans[2];
    const float *means[2];
    void *out;
} shrinking_job;

static void shrink_task(const void *job, isize plane, float *line)
{
    const shrinking_job *j = job;
    const shrinking s = *j->s;
    for (isize row = 0; row < s.rows; row++) {
        memset(line, 0, (size_t)s.width * sizeof(float));
        for (isize y = j->spans[0][2 * row]; y < j->spans[0][2 * row + 1]; y++) {
            const float share_of = j->means[0][row * s.height + y];
            const isize start = (plane * s.height + y) * s.width;
            const unsigned char *pixels = j->x;
            const float *values = j->x;
            if (s.is_pixels)
                INDEPENDENT for (isize x = 0; x < s.width; x++) line[x] += share_of * pixels[start + x];
            else
                INDEPENDENT for (isize x = 0; x < s.width; x++) line[x] += share_of * values[start + x];
        }
        for (isize column = 0, to = (plane * s.rows + row) * s.columns; column < s.columns; column++) {
            float mean = 0;
            for (isize x = j->spans[1][2 * column]; x < j->spans[1][2 * column + 1]; x++)
                mean += j->means[1][column * s.width + x] * line[x];
            if (s.is_pixels) ((unsigned char *)j->out)[to + column] = (unsigned char)rintf(mean);
            else ((float *)j->out)[to + column] = mean;
        }
    }
}

EXPORT void shrink(resources *call, const shrinking *s, const void *x, const isize *row_spans,
                   const float *row_means, const isize *column_spans, const float *column_means,
                   void *out)
{
    shrinking_job j = {s, x, {row_spans, column_spans}, {row_means, column_means}, out};
    if (reserved(call, s->width)) share(call, shrink_task, &j, s->planes);
}

INLINE uint32_t hashed_on(uint32_t word, uint32_t *state, uint32_t factor)
{
    word ^= *state;
    word *= *state *= factor;
    return word ^ word >> 16;
}

/* NumPy's SeedSequence([seed, *index, draw]).generate_state(2), for numbers of 32 bits. */
EXPORT void random_words(resources *call UNUSED, isize seed, const int64_t *index, isize draw,
                         uint32_t *out)
{
    uint32_t pool[4] = {(uint32_t)seed, (uint32_t)*index, (uint32_t)draw, 0}, state = 0x43B0D7E5u;
    for (int i = 0; i < 4; i++) pool[i] = hashed_on(pool[i], &state, 0x931E8875u);
    for (int from = 0; from < 4; from++)
        for (int to = 0; to < 4; to++) {
            if (to == from) continue;
            const uint32_t other = hashed_on(pool[from], &state, 0x931E8875u);
            const uint32_t word = 0xCA01F9DDu * pool[to] - 0x4973F715u * other;
            pool[to] = word ^ word >> 16;
        }
    state = 0x8B51F9DDu;
    for (int i = 0; i < 2; i++) out[i] = hashed_on(pool[i], &state, 0x58F38DEDu);
}
