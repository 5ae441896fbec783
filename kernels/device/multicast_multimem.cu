// Multicast on a stream, through the switch where it can be.
#include "multicast/operations.cuh"
