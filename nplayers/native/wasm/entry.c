/* The memory of a WebAssembly module, and what JavaScript calls. The model's own C comes before
 * this file, and defines `run_model`, `expand_weights` and the three sizes. */

#define EXPORTED(name) __attribute__((export_name(name)))

static float sample[INPUT_SIZE], result[OUTPUT_SIZE];
static float scratch[WORKSPACE_BYTES / 4] __attribute__((aligned(64)));

EXPORTED("inputAddress") float *input_address(void) { return sample; }
EXPORTED("outputAddress") float *output_address(void) { return result; }
EXPORTED("initialize") void initialize(void) { expand_weights(); }
EXPORTED("run") void run_sample(void) { run_model(sample, result, scratch); }
