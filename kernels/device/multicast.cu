// Multicast on a stream, over peer pointers.
#include "multicast/operations.cuh"
