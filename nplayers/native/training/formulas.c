/* Any element-wise formula, over arrays of any steps and types.
 *
 * `nplayers.native.formulas` traces a Python function into a list of instructions. Each runs over a
 * block of elements that stays in the fastest cache, so a formula passes over memory only once. */

#include "../exponential.h"
#include "team.h"

#define FORMULA_BLOCK 1024
#define FORMULA_AXES 8
#define FORMULA_ARRAYS 16
#define FORMULA_LENGTH 96

/* The operations, each for floats and for doubles. A truth is 1 or 0. */
#define BOTH(X, name, expression) X(name, expression, expression)
#define OPERATIONS(X)                                          \
    BOTH(X, add, a + b)                                        \
    BOTH(X, subtract, a - b)                                   \
    BOTH(X, multiply, a * b)                                   \
    BOTH(X, divide, a / b)                                     \
    BOTH(X, negative, -a)                                      \
    BOTH(X, maximum, ((a > b) | (a != a)) ? a : b)             \
    BOTH(X, minimum, ((a < b) | (a != a)) ? a : b)             \
    BOTH(X, less, a < b ? 1 : 0)                               \
    BOTH(X, less_equal, a <= b ? 1 : 0)                        \
    BOTH(X, equal, a == b ? 1 : 0)                             \
    BOTH(X, not_equal, a != b ? 1 : 0)                         \
    BOTH(X, where, a != 0 ? b : c)                             \
    BOTH(X, sign, a > 0 ? 1 : a < 0 ? -1 : a)                  \
    BOTH(X, narrow, (float)a)                                  \
    X(absolute, fabsf(a), fabs(a))                             \
    X(floor, floorf(a), floor(a))                              \
    X(sqrt, sqrtf(a), sqrt(a))                                 \
    X(power, powf(a, b), pow(a, b))                            \
    X(exp, inline_exp(a), exp(a))                              \
    X(expm1, expm1f(a), expm1(a))                              \
    X(log, logf(a), log(a))                                    \
    X(log1p, log1pf(a), log1p(a))                              \
    X(tanh, inline_tanh(a), tanh(a))                           \
    X(sin, sinf(a), sin(a))                                    \
    X(cos, cosf(a), cos(a))

#define CODE(name, narrow, wide) CODE_##name,
enum { CODE_load, CODE_store, CODE_number, CODE_constant, OPERATIONS(CODE) };

#define TYPES(X, ...)                                                                         \
    X(0, float, __VA_ARGS__) X(1, double, __VA_ARGS__) X(2, uint8_t, __VA_ARGS__)             \
    X(3, int32_t, __VA_ARGS__) X(4, int64_t, __VA_ARGS__)

/* Registers `to` = operation(a, b, c). For `load` and `store`, b is an array; for `number`, it is
 * a place among the call's numbers. `home` is an array that may serve as the register, or -1. */
typedef struct { int32_t code, to, a, b, c, home; double constant; } instruction;

typedef struct {
    isize wide; /* Whether the registers hold doubles. */
    isize length, registers;
    instruction code[FORMULA_LENGTH];
    isize types[FORMULA_ARRAYS];
} program;

/* The innermost axis comes first, and there are at least two. Steps are in elements. */
typedef struct { isize rank, counts[FORMULA_AXES], steps[FORMULA_ARRAYS][FORMULA_AXES]; } loops;

typedef struct {
    const program *p;
    const loops *over;
    void *const *arrays;
    const double *numbers;
    isize columns, rows, blocks, each; /* A block's size; the blocks in all, and in a task. */
} evaluation;

/* A block's part of one array. */
typedef struct { isize start, rows, row, columns, column; } matrix;

#define EACH_CELL(statement)                                                    \
    for (isize r = 0; r < s.rows; r++, cells += s.row, values += s.columns) {   \
        if (s.column == 1) {                                                    \
            INDEPENDENT for (isize j = 0; j < s.columns; j++) { const isize i = j; statement; } \
        } else if (s.column == 0) {                                             \
            INDEPENDENT for (isize j = 0; j < s.columns; j++) { const isize i = 0; statement; } \
        } else {                                                                \
            for (isize j = 0, i = 0; j < s.columns; j++, i += s.column) statement; \
        }                                                                       \
    }

#define MOVE(number, type, real)                                     \
    case number: {                                                   \
        type *cells = (type *)array + s.start;                       \
        real *values = block;                                        \
        if (stores) EACH_CELL(cells[i] = (type)values[j])            \
        else EACH_CELL(values[j] = (real)cells[i])                   \
        break;                                                       \
    }

