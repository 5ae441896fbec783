// As little work as a kernel with three buffers can do, so that its launch is what costs.
extern "C" __global__ void touch(unsigned* sum, const unsigned* a, const unsigned* b) { *sum = *a + *b; }
