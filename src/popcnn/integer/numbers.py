"""The constants of integer training. A tensor (q, s) has the value q * 2**-s."""

INT8, INT16, INT32 = 127, 32767, 2**31 - 1  # ranges are symmetric
CEILING = 2**61  # where a left shift of 64-bit values saturates
MAX_TERMS = INT32 // INT8**2  # in a 32-bit sum of int8 products

PIXEL_MEAN, PIXEL_EXPONENT = 128, 6
MASTER_EXPONENT = 24  # of parameters and momenta
MAX_TARGET = 60  # of a lagging exponent

ADD_BITS = 29  # that an add's operands are aligned to, at most
ADD_LIMIT = 2**30 - 1  # where they saturate in evaluation
GUARD_BITS = 8  # that the gradients of batch norm and a mean pool gain before a division

NORM_INPUT_EXPONENT = 24  # at most
NORM_OUTPUT_EXPONENT = 12
ROOT_BITS = 8  # a standard deviation's fraction bits
RECIPROCAL_BITS = 30
EPSILON_EXPONENT = 17
MEAN_EXPONENT, VARIANCE_EXPONENT, RUNNING_DIVISOR = 16, 32, 8
# Running statistics saturate here, so that evaluation keeps the widths of training.
MEAN_LIMIT, VARIANCE_LIMIT = 2**18, 2**45
CORRECTION_LIMIT = 2**30 - 1  # of the term of batch norm's gradient that follows its output

SOFTMAX_EXPONENT = 16
SOFTMAX_REACH = 2**21  # logits this far below the best have no probability
LOG2_E = 94548  # at the softmax's exponent, like the next two
POWER_PARABOLA = (44012, 11244)  # 2**-f is near 1 - f * (a - b * f)
LOG_CUBIC = (27702, 10243)  # log2(1 + f) is near f + f * (1 - f) * (a - b * f)
