// The same kernel, for sm_90.
#include "multicast.cu"
