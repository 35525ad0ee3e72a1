/* The audio kernels over the vocabulary of an instruction set, to which its file adds vf_floor and vf_sqrt. */
#include "kernels/audio/maps_vector.h"

#include "kernels/audio/recurrences_vector.h"

#include "kernels/audio/moves_vector.h"

#include "kernels/audio/convolve_vector.h"
