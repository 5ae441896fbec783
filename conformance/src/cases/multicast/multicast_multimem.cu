#include "multicast.cu"
