/* The operations that Python calls. Each returns false if it could not get its working memory. */

#pragma once

#include "kernels.h"

/* OpenMP's entry point for a parallel region. */
typedef void (*RunTeam)(void (*work)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    const InstructionSet *kernels;
    RunTeam run_team; /* NULL where torch has no OpenMP, and then one thread does it all */
    int threads;
    int dtype; /* of the activations */
} Machine;

typedef struct {
    int index;
    Matrix matrices[3]; /* gate, up and down; or one for both of the first two, and down */
} Expert;

typedef struct {
    int tokens;
    int top_k;
    const int64_t *chosen; /* (tokens, top_k) */
    const float *weights;
    float *outputs; /* (tokens, top_k, padded width), zero for the experts that have not run yet */
} Routing;

/* Cached keys and values. Each head's are a contiguous (tokens, width) matrix. */
typedef struct {
    int heads;
    int tokens;
    int width;
    uint8_t *keys;
    uint8_t *values;
    ptrdiff_t key_stride; /* in bytes, from one head to the next */
    ptrdiff_t value_stride;
} Past;

bool run_linear(const Machine *machine, const Matrix *matrix, const void *inputs, int count, void *outputs);

void run_unpack(const Machine *machine, const Matrix *matrix, int start, int stop, void *values);

/* Run these experts on their tokens, and store the weighted sum of all that have run. */
bool run_experts(const Machine *machine, const Expert *experts, int count, int projections, bool gate_is_first,
                 const Routing *routing, const void *hidden, void *mixed);

bool run_rms_norm(const Machine *machine, const void *inputs, int count, int width, const void *weight, float epsilon,
                  void *outputs);

/* The rotary embedding of one token's heads, in place. Channel j pairs with j + width / 2. */
bool run_rotary(const Machine *machine, void *heads, int count, int width, const void *cos, const void *sin);

/* One token's attention. Each `group` consecutive heads of queries share a head of the past. */
bool run_attention(const Machine *machine, const void *queries, int group, const Past *past, float scale,
                   void *outputs);

/* One token through Llama's attention layer. The matrices give queries, keys, values and the output, in that order.
 * The token's key and value are written to the last place of the past. */
bool run_attention_layer(const Machine *machine, const Matrix matrices[4], const void *hidden, const void *cos,
                         const void *sin, const Past *past, float scale, void *outputs);
