/* Every instruction set includes this after its few vector functions, and so gets its own build of the loops. */

#include "activations.h"
#include "attention.h"
#include "multiply.h"

const InstructionSet NAME = {
    .name = LABEL,
    .is_supported = is_supported,
    .multiply = multiply,
    .unpack = unpack,
    .load = load,
    .store = store,
    .round = round_groups,
    .rotate = rotate,
    .swiglu = swiglu,
    .add_scaled = add_scaled,
    .normalize = normalize,
    .softmax = softmax,
    .mix_values = mix_values,
};
