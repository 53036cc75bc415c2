/* Spectrograms of a batch of signals. */

#include "../spectra.h"
#include "team.h"

typedef struct {
    const framing *how;
    const float *tables;
    const int32_t *spans;
    const float *x;
    float *out;
} spectra;

static void spectra_task(const void *job, isize index, float *scratch)
{
    const spectra *s = job;
    spectrogram(s->how, s->tables, s->spans, s->x, 0, index, index + 1, scratch, s->out);
}

EXPORT void spectrograms(resources *call, const framing *how, isize signals, const float *tables,
                         const int32_t *spans, const float *x, float *out)
{
    spectra s = {how, tables, spans, x, out};
    if (reserved(call, 4 * fft_size(how) * FRAMES)) share(call, spectra_task, &s, signals);
}