/* Load a register from an array, or store it. */
static void move_matrix(void *array, isize type, matrix s, void *block, isize wide, int stores)
{
    if (wide) switch (type) { TYPES(MOVE, double) }
    else switch (type) { TYPES(MOVE, float) }
}

#define OVER_BLOCK(real, expression)                                                  \
    INDEPENDENT for (isize i = 0; i < count; i++) {                                   \
        const real a UNUSED = ((const real *)x)[i], b UNUSED = ((const real *)y)[i];  \
        const real c UNUSED = ((const real *)z)[i];                                   \
        ((real *)out)[i] = expression;                                                \
    }

#define CASE(name, in_floats, in_doubles)         \
    case CODE_##name:                             \
        if (wide) OVER_BLOCK(double, in_doubles)  \
        else OVER_BLOCK(float, in_floats)         \
        break;

static void operate(int code, isize wide, isize count, const void *x, const void *y, const void *z,
                    void *out)
{
    switch (code) { OPERATIONS(CASE) }
}

static void fill_block(void *block, isize wide, isize count, double value)
{
    if (wide) for (isize i = 0; i < count; i++) ((double *)block)[i] = value;
    else for (isize i = 0; i < count; i++) ((float *)block)[i] = (float)value;
}

static matrix matrix_of(const evaluation *e, const isize *place, isize array)
{
    const isize *steps = e->over->steps[array], *counts = e->over->counts;
    matrix s = {0, least(e->rows, counts[1] - place[1]), steps[1],
                least(e->columns, counts[0] - place[0]), steps[0]};
    for (isize i = 0; i < e->over->rank; i++) s.start += place[i] * steps[i];
    if (s.row == s.columns * s.column) s.columns *= s.rows, s.rows = 1;
    return s;
}

/* Numbers have registers of their own, which only a task's `first` block has to fill. */
static void evaluate_block(const evaluation *e, const isize *place, int first, float *scratch)
{
    const program *p = e->p;
    const matrix own = matrix_of(e, place, 0);
    const isize count = own.rows * own.columns, pitch = FORMULA_BLOCK << p->wide;
    void *held[FORMULA_LENGTH];
    for (const instruction *op = p->code; op < p->code + p->length; op++) {
        void *out = scratch + op->to * pitch;
        const isize array = op->code <= CODE_store ? op->b : op->home;
        const matrix s = array < 0 ? own : matrix_of(e, place, array);
        const int at_home = op->home >= 0 && s.rows == 1 && s.column == 1;
        if (at_home) out = (float *)e->arrays[array] + s.start * (1 + p->wide);
        if (op->code == CODE_store) {
            if (!at_home)
                move_matrix(e->arrays[array], p->types[array], s, held[op->a], p->wide, 1);
            continue;
        } else if (op->code == CODE_load) {
            if (!at_home) move_matrix(e->arrays[array], p->types[array], s, out, p->wide, 0);
        } else if (op->code > CODE_constant) {
            operate(op->code, p->wide, count, held[op->a], held[op->b], held[op->c], out);
        } else if (first) {
            const double value = op->code == CODE_number ? e->numbers[op->b] : op->constant;
            fill_block(out, p->wide, e->rows * e->columns, value);
        }
        held[op->to] = out;
    }
}

static void formula_task(const void *job, isize index, float *scratch)
{
    const evaluation *e = job;
    const isize *counts = e->over->counts, first = index * e->each;
    isize place[FORMULA_AXES], sizes[FORMULA_AXES], rest = first;
    for (isize i = 0; i < e->over->rank; i++) {
        sizes[i] = i == 0 ? e->columns : i == 1 ? e->rows : 1;
        place[i] = rest % parts_of(counts[i], sizes[i]) * sizes[i];
        rest /= parts_of(counts[i], sizes[i]);
    }
    for (isize block = first; block < least(first + e->each, e->blocks); block++) {
        evaluate_block(e, place, block == first, scratch);
        for (isize i = 0; i < e->over->rank && (place[i] += sizes[i]) >= counts[i]; i++)
            place[i] = 0;
    }
}

EXPORT void formula(resources *call, const program *p, const loops *over, void *const *arrays,
                    const double *numbers)
{
    evaluation e = {p, over, arrays, numbers, least(over->counts[0], FORMULA_BLOCK), 0, 0, 0};
    e.rows = least(over->counts[1], FORMULA_BLOCK / e.columns);
    e.blocks = parts_of(over->counts[0], e.columns) * parts_of(over->counts[1], e.rows);
    for (isize i = 2; i < over->rank; i++) e.blocks *= over->counts[i];
    e.each = parts_of(STREAM, e.rows * e.columns);
    if (reserved(call, p->registers * (FORMULA_BLOCK << p->wide)))
        share(call, formula_task, &e, parts_of(e.blocks, e.each));
}
